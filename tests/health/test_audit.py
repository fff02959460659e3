"""The audit on the 8 jobs in silent/, judged by their model-labelled SILENT, and each fix by plain_loop."""

import math
import shutil
import statistics
import subprocess
from pathlib import Path
from types import SimpleNamespace

import plain_loop
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    SILENT,
    TESTS,
    Apply,
    assert_same,
    healthy_job,
    inspect_case,
    inspect_silent,
    losses,
    overflowing_job,
    state_of,
)
from pages import Page, tags_in
from torch import nn

import ampinspect
from ampinspect import Inspector
from ampinspect.cli import main

FAULTY = [name for name, job in SILENT.items() if job.SILENT]
ROUNDING = [name for name in FAULTY if SILENT[name].SILENT["kind"] == "rounding"]


def test_the_suite_is_complete():
    assert (len(SILENT), len(FAULTY), len(ROUNDING)) == (8, 6, 4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", FAULTY)
def test_the_kind_the_module_and_the_line(name, seed):
    job, inspector = SILENT[name], inspect_silent(name, seed)
    found, expected = inspector.audit().findings[0], job.SILENT
    assert (found.kind, found.phase) == (expected["kind"], expected["phase"])
    assert found.module in (expected["module"] if isinstance(expected["module"], tuple) else [expected["module"]])
    if marked := [n for n, line in enumerate(Path(job.__file__).read_text().splitlines(), 1) if "# origin" in line]:
        assert found.file == job.__file__ and found.line in marked
    assert found.error > 3 * found.floor if name in ROUNDING else found.surviving < 0.75
    assert "Healthy" not in repr(inspector)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", SILENT)
@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")  # torch 2.11, of RMSNorm
def test_a_sound_job_gets_no_finding_and_is_told_what_was_checked(name, seed):
    audit = inspect_silent(name, seed, **dict(fixed=True) if name in FAULTY else {}).audit()
    assert audit.findings == [] and audit.complete and [probe.step for probe in audit.probes] == [*range(20)]
    assert "no finding" in str(audit) and "over 20 updates" in str(audit)


def final_loss(job, patch=None, **options):
    """Where the loss code itself is at fault, its value in fp32."""
    built = {}
    case = SimpleNamespace(STEPS=job.STEPS, build=lambda: built.update(job.build(**options)) or built)
    outcome = plain_loop.train(case, patch=patch)
    assert outcome.failure is None
    if job.SILENT["module"]:
        return statistics.mean(outcome.losses[-20:])
    judge = job.build(fixed=True)["loss_fn"]
    return statistics.mean(judge(built["model"], batch).item() for batch in built["batches"][-20:])


@pytest.mark.usefixtures("in_a_new_folder")
@pytest.mark.parametrize("name", ROUNDING)
@pytest.mark.long
def test_the_exported_fix_closes_the_gap_to_the_hand_fix(name):
    path = Path(shutil.copy(SILENT[name].__file__, "job.py")).resolve()
    inspector = Inspector(**(job := plain_loop.load(path)).build())
    inspector.audit()
    fix = inspector.suggest_fix()
    assert "falls from" in str(fix) and "the audit finds nothing" in str(fix)
    inspector.keep_fp32(*fix.modules, *fix.lines)
    written = inspector.export("fix.diff" if fix.lines else "precision.json")
    faulty, by_hand = final_loss(job), final_loss(job, fixed=True)
    if fix.lines:
        subprocess.run(["git", "apply", written], check=True)
    ours = final_loss(plain_loop.load(path), None if fix.lines else lambda model: ampinspect.apply(model, written))
    print(f"loss {faulty:.3g}; with the hand fix {by_hand:.3g}; with ours {ours:.3g}")
    assert faulty > by_hand and (faulty - ours) / (faulty - by_hand) >= 0.75


@pytest.mark.parametrize(("name", "cure"), [("norm_gains_never_move", "bf16-master"), ("ema_stuck", "bf16-mixed")])
def test_lost_updates_to_weights_are_cured_by_a_precision(name, cure):
    inspector = inspect_silent(name)
    inspector.audit()
    fix = inspector.suggest_fix()
    assert not fix.modules and f'precision = "{cure}" does' in str(fix)
    inspector.precision = cure
    assert inspector.audit().findings == []


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "bf16-master", "fp16-mixed", "fp32"])
def test_an_audit_changes_nothing(precision):
    results = []
    for audits in (False, True):
        inspector = Inspector(**(job := healthy_job(precision=precision)))
        inspector.run(2)
        if audits:
            assert inspector.audit(5).first_step == 2
            inspector.compare(3)
        inspector.run(3)
        results.append((losses(inspector), state_of(job)))
    assert_same(*results)


def test_an_audit_that_meets_a_failure_gives_no_verdict():
    audit = Inspector(**overflowing_job()).audit()
    assert not audit.complete and "no verdict" in str(audit) and "Step 2 fails" in str(audit)


def test_a_zero_gradient_gives_no_verdict():
    job = healthy_job(precision="bf16", loss_fn=lambda model, batch: 0 * model(batch[0]).sum())
    assert "no verdict" in str(Inspector(**job).audit(3))


