"""Every panel, the saved copy and the report show one moment, and say only what is true of it."""

import random
import re
from html import unescape

import ipywidgets as widgets
import pytest
import torch
from helpers import CASES, JOBS, classify, healthy_job, inspect_case, overflowing_job
from pages import Page, highlighted, run, saved_outputs, tick  # noqa: F401
from torch import nn

import ampinspect
from ampinspect import Inspector

DOWN, GATE, UP = (f"blocks.2.ffn.{name}" for name in ("down", "gate", "up"))


@pytest.fixture(autouse=True)
def unrendered(monkeypatch):
    """Figures are built, and not turned into pixels, which takes most of a redraw."""
    monkeypatch.setattr("ampinspect.ui.pictures.picture", lambda *_: "")


class Stopper:
    """A loss function that presses the stop button in its nth call from now."""

    def __init__(self, loss_fn):
        self.loss_fn, self.calls_left = loss_fn, None

    def __call__(self, model, batch):
        if self.calls_left is not None:
            self.calls_left -= 1
            if not self.calls_left:
                raise KeyboardInterrupt
        return self.loss_fn(model, batch)


def verdict_in(html):
    state, text = re.search(r'amp-banner amp-(\w+)"><b>. (.*?)</b>', html).groups()
    return state, unescape(text)


def listed_step(html):
    found = re.search(r"comes to overflowing at step (\d+)", html)
    return found and int(found[1])


@pytest.fixture
def t5():
    inspector = inspect_case("t5_ffn_overflow", loss_fn=(stopper := Stopper(CASES["t5_ffn_overflow"].loss_fn)))
    page = Page(inspector)
    page.inspector, page.stopper = inspector, stopper
    page.press("Run")
    return page


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in (1, 2, 3))])
def test_all_views_agree_after_any_actions(seed, tmp_path, saved_outputs):  # noqa: F811
    choice, stopper = random.Random(seed), Stopper(classify)
    page, failed_sets = Page(inspector := Inspector(**overflowing_job(loss_fn=stopper))), set()

    def toggle():
        box = choice.choice(page.all(widgets.Checkbox))
        box.value = not box.value

    def revisit():
        timeline = inspector._dashboard.page.timeline
        timeline.failures.index = choice.randrange(len(timeline.failures.options)) if inspector.history else None
        timeline._replay.click()

    def from_python():
        stopper.calls_left = None
        calls = [inspector.step, lambda: inspector.keep_fp32("0"), lambda: inspector.release("*")]
        choice.choice([*calls, lambda: setattr(inspector, "precision", choice.choice(["bf16", "fp16"]))])()

    buttons = [lambda label=label: page.press(label) for label in ("Step", "Step", "Replay", "Find fix", "Reset")]
    for _ in range(20):
        stopper.calls_left = choice.choice([None, None, choice.randint(1, 6)])
        action = choice.choice([*buttons, lambda: run(page, 3), lambda: run(page, 3), toggle, revisit, from_python])
        before = page.html
        action()
        stopper.calls_left, (saved,) = None, saved_outputs()
        html, (state, text) = page.html, verdict_in(page.html)

        assert "Traceback" not in html and repr(inspector).startswith(text)
        if step := re.search(r"[Ss]tep (\d+)", text):
            assert listed_step(html) == int(step[1])
        if action not in (from_python, revisit) and html != before:
            assert (verdict_in(saved), listed_step(saved)) == ((state, text), listed_step(html))
        assert (state == "failed") == bool(inspector.diagnosis) == ("First NaN or inf" in html)
        assert state != "healthy" or "<b>✖" not in "".join(re.findall(r'amp-cells">.*?</div></div>', html))
        assert {box.description for box in page.all(widgets.Checkbox) if box.value} == {
            name or "the root module" for name in inspector.fp32_modules
        }
        setting = inspector.precision, *sorted(inspector.fp32_modules)
        failed_sets |= {setting} if state == "failed" and "before the latest change" not in text else set()
        assert not (setting in failed_sets and "Export" in highlighted(page))
        assert not (state == "failed" and "Nothing to fix" in html)

        if "own hooks" not in html:
            report = inspector.report(tmp_path / "report.html").read_text(encoding="utf-8")
            assert (verdict_in(report), listed_step(report)) == ((state, text), listed_step(html))


