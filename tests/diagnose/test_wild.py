"""`Inspector` on the 18 jobs in wild/, judged by their model-labelled EXPECT, and each fix by plain_loop."""

import shutil
import subprocess
from pathlib import Path

import plain_loop
import pytest
import torch
from helpers import JOBS, WILD, assert_expected, inspect_case, losses

import ampinspect

HIDDEN = [name for name, job in WILD.items() if hasattr(job, "DAMAGE")]
FAILING = [name for name, job in WILD.items() if job.EXPECT and name not in HIDDEN]


def test_the_suite_is_complete():
    assert (len(WILD), len(FAILING), len(HIDDEN)) == (18, 14, 2)


@pytest.mark.parametrize("name", WILD)
def test_the_answer_is_the_expected_one_and_training_is_that_of_a_plain_loop(name):
    if name == "timestep_rounds_up" and torch.__version__ < "2.6":
        pytest.skip("the plain loop's mse_loss has no bf16 kernel on this CPU build")
    job, inspector = WILD[name], inspect_case(name)
    found = inspector.run(job.STEPS)
    if name in FAILING:
        assert_expected(found, job)
        assert inspector._repr_html_() and inspector.replay().failed and inspector.diagnosis == found
    else:
        hidden = {"clip_norm_overflow": None, "vae_latents_zeroed": "vae.down"}
        expected = [("swallowed_overflow", hidden[name])] if name in HIDDEN else []
        assert found is None and ("Healthy" in repr(inspector)) == (name not in HIDDEN)  # before `warnings` looks
        assert [(warning.kind, warning.module) for warning in inspector.warnings] == expected
    trained = losses(inspector)[: -1 if found and found.raised else None]
    assert list(map(repr, trained)) == list(map(repr, plain_loop.train(job).losses[: len(trained)]))


@pytest.mark.parametrize(
    ("name", "said", "not_said"),
    [
        ("spectral_norm_zero_init", "weight.original is all zeros", "eps"),
        ("eval_fast_path_rows", "set_fastpath_enabled(False)", "clamp"),
        ("eval_fast_path_rows", "masked out entirely", "eps"),
        ("svd_equal_values", "gaps between its singular values", "clamp"),
        ("expanded_distance_negative", "rounded to fp16 by mm", "underflow"),
        ("expanded_distance_negative", "clamp the input of sqrt", "rounded to fp32"),
        ("recompute_in_fp16", "ran in fp16, though the job is bf16-mixed", "suggest_fix"),
        ("kl_clamped_after_exp", "Bound the input of exp", "suggest_fix"),
        ("mask_fill_raises", "finfo", "true value"),
        ("timestep_rounds_up", "clamp the result", ".float()"),
        ("text_encoder_outside", "T5EncoderModel.encoder.block.1.layer.1.DenseReluDense.wo", "in the loss code"),
    ],
)
def test_the_advice_fits_the_op(name, said, not_said):
    text = str(inspect_case(name).run(WILD[name].STEPS))
    assert said in text and not_said not in text


@pytest.mark.usefixtures("in_a_new_folder")
@pytest.mark.parametrize(
    ("name", "modules", "lines"),
    [
        ("box_order_assert", ("decoder.1.down",), []),
        ("categorical_simplex", ("choose",), []),
        ("expanded_distance_negative", ("distance",), []),
        ("mask_fill_raises", ("attend",), []),
        ("orpo_log_odds", ("lm_head",), []),  # the rounding is in the statement that calls the model
        ("recompute_in_fp16", ("blocks.1.down",), []),
        ("recurrent_state_carried", ("cell.gates",), []),
        ("dice_sum_overflow", (), ["overlap, area ="]),
        ("gradient_penalty_sqrt", (), ["squared ="]),
        ("text_encoder_outside", (), ["caption ="]),
        ("freelb_norm_underflow", (), ["norm =", "delta = (delta"]),
        ("timestep_rounds_up", (), ["t = step", "return F.mse_loss"]),
    ],
)
@pytest.mark.long
def test_the_exported_fix_holds_in_a_plain_loop(name, modules, lines):
    path = Path(shutil.copy(JOBS[name].__file__, "job.py")).resolve()
    job = plain_loop.load(path)
    torch.manual_seed(0)
    inspector = ampinspect.Inspector(**job.build())
    inspector.run(job.STEPS)
    fix, source = inspector.suggest_fix(job.STEPS), path.read_text().splitlines()
    numbers = [n for n, line in enumerate(source, 1) if line.strip().startswith(tuple(lines))]
    assert (fix.modules, fix.lines, fix.verified_steps) == (modules, tuple(f"{path}:{n}" for n in numbers), job.STEPS)

    inspector.keep_fp32(*fix.modules, *fix.lines)
    written = inspector.export("fix.diff" if lines else "precision.json")
    if lines:
        subprocess.run(["git", "apply", written], check=True)
        assert "ampinspect" not in path.read_text()
    plain = plain_loop.train(plain_loop.load(path), patch=None if lines else lambda m: ampinspect.apply(m, written))
    assert plain.failure is None
    inspector.reset()
    assert inspector.run(job.STEPS) is None and losses(inspector) == plain.losses
