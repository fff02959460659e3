"""A spike's step, source and place, through each way in."""

import json
import linecache
import math
import random
from pathlib import Path

import pytest
import spiking_jobs as jobs
import torch
from launched import OUT, launching  # noqa: F401 - a fixture
from spiking_jobs import SPIKE, train

import ampinspect
from ampinspect import Inspector
from ampinspect.cli import main
from ampinspect.session.view import verdict, view_of
from ampinspect.spikes.rule import Jumps
from ampinspect.ui.plots import history_figures
from ampinspect.ui.timeline import step_panel
from ampinspect.watching import budget

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def by_watch(job, **options):
    with ampinspect.watch() as watcher:
        train(job, **options)
    assert not watcher.failures
    return watcher.findings


def by_closure(job):
    return by_watch(job, closure=True)


def by_inspector(job):
    with Inspector(**job, precision="bf16-mixed") as inspector:
        assert inspector.run(len(job["batches"])) is None
        return inspector.warnings


DRIVERS = pytest.mark.parametrize("drive", [by_watch, by_closure, by_inspector])


@DRIVERS
def test_the_precision_gets_its_line_and_its_fix(drive):
    (spike,) = drive(jobs.long_documents())
    assert (spike.kind, spike.step, spike.source, spike.module) == ("spike", SPIKE, "precision", "pool")
    assert "stops at 256" in linecache.getline(spike.file, spike.line) and "Keep pool in fp32" in spike.message


@DRIVERS
@pytest.mark.parametrize(("build", "samples"), [(jobs.other_units, (5, 20)), (jobs.whole_batch_scaled, ())])
def test_the_batch_gets_its_samples(drive, build, samples):
    spike, *_ = drive(build())
    assert (spike.step, spike.source, spike.samples) == (SPIKE, "batch", samples)


@DRIVERS
def test_the_weights_get_what_changed(drive):
    (spike,) = drive(jobs.rate_leaps())
    assert (spike.step, spike.source) == (SPIKE, "weights") and spike.module in ("0", "2")
    assert "risen from 0.003 to 1.5" in spike.message


@DRIVERS
def test_a_spike_that_builds_up_over_several_steps(drive):
    job = jobs.regression()
    job["optimizer"] = torch.optim.SGD(job["model"].parameters(), 0.05)
    job["lr_scheduler"] = torch.optim.lr_scheduler.LambdaLR(job["optimizer"], lambda step: 12 if step >= 30 else 1)
    job["batches"] = job["batches"][:37]
    spike = next(one for one in drive(job) if one.kind == "spike")
    assert spike.source == "weights" and spike.step > 30


def test_a_second_moment_that_was_lost():
    job = jobs.regression(lambda _: 10)

    def lose_it(step):
        for state in job["optimizer"].state.values() if step == SPIKE - 1 else ():
            state["exp_avg_sq"].zero_()
            state["step"] += 10_000  # as late in a run, when the bias correction no longer softens it

    (spike,) = by_watch(job, before_step=lose_it)
    assert (spike.step, spike.source) == (SPIKE, "weights") and "gone to zero" in spike.message


@pytest.mark.parametrize("drive", [by_watch, pytest.param(by_inspector, marks=pytest.mark.long)])
def test_a_slow_rise_needs_a_second_sign(drive):
    (spike,) = [one for one in drive(jobs.runaway_logits()) if one.kind == "spike"]
    assert spike.source == "weights" and spike.module in ("blocks.0.1", "blocks.1.1") and "saturated" in spike.message
    assert "scaled_dot_product_attention" in linecache.getline(spike.file, spike.line)
    assert not [one for one in drive(jobs.runaway_logits(is_normalised=True)) if one.kind == "spike"]


@pytest.mark.parametrize("build", [jobs.long_documents, jobs.other_units, jobs.rate_leaps, jobs.runaway_logits])
def test_the_run_is_unharmed_and_nothing_is_replayed_until_it_ends(build):
    torch.manual_seed(0)
    bare = train(build()), torch.rand(())
    torch.manual_seed(0)
    job = build()
    calls = []
    job["model"].register_forward_pre_hook(lambda *_: calls.append(1))
    with ampinspect.watch() as watcher:
        assert (train(job), torch.rand(())) == bare
        assert len(calls) == len(job["batches"]) and "spiked" in str(watcher)


def test_an_inspector_trains_as_if_nothing_had_been_replayed(monkeypatch):
    def losses():
        torch.manual_seed(0)
        job = jobs.other_units()
        job["model"].append(torch.nn.Dropout(0.01))
        with Inspector(**job, precision="bf16-mixed") as inspector:
            inspector.run(SPIKE + 5)
            return [record.loss for record in inspector.history], len(inspector.warnings)

    with_replays, spikes = losses()
    monkeypatch.setattr(Jumps, "of", lambda *_: None)
    assert spikes == 1 and losses() == (with_replays, 0)