def test_a_click_means_the_module_that_was_seen(t5):
    up, gate = t5.control(UP), t5.control(GATE)
    names = [box.description for box in t5.all(widgets.Checkbox)]
    up.value = True
    assert [box.description for box in t5.all(widgets.Checkbox)] == names
    t5.press("Next"), t5.press("Step")
    gate.value = True
    assert sorted(t5.inspector.fp32_modules) == [GATE, UP]


def test_a_failure_that_the_run_has_left_behind_is_offered(t5):
    tick(t5, DOWN), t5.press("Run")
    assert verdict_in(t5.html)[1].startswith("Healthy through step 112")
    tick(t5, DOWN, False), t5.press("Replay")
    state, text = verdict_in(t5.html)
    assert state == "warning" and "step 13 failed, and has not been tried again without the patch" in text
    assert highlighted(t5) == ["Replay step 13"]
    t5.press("Replay step 13")
    assert t5.inspector.diagnosis.step == listed_step(t5.html) == 13 and "Training has reached step 112" in t5.html
    tick(t5, DOWN)
    assert "Before: Step 13: loss NaN" in t5.html and "After: Step 13" in t5.html
    t5.press("Step")
    assert verdict_in(t5.html)[1].startswith("Healthy through step 113")


@pytest.mark.parametrize("change", [lambda one: one.release(DOWN), lambda one: setattr(one, "precision", "fp16-true")])
def test_a_verdict_from_before_a_change_says_so(t5, change):
    tick(t5, DOWN), t5.press("Step")
    change(t5.inspector)
    state, text = verdict_in(t5.html)
    assert state == "stale" and text.endswith("before the latest change.") and highlighted(t5) == ["Replay"]


@pytest.mark.parametrize("undo", [lambda page: tick(page, DOWN, False), lambda page: page.press("Reset")])
def test_nothing_to_fix_goes_with_its_state(t5, undo):
    tick(t5, DOWN), run(t5, 5), t5.press("Find fix")
    assert "Nothing to fix" in t5.html
    undo(t5)
    assert "Nothing to fix" not in t5.html


def test_an_interrupt_while_measuring_leaves_one_moment(t5):
    tick(t5, DOWN)
    t5.stopper.calls_left = 4
    run(t5, 3)
    assert (
        "Healthy through step 15" in t5.html and listed_step(t5.html) == 15 and "was not measured op by op" in t5.html
    )
    t5.press("Look inside")
    assert "own hooks" not in t5.html and listed_step(t5.html) == 15


def test_an_interrupted_run_shows_its_last_finished_step(t5):
    tick(t5, DOWN)
    t5.stopper.calls_left = 9
    run(t5, 5000)
    assert "Interrupted" in t5.html and "through step 20" in t5.html and listed_step(t5.html) == 20
    tick(t5, UP)
    assert "Before: Step 21" in t5.html and "After: Step 21" in t5.html


def test_every_saved_copy_follows_a_click_and_may_be_out_of_date(saved_outputs):  # noqa: F811
    inspector = Inspector(**overflowing_job())
    inspector.run(5)
    page, _ = Page(inspector), Page(inspector)
    page.control("0").value = True
    first, second = saved_outputs()
    assert first == second and "healthy in the replay" in first and "may be out of date" in first


def test_a_set_that_failed_is_never_recommended(t5):
    tick(t5, GATE), t5.press("Step"), t5.press("Step")
    assert "but step 13 failed" in t5.html and highlighted(t5) == ["Replay step 13"]
    t5.press("Reset"), t5.press("Step")
    assert highlighted(t5) == ["Run"] and "Step 13 has failed with this fp32 set" in t5.html


