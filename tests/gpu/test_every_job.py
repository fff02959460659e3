"""Each small job gets the same answer on CUDA as on the CPU, through each driver."""

import contextlib
import json
import sys
from pathlib import Path

import plain_loop
import pytest
import torch
from gpu_loops import python
from helpers import JOBS, SILENT, TESTS, assert_expected, inspect_case

import ampinspect
from ampinspect import Inspector
from ampinspect.cli import main

FIELDS = ("cause", "phase", "module", "line", "fp32_fixes")
CAUSE_UNKNOWN = {"adam_eps_pure_fp16", "frozen_variance_underflow"}  # under `watch`, on any device
NO_NAN = {"categorical_simplex", "timestep_rounds_up", "clip_norm_overflow"}  # none reaches anything that is traced
MADE_OUTSIDE_THE_STEP = {  # these jobs mark no line, since a replay has none to name
    "adam_eps_pure_fp16": "scaler.step(optimizer)",
    "silent_clip_in_batch": "clips / clips.abs()",
    "text_encoder_outside": "self.wo(",
    "uninitialised_weight": "torch.nan",
}

# One for each way to fail, and a healthy one. `make test` leaves the others to `make test-long`.
TYPICAL = {
    "t5_ffn_overflow",
    "gradient_penalty_sqrt",
    "adam_eps_pure_fp16",
    "batchnorm_stats_poisoned",
    "mask_fill_raises",
    "healthy_scaler_warmup",
    "rope_angles_autocast",
}
assert TYPICAL.issubset(JOBS | SILENT)


def each_of(jobs):
    names = [pytest.param(name, marks=() if name in TYPICAL else pytest.mark.long) for name in jobs]
    return pytest.mark.parametrize("name", names)


def fails(job):
    return job.EXPECT and not hasattr(job, "DAMAGE")


def answer(name, device):
    with inspect_case(name, device=device) as inspector:
        found = inspector.run(JOBS[name].STEPS)
        fix = inspector.suggest_fix(1) if found and found.fp32_fixes else None
    return found and [getattr(found, field) for field in FIELDS], bool(fix and (fix.modules or fix.lines))


@each_of(JOBS)
def test_in_an_inspector(name):
    assert answer(name, None) == answer(name, "cpu")


@each_of(JOBS)
def test_under_watch(name):
    job, watchers = JOBS[name], []

    def watching(*parts):
        watchers.append(ampinspect.watch(*parts))
        return watchers[0]

    assert repr(plain_loop.train(job, around=watching, device="cuda")) == repr(plain_loop.train(job, device="cuda"))
    assert bool(watchers[0].failures) == bool(fails(job))
    if fails(job) and name not in CAUSE_UNKNOWN:
        assert_expected(watchers[0].diagnosis, job)
        torch.manual_seed(0)
        assert_expected(Inspector.from_capture(watchers[0].capture, job.build()["model"]).diagnosis, job)


@each_of(JOBS)
def test_under_the_launcher(name, launcher_leaves_no_trace, monkeypatch):
    job, written = JOBS[name], Path("ampinspect-out/diagnosis.json")
    monkeypatch.setitem(sys.modules, job.__name__, job)  # the script loads it again
    assert main(["run", str(TESTS / "train_case.py"), job.__file__, "cuda"]) == int(hasattr(job, "RAISES"))
    assert written.exists() == bool(fails(job))
    if fails(job) and name not in CAUSE_UNKNOWN:
        found = json.loads(written.read_text())
        for field in {"cause", "phase", "module", "fp32_fixes"}.difference(getattr(job, "UNJUDGED", [])):
            expected = job.EXPECT[field]
            assert found[field] in (expected if isinstance(expected, tuple) else [expected]), field


@each_of(JOBS)
def test_under_the_live_trace(name):
    job = JOBS[name]
    expected = plain_loop.train(job, device="cuda")
    raises = (
        pytest.raises((AssertionError, IndexError, RuntimeError, ValueError))
        if hasattr(job, "RAISES")
        else contextlib.nullcontext()
    )
    with raises as raised, ampinspect.watch(trace=True) as watcher:
        assert repr(plain_loop.train(job, device="cuda", catch=False)) == repr(expected)
    assert raised is None or raised.typename == job.RAISES
    found = watcher.diagnosis
    if not job.EXPECT or name in NO_NAN:
        assert found is None and "verdict" not in str(watcher)
        return
    lines = Path(found.file).read_text().splitlines()
    assert (MADE_OUTSIDE_THE_STEP.get(name) or "# origin") in lines[found.line - 1]
    assert found.cause in (None, job.EXPECT["cause"]) or name == "silent_clip_in_batch"
    assert len(watcher.failures) == 1


@pytest.mark.long
def test_the_commands_in_processes_of_their_own():
    script = [TESTS / "train_case.py", TESTS / "cases/t5_ffn_overflow.py", "cuda"]
    assert "fp16 overflow in blocks.2.ffn.down" in python("-m", "ampinspect", "run", *script).stderr
    patched = python("-m", "ampinspect", "run", "--patch", "ampinspect-out/precision.json", *script)
    assert patched.stdout.endswith("] None\n")


@each_of(SILENT)
@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")  # torch 2.11, of RMSNorm
def test_in_an_audit(name):
    def findings(device, **options):
        torch.manual_seed(0)
        with Inspector(**SILENT[name].build(**options), device=device) as inspector:
            return [(one.kind, one.module, one.line) for one in inspector.audit().findings[:1]]

    assert findings(None) == findings("cpu")
    assert not SILENT[name].SILENT or findings(None, fixed=True) == []
