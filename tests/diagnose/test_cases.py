"""The 23 small jobs in cases/, judged by their model-labelled EXPECT and by plain_loop."""

import re
import runpy
from pathlib import Path

import plain_loop
import pytest
from helpers import CASES, inspect_case, losses

import ampinspect

FAILING = [name for name, case in CASES.items() if case.EXPECT]
PATCHABLE = [
    name
    for name in FAILING
    if (expect := CASES[name].EXPECT)["fp32_fixes"] and expect["module"] and expect["phase"] != "optimizer"
]


def test_the_suite_is_complete():
    assert (len(CASES), len(FAILING), len(PATCHABLE)) == (23, 20, 11)


@pytest.mark.parametrize("name", FAILING)
def test_diagnosis_is_the_expected_one(name):
    case = CASES[name]
    diagnosis = inspect_case(name).run(case.STEPS)
    expect = dict(case.EXPECT)
    op = expect.pop("op")
    assert {key: getattr(diagnosis, key) for key in expect} == expect
    assert re.search(op, diagnosis.op) if op else diagnosis.op is None

    marked = [n for n, line in enumerate(Path(case.__file__).read_text().splitlines(), 1) if "# origin" in line]
    assert (diagnosis.file, diagnosis.line) == ((case.__file__, *marked) if marked else (None, None))
    assert ("No precision setting will help" in diagnosis.advice) == (not expect["fp32_fixes"])


@pytest.mark.parametrize("name", sorted(CASES.keys() - FAILING))
def test_healthy_jobs_raise_no_alarm(name):
    inspector = inspect_case(name)
    assert inspector.run(CASES[name].STEPS) is None
    swallowed = [("swallowed_overflow", "blocks.1.down")] if name == "healthy_clamped_overflow" else []
    assert [(warning.kind, warning.module) for warning in inspector.warnings] == swallowed
    assert inspector.suggest_fix(5).modules == ()


@pytest.mark.parametrize("name", CASES)
def test_training_is_bit_identical_to_a_plain_loop(name):
    inspector = inspect_case(name)
    inspector.run(CASES[name].STEPS)
    plain, steps = plain_loop.train(CASES[name]), len(inspector.history)
    assert list(map(repr, losses(inspector))) == list(map(repr, plain.losses[:steps]))
    assert [record.scale for record in inspector.history] == plain.scales[:steps]


@pytest.mark.parametrize(
    ("name", "samples"),
    [
        ("t5_ffn_overflow", (2,)),
        ("batchnorm_stats_poisoned", (1,)),
        ("input_beyond_fp16", (1,)),
        ("mask_min_plus_scores", (1,)),
        ("fully_masked_row", (0,)),
        ("silent_clip_in_batch", (2,)),
        ("uninitialised_weight", ()),
    ],
)
def test_the_planted_sample_is_named(name, samples):
    assert inspect_case(name).run(CASES[name].STEPS).samples == samples


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("focal_clamp_rounds_to_one", "p = p.clamp("),
        ("freelb_norm_underflow", "norm = delta.grad"),
        ("gradient_penalty_sqrt", "squared = (slope * slope)"),
    ],
)
def test_the_rounding_line_is_named(name, source):
    assert inspect_case(name).run(CASES[name].STEPS).rounded_at.source.startswith(source)


@pytest.mark.parametrize("name", ["rsqrt_backward_overflow", "gradient_penalty_sqrt"])
def test_a_collapse_is_called_at_its_first_step(name):
    diagnosis = inspect_case(name).run(CASES[name].STEPS)
    assert diagnosis.step == 0
    assert "No loss scale cures it" in str(diagnosis)


@pytest.mark.parametrize("name", PATCHABLE)
@pytest.mark.long
def test_the_exported_fix_holds_in_a_plain_loop(name, tmp_path):
    case, inspector = CASES[name], inspect_case(name)
    diagnosis = inspector.run(case.STEPS)
    fix = inspector.suggest_fix(steps=case.STEPS)
    assert (fix.modules, fix.verified_steps) == ((diagnosis.module,), case.STEPS)
    assert fix.loss == pytest.approx(fix.fp32_loss, rel=0.02)
    drifting = name in ("attention_logit_creep", "moe_gate_exp_overflow", "wav2vec_conv_drift")
    assert ("treats a symptom" in fix.advice) == drifting

    inspector.keep_fp32(*fix.modules)
    config, snippet = inspector.export(tmp_path / "precision.json"), inspector.export(tmp_path / "fix.py")
    with_config = plain_loop.train(case, patch=lambda model: ampinspect.apply(model, config))
    assert with_config.failure is None
    assert plain_loop.train(case, patch=runpy.run_path(snippet)["apply"]) == with_config


@pytest.mark.parametrize("name", sorted(set(FAILING) - set(PATCHABLE)))
def test_no_modules_are_offered_where_none_help(name):
    inspector = inspect_case(name)
    diagnosis = inspector.run(CASES[name].STEPS)
    fix = inspector.suggest_fix(5)
    assert fix.modules == () and bool(fix.verified_steps) == bool(fix.lines)
    assert fix.lines or diagnosis.advice.rpartition("to keep in fp32. ")[2] in fix.advice


@pytest.mark.parametrize(("name", "edit"), [("adam_eps_pure_fp16", "eps=1e-08"), ("dice_sum_overflow", ".float()")])
def test_the_advice_gives_the_edit(name, edit):
    assert edit in inspect_case(name).run(CASES[name].STEPS).advice