def test_a_suggested_fix_that_has_failed_since_says_so():
    job = overflowing_job()
    page = Page(inspector := Inspector(**job))
    page.press("Run"), page.press("Find fix"), page.press("Keep these in fp32")
    job["model"][3].weight.data *= 1e7
    page.press("Run")
    inspector.release("0"), inspector.replay()
    assert "This set is not enough: step 2" in page.html and "Keep these in fp32" not in highlighted(page)


def test_growth_is_not_claimed_from_a_harmless_batch():
    inspector = inspect_case("t5_ffn_overflow")
    inspector.run(100), inspector.step(), inspector.step()
    fix = inspector.suggest_fix()
    assert fix.modules == (DOWN,) and "keeps growing" not in fix.advice


def test_an_overflow_inside_a_derivative_shows_in_its_row():
    page = Page(inspector := inspect_case("rsqrt_backward_overflow"))
    page.press("Run")
    found, row = inspector.diagnosis, inspector.headroom()[0]
    assert (row.module, row.grad_max_abs) == (found.module, found.magnitude) and row.grad_bits < 0
    assert found.magnitude == pytest.approx(2_693_889, rel=1e-3)
    cells = [widget.value for widget in page.all(widgets.HTML) if widget.value.startswith('<div class="amp-cells">')]
    assert f"{found.magnitude:,.0f}" in cells[0] and "✖" in cells[0] and "✖" not in "".join(cells[1:])
    assert "<div>NaN</div>" in "".join(cells)
    spread, course = inspector.plot(found.module).axes
    assert f"in backward: {found.magnitude:,.0f}" in spread.get_legend_handles_labels()[1]
    assert list(course.lines[-1].get_xdata()) == [found.step]


def test_a_creep_inside_a_module_is_drawn_and_its_warnings_end_with_the_failure():
    page = Page(inspector := inspect_case("attention_logit_creep"))
    run(page, 20), run(page, 20)
    bits = inspector.plot("layers.1.attn").axes[1].lines[0].get_ydata()
    assert len(bits) == 40 and bits[0] > 0.2 and bits[-1] == pytest.approx(inspector.headroom()[0].bits, abs=1e-3)
    assert {one.kind for one in inspector.warnings if one.step == 39} == {"low_headroom", "shrinking_headroom"}
    run(page, 20)
    assert (
        inspector.diagnosis
        and "Step 39" not in page.html
        and "headroom" not in str([w.kind for w in inspector.warnings])
    )


def test_a_gradient_of_zeros_is_no_overflow():
    model = nn.Sequential(nn.Linear(1, 1))
    page = Page(inspector := Inspector(model, [torch.ones(1)], lambda model, x: model(x).sum() * 0))
    page.press("Step")
    assert "<div>all 0</div>" in page.html and "inf" not in repr(inspector.headroom())


def test_a_step_keeps_the_precision_that_it_was_trained_in(t5):
    t5.all(widgets.Dropdown)[0].value = "bf16-mixed"
    assert "From step 0 on: fp16-mixed." in t5.html and "on: bf16" not in t5.html and "<h3>Loss scale" in t5.html
    t5.press("Step")
    assert "From step 13 on: bf16-mixed." in t5.html


@pytest.mark.parametrize(
    "name", ["t5_ffn_overflow", "silent_clip_in_batch", "dice_sum_overflow", "healthy_scaler_warmup"]
)
def test_the_dashboard_names_buttons_and_not_calls(name):
    page = Page(inspect_case(name))
    for label in ("Replay", "Export", "Run", "Audit", "Find fix"):
        run(page, JOBS[name].STEPS) if label == "Run" else page.press(label)
        assert re.findall(r"\b(?:suggest_fix|keep_fp32|audit|run|step|export|replay|reset)\(", page.html) == []


