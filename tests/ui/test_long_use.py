"""What the dashboard remembers over long runs, trials and audits, and what it asks for next."""

import math
import random
import re
import warnings

import ipywidgets as widgets
import numpy as np
import pytest
import torch
from helpers import classify, healthy_job, inspect_case, inspect_silent, overflowing_job
from pages import Page, highlighted, run, tags_in, tick
from torch import nn

import ampinspect
from ampinspect import Inspector
from ampinspect.diagnose.diagnosis import Diagnosis
from ampinspect.health.headroom import bits_text
from ampinspect.health.monitor import Monitor
from ampinspect.measure.hooks import History, StepRecord
from ampinspect.session.view import health, measured_view, verdict, view_of
from ampinspect.ui import controls, panels
from ampinspect.ui.module_rows import module_lines, module_table
from ampinspect.ui.page import Tab
from ampinspect.ui.report import failure_page

DOWN = "blocks.2.ffn.down"


@pytest.fixture
def figures(monkeypatch):
    """The figures that were drawn. They are not turned into pixels, which takes most of a redraw."""
    drawn = []
    monkeypatch.setattr("ampinspect.ui.pictures.picture", lambda figure, *_: drawn.append(figure) or "")
    return drawn


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("ampinspect.ui.panels.history_plots", lambda *_, **__: "")


def drift_labels(figure):
    return dict(re.fullmatch(r"(.*) \((.*)\)", text.get_text()).groups() for text in figure.axes[0].texts)


def two_overflows():
    """On the second batch, `a` overflows, and so does `b` once `a` is cured."""
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in "ab"})
    for layer in model.values():
        nn.init.constant_(layer.weight, 1000)
    batches = [torch.ones(1), torch.full((1,), 100.0), torch.ones(1), torch.ones(1)]
    return Inspector(model, batches, lambda m, x: (m.a(x).float() + m.b(x).float()).sum() / 1e6, init_scale=1)


def assert_true_to_training(view, failures, fewest):
    """`fewest` has the fewest bits that each module was measured with."""
    columns = view.drift.columns
    lowest = dict(zip(view.drift.modules, np.fmin.reduce([one.bits for one in columns]), strict=True))
    origins = {one.module for one in failures.values()}
    assert len(columns) <= 4 and all(lowest[name] < 0 for name in origins)
    assert all(lowest[name] <= bits + 1e-4 for name, bits in fewest.items() if bits < math.inf)

    named = re.search(r"but step (\d+) failed", verdict(view))
    move = controls.next_move(view).button or ""
    assert named is None or int(named[1]) in failures
    if move.startswith("Replay step"):
        assert move == f"Replay step {named[1]}" and view.can_replay(int(named[1]))
    if "has not been tried again" in verdict(view):
        assert move.startswith("Replay step")
    assert health(view) != "healthy" or all(one.passes_with(view.setting) for one in view.failures)
    assert not (move == "Export" and view.open_failures)


@pytest.mark.parametrize("seed", range(4))
def test_the_view_tells_what_training_did_after_any_runs_and_trials(seed, monkeypatch):
    monkeypatch.setattr("ampinspect.health.drift.MOST_COLUMNS", 4)
    monkeypatch.setattr("ampinspect.measure.hooks.MAX_HEADROOM_STEPS", 4)
    monkeypatch.setattr("ampinspect.session.timeline.MOST_STATES", 3)
    choice = random.Random(seed)
    session = two_overflows()._session
    failures = {}
    fewest = {}
    add = Monitor.add

    def add_some_without_statistics(monitor, record, stats=None):
        stats = stats if record.failed or choice.random() < 0.5 else None
        for name, bits in stats.bits.items() if stats else ():
            fewest[name] = min(fewest.get(name, math.inf), bits if math.isfinite(bits) else math.inf)
        add(monitor, record, stats)

    monkeypatch.setattr(Monitor, "add", add_some_without_statistics)

    def train():
        for _ in range(choice.randint(1, 8)):
            session.step() if choice.random() < 0.8 else session.run_until_failure(6)
            if session.diagnosis:
                failures.setdefault(session.diagnosis.step, session.diagnosis)

    def toggle():
        name = choice.choice("ab")
        controls.toggle(session, name, name not in session.patch.modules)

    def switch():
        controls.switch(session, choice.choice(["fp16-mixed", "fp16-mixed", "fp16-master", "bf16-mixed"]))

    def retry():
        offered = controls.failure_to_retry(view_of(session))
        session.replay(offered.step if offered else None)

    train()
    for _ in range(25):
        choice.choice([train, toggle, toggle, switch, retry, retry])()
        view = view_of(session)
        assert {one.step: one.diagnosis for one in view.failures} == failures

        assert_true_to_training(view, failures, fewest)


