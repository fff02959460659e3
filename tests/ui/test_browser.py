"""The dashboard in real JupyterLab, with today's widgets and with Colab's."""

import re

import nbformat
import pytest
from helpers import need, overflowing_job
from lab import COLAB_STACK, KERNEL_IDLE, command, notebook_page, open_tab, press, run_next_cell
from playwright.sync_api import expect

from ampinspect import Inspector

START = """%load_ext ampinspect
import IPython, ipykernel, ipywidgets, plain_loop, torch, ampinspect
from helpers import CASES
print("stack:", ipywidgets.__version__, IPython.__version__, ipykernel.__version__)
torch.manual_seed(0)
case = CASES["t5_ffn_overflow"]
job = case.build()
model, batches, optimizer = job["model"], job["batches"], job["optimizer"]
_amp = %amp_inspect model batches case.loss_fn optimizer device=cpu"""
# Once the file `hang` is there, the replay after the next step waits to be interrupted.
SLOW_START = """%load_ext ampinspect
import os, time, plain_loop, torch, ampinspect
from helpers import CASES, inspect_case
calls = []
def loss_fn(model, batch):
    calls.extend([1] * os.path.exists("hang"))
    if len(calls) == 2 and os.path.exists("hang"):
        os.remove("hang")
        time.sleep(100)
    return CASES["t5_ffn_overflow"].loss_fn(model, batch)
first = inspect_case("t5_ffn_overflow", loss_fn=loss_fn, device="cpu")
first"""
RSQRT = 'second = inspect_case("rsqrt_backward_overflow", device="cpu"); second.run(1); second'
CREEP = 'third = inspect_case("attention_logit_creep", device="cpu"); third.run(40); third'
WATCHED = '%%amp_watch\nplain_loop.train(CASES["t5_ffn_overflow"])'
FIXED = "%amp_fix --apply\n%amp_export watched.json"
SILENT = 'from helpers import inspect_silent; inspect_silent("rope_angles_autocast")'
TRAIN = """outcome = plain_loop.train(case, patch=lambda model: ampinspect.apply(model, "precision.json"))
print("trained", len(outcome.losses), "steps, failure:", outcome.failure)"""
CLIPPED = """box => [box, ...box.querySelectorAll('.widget-box, .widget-html-content, .amp-cells')]
    .filter(part => part.clientWidth && part.scrollWidth > part.clientWidth + 1).map(part => part.textContent)"""


pytestmark = pytest.mark.browser


@pytest.fixture(params=["current", "colab"])
def overlay(request):
    need(request.param == "current" or COLAB_STACK.is_dir(), "needs Colab's packages, which `make test` installs")
    expect.set_options(timeout=120_000)
    return COLAB_STACK if request.param == "colab" else None


def test_from_nan_to_an_applied_fix(overlay, tmp_path):
    with notebook_page(tmp_path, [START, TRAIN, "%amp_fp32 --off blocks.*"], overlay=overlay, width=1000) as page:
        dashboard = page.locator(".amp.widget-vbox")
        verdict = dashboard.locator(".amp-banner").first

        run_next_cell(page)
        expect(page.locator(".jp-OutputArea").first).to_contain_text(
            "stack: 7.7.1 7.34.0 6.17" if overlay else "stack: 8."
        )
        expect(verdict).to_contain_text("No step has run yet")

        press(page, "Run")
        expect(verdict).to_contain_text("Step 13: fp16 overflow in blocks.2.ffn.down")
        expect(dashboard.locator("mark")).to_contain_text("return self.down(hidden)")
        assert dashboard.evaluate(CLIPPED) == []

        open_tab(dashboard, "Modules")
        assert dashboard.evaluate(CLIPPED) == []
        checkbox = dashboard.get_by_role("checkbox", name="blocks.2.ffn.down")
        checkbox.click()
        expect(verdict).to_contain_text("Step 13 is healthy in the replay")
        expect(dashboard).to_contain_text("Before: Step 13: loss NaN")

        press(page, "Export")
        expect(dashboard).to_contain_text("Wrote precision.json, with 1 module in fp32")
        page.wait_for_function(KERNEL_IDLE)
        expect(page.locator(".amp-banner:visible", has_text="healthy in the replay")).to_have_count(1)

        page.locator(".jp-InputArea-editor").nth(1).click()
        run_next_cell(page)
        expect(page.locator(".jp-OutputArea").nth(1)).to_contain_text("trained 24 steps, failure: None")

        command(page, "docmanager:save")
        outputs = nbformat.read(tmp_path / "test.ipynb", 4).cells[0].outputs
        assert any("healthy in the replay" in output.get("data", {}).get("text/html", "") for output in outputs)

        run_next_cell(page)
        expect(checkbox).not_to_be_checked()
        expect(verdict).to_contain_text("before the latest change")

        dashboard.get_by_role("combobox").first.select_option("fp32")
        dashboard.get_by_role("spinbutton").fill("1000000")
        press(page, "Run")
        expect(dashboard).to_contain_text("of 1,000,000")
        command(page, "notebook:interrupt-kernel")
        expect(dashboard).to_contain_text("Interrupted.")
        page.wait_for_function(KERNEL_IDLE)
        expect(verdict).to_contain_text("Healthy through")
        step = re.search(r"step ([\d,]+)", verdict.inner_text())[1]
        expect(dashboard).to_contain_text(f"comes to overflowing at step {step}")
        open_tab(dashboard, "Modules")
        checkbox.click()
        expect(dashboard).to_contain_text(f"Before: Step {step}:")
        expect(dashboard).to_contain_text(f"After: Step {step}:")


