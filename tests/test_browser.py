"""The dashboard in real JupyterLab, with today's widgets and with Colab's."""

import nbformat
import pytest
from helpers import need
from lab import COLAB_STACK, KERNEL_IDLE, command, notebook_page, press, run_next_cell
from playwright.sync_api import expect

START = """%load_ext ampinspect
import IPython, ipykernel, ipywidgets, plain_loop, torch, ampinspect
from helpers import CASES
print("stack:", ipywidgets.__version__, IPython.__version__, ipykernel.__version__)
torch.manual_seed(0)
case = CASES["t5_ffn_overflow"]
job = case.build()
model, batches, optimizer = job["model"], job["batches"], job["optimizer"]
%amp_inspect model batches case.loss_fn optimizer device=cpu"""
TRAIN = """outcome = plain_loop.train(case, patch=lambda model: ampinspect.apply(model, "precision.json"))
print("trained", len(outcome.losses), "steps, failure:", outcome.failure)"""
CLIPPED = """box => [box, ...box.querySelectorAll('.widget-box, .widget-html-content, .amp-cells')]
    .filter(part => part.clientWidth && part.scrollWidth > part.clientWidth + 1).map(part => part.textContent)"""


@pytest.mark.browser
@pytest.mark.parametrize("stack", ["current", "colab"])
def test_from_nan_to_an_applied_fix(stack, tmp_path):
    overlay = COLAB_STACK if stack == "colab" else None
    need(not overlay or overlay.is_dir(), "needs Colab's packages, which `make test` installs")
    with notebook_page(tmp_path, [START, TRAIN, "%amp_fp32 --off blocks.*"], overlay=overlay, width=1000) as page:
        dashboard = page.locator(".amp.widget-vbox")
        verdict = dashboard.locator(".amp-banner").first
        expect.set_options(timeout=120_000)

        run_next_cell(page)
        expect(page.locator(".jp-OutputArea").first).to_contain_text(
            "stack: 7.7.1 7.34.0 6.17" if overlay else "stack: 8."
        )
        expect(verdict).to_contain_text("No step has run yet")

        press(page, "Run")
        expect(verdict).to_contain_text("Step 13: fp16 overflow in blocks.2.ffn.down")
        expect(dashboard.locator("mark")).to_contain_text("return self.down(hidden)")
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

        dashboard.get_by_role("combobox").first.select_option("fp32")
        dashboard.get_by_role("spinbutton").fill("1000000")
        press(page, "Run")
        expect(dashboard).to_contain_text("of 1,000,000")
        command(page, "notebook:interrupt-kernel")
        expect(dashboard).to_contain_text("Interrupted.")


@pytest.mark.browser
def test_a_saved_notebook_tells_the_story_without_its_kernel(tmp_path):
    with notebook_page(tmp_path, [START + "\n%amp_step 20"]) as page:
        verdict = page.locator(".amp-banner:visible", has_text="Step 13: fp16 overflow")
        expect.set_options(timeout=120_000)
        run_next_cell(page)
        expect(page.locator(".amp.widget-vbox")).to_contain_text("gradient norm")
        expect(page.locator(".amp-saved")).to_be_attached()
        expect(verdict).to_have_count(1)

        command(page, "docmanager:save")
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        page.reload()
        page.wait_for_function(KERNEL_IDLE)
        expect(page.locator(".amp-saved")).to_be_visible()
        expect(verdict).to_have_count(1)
        expect(page.get_by_text("Error displaying widget")).to_be_attached()
        expect(page.get_by_text("Error displaying widget")).to_be_hidden()