def test_containers_that_repeat_a_module_are_folded(t5):
    def names():
        found = []
        for _ in range(6):
            found += [box.description for box in t5.all(widgets.Checkbox)]
            t5.press("Next")
        return set(found)

    assert DOWN in (short := names()) and "blocks.2.ffn" not in short and "Folded: " in t5.html
    t5.all(widgets.Dropdown)[1].value = "Execution order"
    assert len(names()) == len(list(t5.inspector._session.job.model.modules()))
    tick(t5, "blocks.2.ffn")
    t5.all(widgets.Text)[1].value, t5.all(widgets.Dropdown)[1].value = "", "Tightest first"
    assert t5.all(widgets.Checkbox)[0].description == "blocks.2.ffn"


def test_the_timeline_shows_an_earlier_step_and_changes_nothing():
    page = Page(inspector := Inspector(**healthy_job()))
    run(page, 3), tick(page, "4"), run(page, 3)
    shown = repr(inspector)
    page.all(widgets.IntSlider)[0].value = 1
    assert f"{inspector.history[1]}</div><div>Trained in fp16-mixed.</div><div>Fewest bits left at step 1" in page.html
    assert page.control("Replay step 1").disabled and repr(inspector) == shown
    page.all(widgets.IntSlider)[0].value = 4
    assert "Trained in fp16-mixed, with 4 in fp32." in page.html


def test_a_set_is_not_recommended_after_a_failed_evaluation():
    page = Page(inspector := Inspector(**overflowing_job()))
    inspector.step(), inspector.evaluate(lambda model: model(torch.full((2, 4), 5000.0)))
    tick(page, "3")
    assert verdict_in(page.html)[1].startswith("The evaluation fails: fp16 overflow in 0")
    assert (
        "After: the evaluation fails" in page.html
        and inspector.suggest_fix()
        and "cannot" not in str(inspector.warnings)
    )
    inspector.evaluate(lambda model: model(torch.ones(2, 4)))
    page.press("Step")
    assert highlighted(page) == ["Run"] and "An evaluation has failed with this fp32 set" in page.html


def test_a_reset_does_not_forget_an_untried_failure():
    page = Page(inspector := Inspector(**overflowing_job()))
    inspector.run(5), inspector.keep_fp32("0"), inspector.reset(), inspector.step()
    assert highlighted(page) == ["Run"] and "Step 2, which failed, has not been tried" in page.html
    run(page, 3)
    assert highlighted(page) == ["Export"]


def test_a_search_from_a_later_step_cures_an_earlier_failure():
    inspector = Inspector(**overflowing_job())
    inspector.run(5), inspector.step(), inspector.step()
    fix = inspector.suggest_fix(2)
    assert fix.modules == ("0",) and "cures the failure at step 2" in fix.advice


def test_a_forecast_ends_with_fp16():
    inspector = inspect_case("moe_gate_exp_overflow")
    inspector.run(18)
    inspector.precision = "bf16-master"
    inspector.run(1)
    assert "shrinking_headroom" not in [one.kind for one in inspector.warnings]


def test_a_failure_outlives_its_thinned_record(monkeypatch):
    monkeypatch.setattr("ampinspect.measure.hooks.MAX_RECORDS", 4)
    job = overflowing_job()
    inspector = Inspector(**job | dict(batches=[job["batches"][0], job["batches"][2], *job["batches"][:2] * 5]))
    for _ in range(8):
        inspector.step()
    inspector.keep_fp32("0"), inspector.replay(1), inspector.step()
    page = Page(inspector)
    page.all(widgets.Dropdown)[-1].value = 1
    assert verdict_in(page.html)[1].startswith("Step 8 is healthy") and "Step 0: loss" not in page.html


def test_a_captured_step_is_only_ever_repeated(tmp_path):
    job = overflowing_job()
    with ampinspect.watch(job["model"], out=tmp_path) as watcher, torch.autocast("cpu", torch.float16):
        classify(job["model"], job["batches"][2]).backward()
    (inspector := watcher.inspect()).step(), inspector.step()
    assert "Step 1 here only repeats the captured step 0" in repr(inspector)
    inspector.keep_fp32("0"), inspector.run(2)
    assert repr(inspector).startswith("The captured step is healthy when repeated")
