"""The dashboard's widgets and the static views, without a browser."""

import json
from pathlib import Path

import ipywidgets as widgets
import pytest
import torch
from helpers import Apply, classify, healthy_job, inspect_case, overflowing_job
from matplotlib.figure import Figure
from pages import Page, saved_outputs, tags_in  # noqa: F401
from torch import nn

from ampinspect import Inspector
from ampinspect.ui.module_list import MOST_ROWS, ROWS_PER_PAGE


@pytest.mark.usefixtures("in_a_new_folder")
def test_from_a_failure_in_the_loss_code_to_its_edit():
    inspector = inspect_case("dice_sum_overflow")
    page = Page(inspector)
    for label in ("Run", "Find fix", "Keep these in fp32", "Export"):
        assert page.control(label).button_style == "primary"
        page.press(label)
    assert "Wrote fix.diff, with 1 line in fp32" in page.html and "<mark>+    overlap, area = torch" in page.html
    assert "masks.float()" in Path("fix.diff").read_text()
    page.press("Release these lines")
    assert inspector.fp32_lines == [] and "Step 5: fp16 overflow" in page.html


def test_from_failure_to_export(tmp_path):
    inspector = Inspector(**overflowing_job())
    page = Page(inspector)
    page.press("Step")
    assert "Healthy through step 0" in page.html and "loss scale" in page.html

    page.press("Run")
    assert "Step 2: fp16 overflow in 0" in page.html and "sample 4" in page.html and "ORIGIN: addmm" in page.html

    page.control("0").value = True
    assert inspector.fp32_modules == ["0"]
    assert "Before: Step 2: loss NaN" in page.html and "Step 2 is healthy in the replay" in page.html
    page.control("0").value = False
    assert "Step 2: fp16 overflow in 0" in page.html

    page.press("Find fix")
    assert "Keep 1 module in fp32" in page.html and inspector.fp32_modules == []
    page.press("Keep these in fp32")
    page.all(widgets.Text)[0].value = str(tmp_path / "p.json")
    page.press("Export")
    assert list(json.loads((tmp_path / "p.json").read_text())["modules"]) == ["0"]

    page.press("Reset")
    assert "No step has run yet" in page.html and page.control("0").value


def test_it_follows_python_calls():
    inspector = Inspector(**overflowing_job())
    page = Page(inspector)
    inspector.run(5)
    inspector.keep_fp32("3")
    assert page.control("3").value and "before the latest change" in page.html
    inspector.precision = "bf16"
    assert page.all(widgets.Dropdown)[0].value == "bf16-mixed"
    inspector.close()
    assert page.control("Step").disabled and page.control("3").disabled


def test_the_precision_selector_replays_the_step():
    inspector = Inspector(**overflowing_job())
    page = Page(inspector)
    page.press("Run")
    page.all(widgets.Dropdown)[0].value = "bf16-mixed"
    assert (inspector.precision, inspector.diagnosis) == ("bf16-mixed", None)
    assert "Switched to bf16-mixed" in page.html


@pytest.mark.parametrize(
    ("error", "shown"), [(KeyboardInterrupt(), "Interrupted"), (OSError("<b>disk</b>"), "&lt;b&gt;disk")]
)
def test_errors_appear_on_the_page(error, shown):
    errors = [error]

    def loss_fn(model, batch):
        if errors:
            raise errors.pop()
        return classify(model, batch)

    page = Page(Inspector(**healthy_job(loss_fn=loss_fn)))
    page.press("Step")
    assert shown in page.html
    page.press("Step")
    assert shown not in page.html and "Healthy through step 0" in page.html


def test_every_module_can_be_reached_and_no_widget_leaks():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(130)))
    inspector = Inspector(model, [torch.ones(1)], lambda model, x: model(x).sum(), init_scale=1)
    page, names = Page(inspector), []
    most_alive = len(widgets.widget._instances) + 4 * (MOST_ROWS - ROWS_PER_PAGE)
    page.press("Step")
    for _ in range(11):
        names += [box.description for box in page.all(widgets.Checkbox)]
        page.press("Next")
    assert sorted(names) == sorted(map(str, range(130))) and page.control("Next").disabled

    page.all(widgets.Text)[1].value = "12?"
    assert len(page.all(widgets.Checkbox)) == 10
    page.press("plot")
    assert "min subnormal" in page.html
    assert Page(inspector).root is page.root and len(widgets.widget._instances) == most_alive