@pytest.mark.parametrize("steps", [0, -1, 2.5, "3"])
def test_steps_must_be_a_count(steps):
    with pytest.raises(ampinspect.Error, match="steps"):
        Inspector(**healthy_job()).audit(steps)


def test_the_cast_of_a_batch_is_named():
    model = nn.Sequential(Apply(torch.sin), nn.Linear(8, 1))
    batches = [dict(time=torch.rand(16, 8) * 3000) for _ in range(4)]
    inspector = Inspector(
        model, batches, lambda m, b: (m(b["time"]).float() - 1).square().mean(), precision="bf16-true"
    )
    (found,) = inspector.audit(4).findings
    assert found.phase == "input" and "time" in found.message
    assert 'precision = "bf16-mixed" does' in str(inspector.suggest_fix(4))


def test_advice_to_use_bf16_names_the_trade_and_the_audit():
    inspector = inspect_case("t5_ffn_overflow")
    inspector.run(20)
    assert (fix := inspector.suggest_fix(3)).bf16_works and "precision" in fix.advice and "audit" in fix.advice


def test_nan_in_a_buffer_that_is_only_logged_ends_no_trial():
    audit = inspect_case("healthy_nan_metric_buffer").audit(6)
    assert audit.complete and not audit.findings
    assert "fails" not in repr(inspect_case("healthy_nan_metric_buffer").compare(6))


def test_compare_tells_a_difference_from_noise():
    inspector = inspect_silent("rope_angles_autocast")
    inspector.keep_fp32("rotary")
    runs = inspector.compare(100)
    assert runs.gaps["bf16-mixed"] > runs.noise > abs(runs.gaps["bf16-mixed, patched"])
    assert "higher loss" in repr(runs) and "audit()" in repr(runs)
    sound = inspect_silent("healthy_moe_flips").compare()
    assert abs(sound.gaps["bf16-mixed"]) < sound.noise and "audit()" not in repr(sound)


@pytest.mark.parametrize(("name", "status"), [("count_stops_at_256", 1), ("healthy_moe_flips", 0)])
def test_check_with_an_audit(name, status, tmp_path, capsys):
    command = ["check", str(TESTS / f"silent/{name}.py"), "--steps", "5", "--out", str(tmp_path)]
    assert main(command) == 0 and "not been audited" in capsys.readouterr().out
    assert main([*command, "--audit"]) == status
    assert (tmp_path / "precision.json").exists() == bool(status)
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert ("Rounding in pool" if status else "no finding") in text


@pytest.mark.usefixtures("in_a_new_folder")
def test_the_dashboard_leads_from_the_audit_to_the_export():
    page = Page(inspect_silent("count_stops_at_256"))
    page.press("Step")
    for label in ("Audit", "Find fix", "Keep these in fp32"):
        assert page.control(label).button_style == "primary"
        page.press(label)
        assert "Rounding in pool" in page.html and ("Earlier audit" in page.html) == (label == "Keep these in fp32")
    page.press("Export")
    assert "pool" in Path("precision.json").read_text()


def test_in_bf16_the_rounding_panel_comes_first_and_names_stay_text():
    model = nn.Sequential()
    model.add_module("<script>", nn.LayerNorm(4))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    inspector = Inspector(
        model, [torch.randn(8, 4)], lambda m, x: m(x).float().exp().mean(), optimizer, precision="bf16-true"
    )
    inspector.run(5)
    inspector.audit(4)
    html = Page(inspector).html
    assert html.index("<h3>Rounding") < html.index("Headroom") and "surviv" in html
    assert "&lt;script&gt;" in html and "script" not in dict(tags_in(html))
    inspector.precision = "fp16-mixed"
    inspector.step()
    assert "<h3>Rounding" not in Page(inspector).html and "<h3>Audit" not in Page(inspector).html


@pytest.mark.parametrize("kernel", ["attention", "lstm", "checkpoint", "sparse"])
def test_kernels_that_are_hard_to_repeat_raise_no_alarm(kernel):
    layers = nn.ModuleDict(dict(embed=nn.Embedding(9, 16, sparse=kernel == "sparse"), head=nn.Linear(16, 9)))
    layers["lstm"], layers["block"] = nn.LSTM(16, 16), nn.TransformerEncoderLayer(16, 2, 32, activation="gelu")

    def loss_fn(model, tokens):
        x = model["embed"](tokens)
        if kernel == "checkpoint":
            x = torch.utils.checkpoint.checkpoint(model["block"], x, use_reentrant=False)
        elif kernel != "sparse":
            x = model["lstm"](x)[0] if kernel == "lstm" else model["block"](x)
        return F.cross_entropy(model["head"](x).flatten(0, 1), tokens.flatten())

    audit = Inspector(layers, [torch.randint(9, (8, 8))], loss_fn, precision="bf16").audit(3)
    assert audit.complete and not audit.findings and all(0 < one.error < math.inf for one in audit.probes)