def test_the_panels_stay_true_in_everyday_use(overlay, tmp_path):
    with notebook_page(tmp_path, [SLOW_START, RSQRT, CREEP, WATCHED, FIXED], overlay=overlay, width=800) as page:
        run_next_cell(page)
        dashboard = page.locator(".amp.widget-vbox").first
        verdict = dashboard.locator(".amp-banner").first

        def tick(name):
            open_tab(dashboard, "Modules")
            dashboard.get_by_role("checkbox", name=f"blocks.2.ffn.{name}").click()

        def click(label, expected):
            page.wait_for_timeout(400)  # or two in a row are a double click
            dashboard.get_by_role("button", name=label, exact=True).first.click()
            expect(dashboard).to_contain_text(expected)

        click("Run", "Step 13: fp16 overflow")
        assert dashboard.evaluate(CLIPPED) == []
        open_tab(dashboard, "Modules")
        assert dashboard.evaluate(CLIPPED) == []
        expect(dashboard.get_by_role("button", name="plot").first).to_be_in_viewport(ratio=1)

        # The second click is on its way while the first one is replayed.
        tick("up"), tick("gate")
        expect(dashboard).to_contain_text("Kept blocks.2.ffn.gate in fp32")
        expect(verdict).to_contain_text("2 modules in fp32")
        expect(dashboard.get_by_role("checkbox", checked=True)).to_have_count(2)
        tick("up")
        expect(dashboard).to_contain_text("Released blocks.2.ffn.up")

        click("Step", "next step 14"), click("Step", "but step 13 failed")
        expect(dashboard.locator(".mod-primary")).to_have_text("Replay step 13")
        click("Find fix", "Keep 2 modules in fp32")
        expect(dashboard).not_to_contain_text("keeps growing")

        click("Replay step 13", "This is a replay of an earlier step")
        tick("gate")
        expect(dashboard).to_contain_text("Released blocks.2.ffn.gate")
        tick("down")
        expect(verdict).to_contain_text("Step 13 is healthy in the replay")
        dashboard.get_by_role("spinbutton").fill("3")
        click("Run", "Step 17 is healthy"), click("Find fix", "Nothing to fix")
        tick("down")
        expect(verdict).to_contain_text("step 13 failed, and has not been tried again without the patch")
        expect(dashboard).not_to_contain_text("Nothing to fix")
        open_tab(dashboard, "History")
        dashboard.get_by_role("combobox").last.select_option(index=1)
        expect(dashboard).to_contain_text("That was in fp16-mixed")

        (tmp_path / "hang").touch()
        click("Step", "Measuring")
        while (tmp_path / "hang").exists():
            page.wait_for_timeout(100)
        command(page, "notebook:interrupt-kernel")
        expect(dashboard).to_contain_text("Interrupted. The step was not measured op by op")
        expect(verdict).to_contain_text("Step 18 is healthy")
        expect(dashboard).to_contain_text("comes to overflowing at step 18")

        def next_output(number):
            page.locator(".jp-InputArea-editor").nth(number).click()
            run_next_cell(page)
            return page.locator(".jp-OutputArea").nth(number)

        origin = next_output(1).locator(".widget-hbox.amp-origin")
        expect(origin).to_contain_text(re.compile(r"2,69\d,\d{3} grad ✖"))

        dashboard = next_output(2).locator(".amp.widget-vbox")
        expect(dashboard).to_contain_text("If that goes on, it overflows near step")
        expect(dashboard).to_contain_text("layers.1.attn (0.04)")
        click("Run", "fp16 overflow in layers.1.attn")
        expect(dashboard.locator("li", has_text="Step 39")).to_have_count(0)

        output = next_output(3)
        expect(output.locator(".amp.widget-vbox")).to_contain_text("Step 13: fp16 overflow in blocks.2.ffn.down")
        assert output.inner_text().count("The true value is") == 1
        expect(next_output(4)).to_contain_text("Wrote watched.json, with 1 module in fp32")