@pytest.mark.parametrize("name", ['<img src=x onerror="alert(1)">', "</svg></style><script>$x^$\\N&amp;"])
def test_names_and_source_lines_stay_text(name, tmp_path):
    model = nn.ModuleDict({name: nn.Sequential(nn.Linear(1, 1), Apply(lambda x: x * 1e9))})  # <script>
    model[name][0].weight.data.fill_(1)
    inspector = Inspector(model, [{name: torch.tensor([5e4])}], lambda model, batch: model[name](batch[name]).sum())
    page = Page(inspector)
    page.press("Run"), page.press("Find fix"), page.press("plot")
    results = [inspector, inspector.diagnosis, inspector.headroom(), inspector.suggest_fix(1), *inspector.warnings]
    report = inspector.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Traceback" not in page.html
    for html in [page.html, report, *(result._repr_html_() for result in results)]:
        assert "&lt;" in html
        assert not [tag for tag, attributes in tags_in(html) if tag == "script" or "onerror" in attributes]


@pytest.mark.parametrize(
    "name",
    [
        "moe_gate_exp_overflow",
        "adam_eps_pure_fp16",
        "silent_clip_in_batch",
        "rsqrt_backward_overflow",
        "uninitialised_weight",
        "healthy_scaler_warmup",
    ],
)
def test_the_report_is_self_contained(name, tmp_path):
    inspector = inspect_case(name)
    empty = inspector.report(tmp_path / "empty.html").read_text(encoding="utf-8")
    assert "No step has run yet" in empty

    diagnosis = inspector.run(30)
    html = inspector.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert ("First NaN or inf" in html) == bool(diagnosis) and "gradient norm" in html
    assert all(row.module in html for row in inspector.headroom())
    links = [
        value for _, attributes in tags_in(html) for key, value in attributes.items() if key.endswith(("src", "href"))
    ]
    assert all(link.startswith(("data:", "#")) for link in links)
    for view in ("loss_scale", "drift", "headroom", inspector.headroom()[0].module):
        assert isinstance(inspector.plot(view), Figure)


def test_a_displayed_inspector_has_a_static_view():
    inspector = Inspector(**overflowing_job())
    inspector.run(5)
    bundle = Page(inspector).bundle
    assert "application/vnd.jupyter.widget-view+json" in bundle
    assert "fp16 overflow in 0" in bundle["text/plain"] and "fp16 overflow in 0" in bundle["text/html"]


def test_a_large_model_is_surveyed_only_on_request(monkeypatch):
    monkeypatch.setattr("ampinspect.session.session.MOST_SURVEYED_UNASKED", 2)
    calls = []
    inspector = Inspector(**healthy_job(loss_fn=lambda model, batch: calls.append(1) or classify(model, batch)))
    page = Page(inspector)
    page.press("Step")
    assert len(calls) == 1 and "own hooks" in page.html and "not measured" not in page.html
    page.press("Look inside")
    assert len(calls) == 3 and "own hooks" not in page.html and "Loss scales from" in page.html


def test_what_a_checkpoint_did_not_restore_is_shown():
    job = healthy_job()
    inspector = Inspector(**job, checkpoint={"model": job["model"].state_dict(), "step": 7})
    assert "Not the optimizer" in Page(inspector).html and "Not the optimizer" in inspector._repr_html_()


def test_the_saved_view_follows_python_calls_up_to_a_failure_and_every_click(saved_outputs):  # noqa: F811
    inspector = Inspector(**overflowing_job())
    page = Page(inspector)
    assert "No step has run yet" in saved_outputs()[0]
    inspector.run(5)
    (failed,) = saved_outputs()
    assert "Step 2: fp16 overflow in 0" in failed
    inspector.keep_fp32("0")
    inspector.replay()
    assert saved_outputs() == [failed]
    page.press("Replay")
    (cured,) = saved_outputs()
    assert "healthy in the replay" in cured and "Earlier failure" in cured and "Step 2: fp16 overflow in 0" in cured


def test_a_loop_of_steps_is_drawn_now_and_then_and_at_its_end(saved_outputs, monkeypatch):  # noqa: F811
    monkeypatch.setattr("ampinspect.ui.dashboard._REST_PER_REDRAW", 1e9)
    inspector = Inspector(**healthy_job())
    page = Page(inspector)
    for _ in range(5):
        inspector.step()
    assert "through step 4" not in page.html
    assert "through step 4" in saved_outputs()[0] and "through step 4" in page.html