def test_a_long_run_keeps_its_overflow_in_every_plot(monkeypatch):
    monkeypatch.setattr("ampinspect.health.drift.MOST_COLUMNS", 8)
    monkeypatch.setattr("ampinspect.measure.hooks.MAX_HEADROOM_STEPS", 8)
    inspector = inspect_case("t5_ffn_overflow")
    found = inspector.run(20)
    rows = {row.module: row.bits for row in inspector.headroom()}
    assert all(float(fewest) < rows[name] + 0.06 for name, fewest in drift_labels(inspector.plot("drift")).items())
    bits = inspector.headroom()[0].bits
    inspector.step(), inspector.keep_fp32(DOWN), inspector.run(30)
    assert drift_labels(inspector.plot("drift"))[DOWN] == bits_text(bits) == "-0.34"

    course = inspector.plot(DOWN).axes[1]
    assert np.nanmin(course.lines[0].get_ydata()) == pytest.approx(bits, abs=1e-4)
    assert list(course.lines[-1].get_xdata()) == [found.step]
    assert course.get_ylim()[1] < 10 and "in fp32" in course.get_title("left")


@pytest.mark.usefixtures("no_plots")
def test_a_trial_says_that_the_origin_moved_and_leaves_the_failure_alone():
    page = Page(inspector := two_overflows())
    page.press("Run"), tick(page, "a")
    assert "The origin moved to b." in page.html and "Before: Step 1: fp16 overflow in a" in page.html
    page.all(widgets.Dropdown)[-1].index = 1
    assert "in a" in page.all(widgets.Dropdown)[-1].label and "fp32 set, it fails in b" in page.html
    tick(page, "b")
    assert view_of(inspector._session).last_failure.module == "a"


@pytest.mark.usefixtures("no_plots")
def test_a_trials_failure_is_not_the_runs():
    page = Page(inspector := inspect_case("healthy_causal_mask"))
    run(page, 10)
    precision = page.all(widgets.Dropdown)[0]
    precision.value = "fp16-true"
    assert inspector.diagnosis.step == 9
    precision.value = "fp16-mixed"
    run(page, 10), tick(page, "head")
    assert "failed" not in repr(inspector) and "Earlier failure" not in inspector._repr_html_()


def test_a_setting_whose_trial_failed_is_not_called_healthy():
    inspector = two_overflows()
    inspector.keep_fp32("a", "b"), inspector.run(2), inspector.release("b"), inspector.replay(), inspector.step()
    assert "but a replay of step 1 failed with this precision and fp32 set" in repr(inspector)


@pytest.mark.usefixtures("no_plots")
def test_only_what_can_be_replayed_is_asked_for(monkeypatch):
    monkeypatch.setattr("ampinspect.session.timeline.MOST_STATES", 3)
    inspector = two_overflows()
    for _ in range(20):
        inspector.step()
    inspector.keep_fp32("a", "b"), inspector.replay()
    page, asked = Page(inspector), []
    while highlighted(page)[0].startswith("Replay step"):
        asked += highlighted(page)
        assert f"but step {asked[-1].split()[-1]} failed" in page.html
        page.press(asked[-1])
    assert asked == ["Replay step 1", "Replay step 13", "Replay step 17"]
    assert highlighted(page) == ["Reset"] and "2 failed steps cannot be replayed" in page.html
    assert "was not kept" in inspector.suggest_fix(2).advice