def test_long_use_on_a_laptops_screen(overlay, tmp_path):
    with notebook_page(tmp_path, [START, SILENT], overlay=overlay, width=1366, height=768) as page:
        run_next_cell(page)
        dashboard = page.locator(".amp.widget-vbox").first
        verdict = dashboard.locator(".amp-banner").first
        press(page, "Run")
        expect(dashboard.get_by_text("First NaN or inf")).to_be_visible()
        dashboard.evaluate("box => box.scrollIntoView({block: 'start'})")
        expect(dashboard).to_be_in_viewport(ratio=0.999)

        dashboard.get_by_role("button", name="Step", exact=True).dblclick(delay=30)
        expect(verdict).to_contain_text("next step 14")
        open_tab(dashboard, "Modules")

        def tick(name, expected):
            box = dashboard.get_by_role("checkbox", name=f"blocks.2.ffn.{name}")
            place = box.bounding_box()
            box.click()
            expect(dashboard.get_by_text(expected)).to_be_in_viewport(ratio=1)
            expect(dashboard.get_by_text("Measuring")).to_have_count(0)
            expect(verdict).to_be_in_viewport(ratio=1)
            assert box.bounding_box() == place

        tick("up", "It still fails in the same place")
        expect(verdict).to_contain_text("next step 14")
        tick("down", "Kept blocks.2.ffn.down")
        expect(verdict).to_contain_text("Step 13 is healthy in the replay")
        press(page, "Export")
        expect(dashboard).to_contain_text("Wrote precision.json")
        tick("up", "Released blocks.2.ffn.up")
        press(page, "Export")
        expect(dashboard.get_by_text("backed up in precision.json.bak")).to_be_in_viewport()

        dashboard.get_by_role("spinbutton").fill("1000000")
        press(page, "Run")
        tips = dashboard.locator(".amp-plots .amp-tip")
        expect(tips.filter(has_text=re.compile(r"Step \d{3}: loss")).first).to_be_visible()
        expect(dashboard).to_contain_text("of 1,000,000")
        command(page, "notebook:interrupt-kernel")
        expect(verdict).to_contain_text(re.compile(r"Step \d{3,} is healthy"))
        expect(dashboard).to_contain_text("blocks.2.ffn.down (-0.34)")
        failed = tips.filter(has_text="Step 13: loss NaN")
        failed.hover()
        assert failed.evaluate("tip => tip.matches(':hover')")
        dashboard.get_by_role("combobox").last.select_option(index=1)
        expect(dashboard.locator("#picked").first).to_be_attached()
        expect(dashboard.get_by_text("Trained in fp16-mixed.")).to_be_visible()

        page.locator(".jp-InputArea-editor").nth(1).click()
        run_next_cell(page)
        dashboard = page.locator(".amp.widget-vbox").nth(1)
        dashboard.get_by_role("button", name="Audit").click()
        for label in ("Find fix", "Keep these in fp32"):
            dashboard.locator(".mod-primary", has_text=label).click()
        expect(dashboard.locator(".mod-primary")).to_have_text("Export")
        expect(dashboard.get_by_text("Verified on 20 steps")).to_be_visible()