@pytest.mark.parametrize(("build", "sign"), [(jobs.other_units, "were sound"), (jobs.rate_leaps, "it lasts")])
@pytest.mark.parametrize("limit", ["replay", "memory"])
def test_with_no_replay_the_following_steps_are_given(monkeypatch, build, sign, limit):
    monkeypatch.setattr(budget, "free_memory", lambda: 100 if limit == "memory" else math.inf)
    job = build()
    with ampinspect.watch(replay=limit != "replay") as watcher:
        train(job)
    (spike,) = watcher.findings
    assert spike.source is None and sign in spike.message and "--audit" in spike.message


def test_the_launcher_keeps_its_status_and_writes_a_fix_that_works(launch, capsys):
    script = "from spiking_jobs import *\ntrain(long_documents())\n"
    assert launch(script) == 0
    (found,) = json.loads((OUT / "findings.json").read_text())
    assert (found["kind"], found["source"], found["module"], found["samples"]) == ("spike", "precision", "pool", [])
    assert f"spiked at step {SPIKE}" in capsys.readouterr().err

    assert launch(script, patch=OUT / "precision.json") == 0
    assert "without a failure" in capsys.readouterr().err


def test_the_dashboard_marks_a_spike_and_can_replay_it():
    with Inspector(**jobs.long_documents(), precision="bf16-mixed") as inspector:
        inspector.run(SPIKE + 5)
        view = view_of(inspector._session)
        assert f"spiked at step {SPIKE}" in verdict(view)
        assert view.can_replay(SPIKE) and "precision" in step_panel(view, SPIKE)
        loss_axes = history_figures(view)[0].axes[0]
        assert SPIKE in [line[0, 0] for marks in loss_axes.collections for line in marks.get_segments()]

        high = inspector.replay(SPIKE).loss
        assert high == inspector.history[SPIKE].loss
        inspector.keep_fp32("pool")
        assert inspector.replay(SPIKE).loss < high / 100


NOISE = {
    "heavy tail": lambda draw, step: draw.lognormvariate(0, 1),
    "one sample": lambda draw, step: draw.gauss(0, 1) ** 2,
    "signed": lambda draw, step: draw.gauss(0, 1) * draw.expovariate(1),
    "mostly zero": lambda draw, step: draw.random() if draw.random() < 0.1 else 0.0,
    "sawtooth": lambda draw, step: (1 + draw.random()) * 0.97 ** (step % 40),
    "growing": lambda draw, step: (1 + draw.random()) * 1.002**step,
}


@pytest.mark.parametrize("name", NOISE)
def test_noise_is_quiet(name):
    alarms = 0
    for seed in range(10):
        draw, jumps = random.Random(seed), Jumps()
        alarms += sum(bool(jumps.add(NOISE[name](draw, step))) for step in range(2000))
    assert alarms == 0


def test_a_spike_soon_after_a_steep_descent():
    jumps = Jumps()
    assert not any(jumps.add(3 * 0.9**step + 0.007) for step in range(70))
    assert jumps.add(1.2)


def test_a_loss_that_grows_by_half_in_each_step():
    jumps = Jumps()
    assert not any(map(jumps.add, [1.0, 1.2] * 20))
    assert [step for step in range(1, 5) if jumps.add(1.2 * 1.5**step)] == [1]


def log_of(losses, first=0):
    return "".join(f"step {step} loss {loss:.4f}\n" for step, loss in enumerate(losses, first))


def test_a_log_shows_the_same_spike_and_keeps_its_exit_status(capsys):
    Path("train.log").write_text(log_of(train(jobs.other_units())))
    log = ampinspect.read_log("train.log")
    assert log.kind == "spike" and f"step {SPIKE}" in log.verdict
    assert main(["log", "train.log"]) == 0 and "A spike" in capsys.readouterr().out


def test_a_run_that_starts_again_in_its_log_is_no_spike():
    falling = [5 * 0.9**step + 0.01 for step in range(200)]
    Path("train.log").write_text(log_of(falling) * 2)
    assert ampinspect.read_log("train.log").kind == "no_failure"


def test_a_spike_before_a_nan_is_evidence():
    Path("train.log").write_text(log_of([1.0, 1.1] * 20 + [90.0, 1.0, math.nan, math.nan]))
    log = ampinspect.read_log("train.log")
    assert log.kind == "nan_loss" and "to 90 at step 40" in str(log)