def test_a_search_is_given_the_other_failures():
    inspector = two_overflows()
    for _ in range(10):
        inspector.step()
    training = inspector._session.run
    assert [one.step for one in training.earlier_failures()] == [1, 5]
    inspector.precision = "bf16-mixed"
    inspector.replay(5)
    others = training.earlier_failures()
    assert [one.step for one in others] == [1, 9]
    with training.trials(from_last=False):
        assert [one.run().loss for one in others] == pytest.approx([0.2, 0.2], rel=0.01)
    assert inspector.step().step == 10


@pytest.mark.usefixtures("no_plots", "in_a_new_folder")
def test_what_is_logged_or_warned_of_during_a_click_is_shown(tmp_path):
    def loss_fn(model, batch):
        warnings.warn("a <word> of warning", stacklevel=1)
        return classify(model, batch)

    page = Page(Inspector(**healthy_job(loss_fn=loss_fn)))
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        page.press("Step")
        assert page.html.count("a &lt;word&gt; of warning") == 1
        tick(page, "0"), page.press("Export"), tick(page, "4"), page.press("Export")
    assert "which are backed up in precision.json.bak" in page.html


@pytest.mark.parametrize(("kept", "holds"), [("0", True), ("3", False)])
def test_a_capture_on_a_patched_model_says_whether_the_fix_holds(kept, holds, tmp_path):
    job = overflowing_job()
    with ampinspect.watch(job["model"], out=tmp_path) as watcher, torch.autocast("cpu", torch.float16):
        classify(job["model"], job["batches"][2]).backward()
    patched = Inspector(**(fresh := overflowing_job()))
    patched.keep_fp32(kept)
    inspector = Inspector.from_capture(watcher.capture, fresh["model"])
    assert ("The fix holds" in repr(inspector)) == holds == (inspector.diagnosis is None)
    assert "random numbers" not in str(inspector.diagnosis)
    assert inspector.fp32_modules == patched.fp32_modules == [kept]


@pytest.mark.usefixtures("no_plots", "in_a_new_folder")
def test_an_audit_and_its_fix_are_remembered():
    page = Page(inspector := inspect_silent("rope_angles_autocast"))
    inspector.audit(14)
    assert "amp-finding" in inspector._dashboard.page.modules.rows["rotary"].box._dom_classes
    inspector.suggest_fix(14)
    page.press("Keep these in fp32")
    assert re.search(r"Before: Audit[^<]*1 finding.</div><div>After: Audit[^<]*no finding", page.html)
    assert "Verified on 14 steps" in page.html and "Earlier audit" in page.html and highlighted(page) == ["Export"]
    page.press("Export")
    assert "Wrote precision.json" in page.html and "not been tried" not in page.html
    tick(page, "rotary", False)
    assert "the audit has 1 finding" in repr(inspector)


@pytest.mark.usefixtures("no_plots", "in_a_new_folder")
def test_findings_that_no_patch_cures_end_in_a_change_to_the_script(tmp_path):
    page = Page(inspector := inspect_silent("norm_gains_never_move"))
    inspector.audit(5), inspector.suggest_fix(5), run(page, 2)
    assert highlighted(page) == ["Switch to bf16-master"]
    page.press("Switch to bf16-master")
    assert highlighted(page) == [] and "In your script, let the optimizer update fp32 copies" in page.html
    page.press("Export")
    assert "no file was written" in page.html and list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("no_plots")
def test_a_child_of_a_kept_module_is_not_said_to_be_released():
    page = Page(inspect_case("t5_ffn_overflow"))
    tick(page, DOWN), tick(page, "blocks.2.ffn"), tick(page, DOWN, False)
    assert "Released" not in page.html and "either way, as blocks.2.ffn does" in page.html


def test_a_glob_matches_anywhere_in_a_name():
    view = view_of(inspect_case("t5_ffn_overflow")._session)
    assert [line.name for line in module_lines(view, query="2.*do")] == [DOWN]


@pytest.mark.parametrize("name", ["t5_ffn_overflow", "variance_square_overflow", "moe_gate_exp_overflow"])
def test_the_value_that_overflowed_is_the_same_wherever_it_shows(name):
    inspector = inspect_case(name)
    found = inspector.run(100)
    view = measured_view(inspector._session)
    text = panels.first_nan_panel(view) + module_table(module_lines(view, False)) + inspector.plot("graph").source
    numbers = [float(one.replace(",", "")) for one in re.findall(r"\b\d{1,3}(?:,\d{3})+\b", text)]
    near = [one for one in numbers if one == pytest.approx(found.magnitude, rel=0.01) and one != 65_504]
    assert len(near) >= 4 and set(near) == {round(found.magnitude)}