MASKED = """%load_ext ampinspect
import plain_loop, torch, ampinspect
from helpers import inspect_case, inspect_silent, overflowing_job
masked = inspect_case("healthy_causal_mask", device="cpu"); masked.run(10); masked"""
OFTEN = """often = ampinspect.Inspector(**overflowing_job(), device="cpu")
for _ in range(60):
    often.step()
often.keep_fp32("0"); often.replay(); often"""
TWICE = "%%amp_watch\nimport usual_loop; _ = usual_loop.train(overflowing_job(), steps=8)"
PATCHED = """patched = ampinspect.Inspector(**(fresh := overflowing_job())); patched.keep_fp32("0")
ampinspect.Inspector.from_capture(amp_watcher.capture, fresh["model"])"""
GAINS = 'gains = inspect_silent("norm_gains_never_move"); gains.audit(5); gains.suggest_fix(5); gains'


def test_trials_many_failures_and_captures(overlay, tmp_path):
    with notebook_page(tmp_path, [MASKED, OFTEN, TWICE, PATCHED, GAINS], overlay=overlay, width=1366) as page:

        def next_output(number):
            page.locator(".jp-InputArea-editor").nth(number).click()
            run_next_cell(page)
            output = page.locator(".jp-OutputArea").nth(number)
            return output, output.locator(".amp.widget-vbox .amp-banner").first

        output, verdict = next_output(0)
        output.get_by_role("combobox").first.select_option("fp16-true")
        expect(verdict).to_contain_text("Step 9: ")
        output.get_by_role("combobox").first.select_option("fp16-mixed")
        expect(verdict).to_contain_text("fp16-mixed")
        output.get_by_role("button", name="Step", exact=True).click()
        expect(verdict).to_contain_text("Healthy through step 10")
        expect(verdict).not_to_contain_text("failed")

        output, verdict = next_output(1)
        expect(verdict).to_contain_text("but step 2 failed")
        output.locator(".mod-primary", has_text="Replay step 2").click()
        expect(verdict).to_contain_text("Step 2 is healthy in the replay")
        asked = re.search(r"but step (\d+) failed", verdict.inner_text())[1]
        expect(output.locator(".mod-primary")).to_have_text(f"Replay step {asked}")

        output, verdict = next_output(2)
        expect(verdict).to_contain_text("Step 2: fp16 overflow")
        expect(output).to_contain_text("failed too: 6")

        expect(next_output(3)[1]).to_contain_text("The fix holds")

        output, _ = next_output(4)
        output.locator(".mod-primary", has_text="Switch to bf16-master").click()
        expect(output).to_contain_text("In your script, let the optimizer update fp32 copies")


def test_an_untrusted_copy_keeps_its_columns(tmp_path):
    inspector = Inspector(**overflowing_job())
    inspector.run(3)
    output = nbformat.v4.new_output("display_data", {"text/html": inspector._repr_html_()})
    with notebook_page(tmp_path, ["inspector"], outputs=[output]) as page:
        cells = page.locator(".jp-OutputArea table tr", has_text="origin").first.locator("td")
        expect(cells).to_have_count(7)
        assert page.locator(".jp-OutputArea style").count() == 0
        assert len({cell.bounding_box()["y"] for cell in cells.all()}) == 1


def test_a_saved_notebook_tells_the_story_without_its_kernel(overlay, tmp_path):
    with notebook_page(tmp_path, [START + "\n%amp_step 20", "display(_amp)"], overlay=overlay) as page:

        def save_and_reload(shut_down):
            page.wait_for_function(KERNEL_IDLE)
            command(page, "docmanager:save")
            if shut_down:
                page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
            page.reload()
            page.wait_for_function(KERNEL_IDLE)

        live, saved = page.locator(".amp.widget-vbox"), page.locator(".amp-saved")
        run_next_cell(page), run_next_cell(page)
        expect(live.last).to_contain_text("gradient norm")
        expect(saved).to_have_count(2)
        expect(page.locator(".amp-banner:visible", has_text="Step 13: fp16 overflow")).to_have_count(2)
        open_tab(live.last, "Modules")
        live.last.get_by_role("checkbox", name="blocks.2.ffn.down").click()
        expect(saved).to_contain_text(["healthy in the replay"] * 2)

        save_and_reload(shut_down=False)
        press(page, "Step")
        expect(live.first).to_contain_text("Healthy through step 13")

        save_and_reload(shut_down=True)
        for copy in saved.all():
            expect(copy).to_be_visible()
            expect(copy).to_contain_text("may be out of date")
        expect(page.locator(".amp-banner:visible")).to_have_count(2)
        expect(page.get_by_text("Error displaying widget").locator("visible=true")).to_have_count(0)