def test_a_large_models_plots_follow_the_cell(saved_outputs):  # noqa: F811
    model = nn.Sequential(nn.Linear(1, 1), *(nn.Identity() for _ in range(600)))
    inspector = Inspector(model, [torch.ones(1)], lambda model, x: model(x).sum(), init_scale=1)
    inspector.step()
    page = Page(inspector)
    assert "1 to 12" in page.html and "gradient norm" not in page.html
    assert "<img" in saved_outputs()[0] and "gradient norm" in page.html


def test_the_next_button_is_highlighted_and_named():
    page, path = Page(Inspector(**overflowing_job())), []
    for _ in range(4):
        (label,) = [button.description for button in page.all(widgets.Button) if button.button_style]
        path.append(label)
        assert "suggest_fix()" not in page.html and "keep_fp32(" not in page.html
        if label != "Export":
            page.press(label)
    assert path == ["Run", "Find fix", "Keep these in fp32", "Export"]


def test_export_after_find_fix_writes_the_fix(tmp_path):
    page, path = Page(Inspector(**overflowing_job())), tmp_path / "precision.json"
    page.all(widgets.Text)[0].value = str(path)
    for label in ("Run", "Find fix", "Export"):
        page.press(label)
    assert "the suggested fix" in page.html and '"0":' in path.read_text()


def test_export_does_not_replace_a_config_with_an_empty_one(tmp_path):
    page, path = Page(Inspector(**overflowing_job())), tmp_path / "precision.json"
    path.write_text("mine")
    page.all(widgets.Text)[0].value = str(path)
    page.press("Export")
    assert "nothing to export" in page.html and path.read_text() == "mine"


@pytest.mark.parametrize("size", [2.0**-50, 3.0, 2.0**25])
def test_a_histogram_shows_every_value_and_marks_the_largest(size):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.constant_(model[0].weight, size)
    inspector = Inspector(model, [torch.ones(1)], lambda model, x: model(x).sum(), precision="fp32")
    inspector.step()
    axes = inspector.plot("0").axes[0]
    shares, edges, _ = axes.patches[0].get_data()
    assert (10**shares).sum() == pytest.approx(1) and (edges[0], edges[-1]) == axes.get_xlim()
    assert edges[shares.argmax()] <= axes.lines[0].get_xdata()[0] <= edges[shares.argmax() + 1]


def test_export_keeps_the_users_own_files_and_says_when_the_set_fails(tmp_path):
    inspector, script = Inspector(**overflowing_job()), tmp_path / "train.py"
    page = Page(inspector)
    script.write_text("mine")
    page.press("Run")
    page.control("3").value = True
    page.all(widgets.Text)[0].value = str(script)
    page.press("Export")
    assert "not an earlier export" in page.html and script.read_text() == "mine"

    inspector.export(script)
    page.press("Export")
    assert "step 2 still fails" in page.html and "FP32_MODULES" in script.read_text()
    assert [(path.name, path.read_text()) for path in tmp_path.glob("*.bak*")] == [("train.py.bak", "mine")]


def test_a_row_that_is_ticked_on_a_later_page_stays_there():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(30)))
    page = Page(inspector := Inspector(model, [torch.ones(1)], lambda model, x: model(x).sum(), init_scale=1))
    page.press("Step"), page.press("Next")
    names = [box.description for box in page.all(widgets.Checkbox)]
    page.control(names[3]).value = True
    assert [box.description for box in page.all(widgets.Checkbox)] == names and page.control(names[3]).value
    page.press("Previous")
    assert [page.all(widgets.Checkbox)[0].description] == inspector.fp32_modules


def test_the_verdict_claims_no_more_than_happened():
    page = Page(Inspector(**overflowing_job(optimizer=None)))
    for _ in range(4):
        page.press("Step")
    assert "▲ Step 3 is healthy, but step 2 failed" in page.html and "no weight changes" in page.html
    page.all(widgets.Dropdown)[0].value = "bf16-mixed"
    page.press("Step")
    assert "From step 4 on: bf16-mixed." in page.html


def test_nothing_to_fix_is_not_said_of_a_later_failure():
    inspector = Inspector(**overflowing_job())
    page = Page(inspector)
    inspector.suggest_fix(1)
    assert "Nothing to fix" in page.html
    page.press("Run")
    assert "Nothing to fix" not in page.html and page.control("Find fix").button_style