def test_the_plots_of_a_watched_run_reach_a_failure_that_has_no_record(figures):
    inspector = Inspector(**healthy_job())
    inspector.run(3)
    failure = Diagnosis(40, "overflow", "forward", "4", magnitude=131_008.0)
    failure_page([failure], inspector._session.run.history)
    course, drift = figures
    assert course.axes[1].get_xlim()[1] > 40 and "step 40 failed" in course.axes[1].get_title("left")
    assert drift_labels(drift)["4"] == "-1.0" and list(drift.axes[0].lines[-1].get_xdata()) == [40]


def test_plots_move_during_a_run_and_mark_the_picked_step(figures, monkeypatch):
    monkeypatch.setattr("ampinspect.ui.dashboard._FIRST_REST", 0)
    monkeypatch.setattr("ampinspect.ui.dashboard._REST_PER_REDRAW", 0)
    page = Page(inspector := Inspector(**healthy_job()))
    run(page, 3)
    assert [len(figure.tips) for figure in figures[::2]] == [1, 2, 3, 3]
    assert [tip.text for tip in figures[-2].tips] == list(map(str, inspector.history))
    assert inspector._dashboard.page.tabs.selected_index == Tab.HISTORY

    page.all(widgets.IntSlider)[0].value = 1
    for figure in figures[-2:]:
        (line,) = [one for one in figure.axes[0].collections if one.get_gid() == "picked"]
        assert line.get_segments()[0][0][0] == 1


def test_a_slow_creep_changes_its_colour():
    inspector = inspect_case("attention_logit_creep")
    inspector.run(40)
    figure = inspector.plot("drift")
    mesh = figure.axes[0].collections[0]
    colours = mesh.to_rgba(mesh.get_array())[list(drift_labels(figure)).index("layers.1.attn")]
    assert np.abs(colours[0] - colours[-1]).max() > 0.2


def test_a_bf16_run_has_its_own_axis_and_one_bad_row():
    inspector = inspect_silent("rope_angles_autocast")
    inspector.step()
    view = measured_view(inspector._session)
    table = module_table(module_lines(view))
    assert "3e38" in table and "65,504" not in table and inspector.plot("rotary").axes[0].get_xlim()[1] > 128
    assert re.findall(r'amp-finding"><td><b>(\w+)', panels.rounding_panel(view)) == ["rotary"]


def test_the_table_needs_no_style_sheet():
    inspector = two_overflows()
    inspector.run(2)
    table = re.search("<table.*</table>", inspector._repr_html_())[0]
    rows = [[tag for tag, _ in tags_in(row) if tag in ("td", "th")] for row in table.split("</tr>")[:-1]]
    assert rows[:3] == [["th"] * 7, ["td"] * 7, ["td"] * 7] and "✖ origin" in table


def test_the_graph_tells_an_overflow_from_a_nan_that_is_passed_on():
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(3)))
    for layer, weight in zip(model, (1000, 0.001, 1000), strict=True):
        nn.init.constant_(layer.weight, weight)
    inspector = Inspector(model, [torch.full((1,), 100.0)], lambda model, x: model(x).sum())
    inspector.step()
    styles = dict(re.findall(r'label="(\d).*style=(\w+)', inspector.plot("graph").source))
    assert styles == {"0": "filled", "1": "dashed", "2": "filled"}


def test_thinning_keeps_the_records_of_failed_steps(monkeypatch):
    monkeypatch.setattr("ampinspect.measure.hooks.MAX_RECORDS", 40)
    history = History([])
    for step in range(1000):
        history.add(StepRecord(step, 1.0, 1.0, False, 1.0, failed=step in (13, 14, 501)))
    assert len(history.records) <= 40 and [one.step for one in history.records if one.failed] == [13, 14, 501]


def test_a_value_that_only_just_overflows_has_bits_below_zero():
    assert [bits_text(bits) for bits in (-0.0004, 0.0004)] == ["-0.01", "0.00"]
