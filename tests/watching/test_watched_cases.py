"""`watch` on the jobs in cases/ and wild/, judged by their model-labelled EXPECT, and again from each capture."""

import plain_loop
import pytest
import torch
from helpers import CASES, JOBS, assert_expected
from watched_cases import CAUSE_UNKNOWN, FAILING

import ampinspect
from ampinspect import Inspector

# The update overwrites the weights that a replay needs, and the cast to half came before the watching.
NO_FIX = {"timestep_rounds_up", "text_encoder_outside"}
pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def watched(name, **options):
    """The watcher, after a run that must be bit-identical to the bare one."""
    if name == "timestep_rounds_up" and torch.__version__ < "2.6":
        pytest.skip("this torch's CPU has no mse_loss in bf16")
    watchers = []
    outcome = plain_loop.train(
        JOBS[name], around=lambda *parts: watchers.append(ampinspect.watch(*parts, **options)) or watchers[0]
    )
    assert repr(outcome) == repr(plain_loop.train(JOBS[name]))
    assert [record.scale for record in watchers[0].history] == outcome.scales
    return watchers[0], outcome


def reopened(watcher, name):
    torch.manual_seed(0)
    return Inspector.from_capture(watcher.capture, JOBS[name].build()["model"])


def test_the_suite_is_complete():
    assert (len(JOBS), len(FAILING), sum(job.EXPECT is None for job in JOBS.values())) == (41, 34, 5)


@pytest.mark.parametrize("name", sorted(set(FAILING) - CAUSE_UNKNOWN))
@pytest.mark.long
def test_the_failure_is_named_and_its_capture_replays(name):
    job, (watcher, _) = JOBS[name], watched(name)
    assert_expected(watcher.diagnosis, job)
    with reopened(watcher, name) as inspector:
        assert_expected(inspector.diagnosis, job)
        assert inspector.replay().failed and inspector.diagnosis.step == watcher.diagnosis.step
        assert inspector._repr_html_()
        fix = inspector.suggest_fix(1)
        assert bool(fix.modules or fix.lines) == (job.EXPECT["fp32_fixes"] and name not in NO_FIX)
        inspector.keep_fp32(*fix.modules, *fix.lines)
        assert inspector.replay().failed == (not fix.verified_steps)


@pytest.mark.parametrize("name", ["moe_gate_exp_overflow", "attention_logit_creep"])
def test_a_drift_inside_a_module_is_forecast(name):
    watcher, _ = watched(name, replay=False)
    (forecast,) = (warning for warning in watcher.warnings if warning.kind == "shrinking_headroom")
    assert forecast.module == JOBS[name].EXPECT["module"] and forecast.step < 0.75 * watcher.diagnosis.step


@pytest.mark.parametrize("name", sorted(CAUSE_UNKNOWN))
def test_what_was_not_measured_is_not_claimed(name):
    found = watched(name)[0].diagnosis
    assert (found.cause, found.fp32_fixes, found.module) == (None, None, JOBS[name].EXPECT["module"])


def test_the_capture_has_the_values_from_before_the_cast_if_the_model_does():
    name = "frozen_variance_underflow"
    assert_expected(reopened(watched(name)[0], name).diagnosis, JOBS[name])


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if job.EXPECT is None])
def test_a_healthy_job_is_quiet(name, replay, tmp_path):
    watcher, outcome = watched(name, replay=replay)
    assert (watcher.failures, watcher.capture, list(tmp_path.iterdir())) == ([], None, [])
    if name in CASES:
        assert [record.loss for record in watcher.history] == pytest.approx(outcome.losses)
        assert [record.skipped for record in watcher.history] == outcome.skipped


def test_latents_that_are_zeroed_get_a_warning():
    watcher, _ = watched("vae_latents_zeroed")
    assert [(one.kind, one.module) for one in watcher.warnings] == [("swallowed_overflow", "vae.down")]


@pytest.mark.parametrize(
    "name", ["t5_ffn_overflow", "dice_sum_overflow", "rsqrt_backward_overflow", "box_order_assert"]
)
def test_without_a_replay_the_capture_is_diagnosed_when_it_is_opened(name):
    watcher, _ = watched(name, replay=False)
    assert watcher.diagnosis.fp32_fixes is None
    assert ("was traced" if name == "rsqrt_backward_overflow" else "was not replayed") in str(watcher.diagnosis)
    assert_expected(reopened(watcher, name).diagnosis, JOBS[name])
