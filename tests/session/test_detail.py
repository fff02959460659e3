"""A step that nobody sees is measured less, and the run loses nothing by it."""

import itertools
import math

import pytest
import torch
from helpers import PRECISIONS, Apply, assert_same, classify, healthy_job, inspect_case, overflowing_job, state_of
from torch import nn

from ampinspect import Inspector
from ampinspect.errors import OutOfBatches
from ampinspect.measure.hooks import Detail
from ampinspect.session import detail
from ampinspect.session.training import train_step
from ampinspect.state import owned


@pytest.fixture(autouse=True)
def settled_at_once(monkeypatch):
    monkeypatch.setattr(detail, "FIRST_STEPS", 1)


def train(inspector, steps, is_shown=False):
    """Up to a failure. Returns the detail that each step ended with."""
    run = inspector._session.run
    details = []

    def work():
        with detail.ending_in_full(run):
            while len(details) < steps and not (details and run.diagnosis):
                train_step(run, hold_failure=True, is_shown=is_shown)
                details.append(run.outcome.stats.detail)

    inspector._session.work(work)
    return details


def results(inspector):
    run = inspector._session.run
    stats = run.outcome.stats
    peaks = [stats.peaks[kind] for kind in ("activation", "gradient", "weight")]
    return repr([list(inspector.history), inspector.diagnosis, inspector._session.warnings, peaks])


def assert_nothing_is_lost(build, steps):
    """Returns the inspector that measured less."""
    found = []
    for is_shown in (True, False):
        job = build()
        inspector = Inspector(**job)
        details = train(inspector, steps, is_shown)
        found.append([results(inspector), state_of(job)])
    assert_same(*found)
    assert min(details) < Detail.FULL
    return inspector


@pytest.mark.parametrize("precision", PRECISIONS)
def test_training_is_the_same(precision):
    def build():
        job = healthy_job(precision=precision, clip_norm=1.0)
        return job | dict(lr_scheduler=torch.optim.lr_scheduler.ExponentialLR(job["optimizer"], 0.9))

    assert assert_nothing_is_lost(build, 6).diagnosis is None


def bad_batch(job):
    job["batches"][2][0][1] = math.inf


def bad_buffer(job):
    job["batches"][2][0][1] = 1e30  # the variance overflows, and the output is finite


def bad_update(job):
    job["lr_scheduler"] = torch.optim.lr_scheduler.LambdaLR(job["optimizer"], lambda step: 1 if step < 2 else math.inf)


def bad_gradient(job):
    job["batches"][2][0][:] = 0
    job["loss_fn"] = lambda model, batch: classify(model, batch) + (model[0].weight * batch[0][0]).abs().sum().sqrt()


def bad_write(job):
    def loss_fn(model, batch):
        model.codes.data.div_(batch[0].abs().max())  # as a codebook's average is written
        return classify(model, batch)

    job["model"].codes = nn.Parameter(torch.ones(2), requires_grad=False)
    job["batches"][2][0][:] = 0
    job["loss_fn"] = loss_fn


def failed_assert(job):
    def checked(x):
        assert x.isfinite().all()
        return x

    bad_batch(job)
    job["model"].append(Apply(checked))


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed"])
@pytest.mark.parametrize("spoil", [bad_batch, bad_buffer, bad_update, bad_gradient, bad_write, failed_assert])
def test_a_failure_in_an_unmeasured_step_is_the_same(spoil, precision):
    def build():
        job = healthy_job(precision=precision)
        spoil(job)
        return job

    assert assert_nothing_is_lost(build, 5).diagnosis.step == 2


def test_an_overflow_is_the_same():
    assert assert_nothing_is_lost(overflowing_job, 5).diagnosis.module == "0"


def test_a_weight_may_be_a_mask_or_too_large_to_square():
    def build():
        job = healthy_job(precision="fp32")
        job["model"].mask = nn.Parameter(torch.tensor([0, -math.inf]))
        job["model"].large = nn.Parameter(torch.tensor([1e30]))
        return job

    assert assert_nothing_is_lost(build, 4).diagnosis is None


@pytest.mark.parametrize("own_autocast", [False, True])
def test_one_batch_that_nearly_overflows_fp16_is_warned_of(own_autocast):
    def loss_fn(model, x):
        with torch.autocast("cpu", torch.float16):
            return model(x).float().mean()

    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.ones_(model[0].weight)
    batches = torch.tensor([[1.0], [1.0], [60_000.0], [1.0], [1.0]])
    inspector = Inspector(model, batches, loss_fn, precision="fp32" if own_autocast else "fp16-mixed", init_scale=1)
    train(inspector, 5)
    assert [(one.kind, one.step) for one in inspector._session.warnings] == [("low_headroom", 2)]


def test_a_forecast_has_every_point():
    rows = []
    for is_shown in (True, False):
        inspector = inspect_case("moe_gate_exp_overflow")
        train(inspector, 12, is_shown)
        rows.append([(step, bits.tobytes()) for step, bits in inspector._session.run.history.headroom])
    assert rows[0] == rows[1] and len(rows[0]) == 12


def test_a_spike_in_an_unmeasured_step_is_explained():
    def build():
        job = healthy_job(precision="fp32", loss_fn=lambda model, batch: (model(batch[0]) - batch[1]).square().mean())
        job["batches"] = [(torch.randn(6, 4), torch.ones(6, 3)) for _ in range(30)]
        job["batches"][27][1][4] = 100
        return job

    (spike,) = assert_nothing_is_lost(build, 30)._session.warnings
    assert (spike.step, spike.source, spike.samples) == (27, "batch", (4,))


def test_the_last_step_is_complete_when_the_batches_run_out():
    job = healthy_job(precision="fp32")
    inspector = Inspector(**job | dict(batches=iter(job["batches"])))
    with pytest.raises(OutOfBatches):
        train(inspector, 5)
    assert "4" in inspector._session.run.outcome.stats.peaks["gradient"]
    assert inspector.replay() == inspector.history[2]


def test_after_a_failure_that_does_not_repeat_every_step_is_measured():
    calls = itertools.count()
    job = healthy_job(precision="fp32")
    job["model"].append(Apply(lambda x: x * (math.nan if next(calls) == 2 else 1)))
    inspector = Inspector(**job)
    assert train(inspector, 5) == [Detail.FULL, Detail.TOTALS, Detail.TOTALS]
    assert inspector.diagnosis.cause is None
    assert train(inspector, 3) == [Detail.FULL] * 3


def test_without_rewind_every_step_is_measured():
    assert train(Inspector(**healthy_job(precision="fp32"), rewind=False), 3) == [Detail.FULL] * 3


def test_a_new_precision_is_looked_at_first():
    inspector = Inspector(**healthy_job(precision="fp32"))
    assert train(inspector, 2) == [Detail.FULL, Detail.TOTALS]
    inspector.precision = "fp16-mixed"
    assert train(inspector, 2) == [Detail.FULL, Detail.FORWARD]


def test_a_module_that_returns_its_childs_output_has_that_gradient_unless_it_writes_to_it():
    passing = nn.Sequential(nn.Linear(1, 1))
    writing = nn.Sequential(nn.Linear(1, 1))
    writing.forward = lambda x: writing[0](x).mul_(3)
    models = nn.ModuleList([passing, writing])
    inspector = Inspector(models, [torch.ones(1)], lambda _, x: 2 * (passing(x) + writing(x)).sum(), precision="fp32")
    inspector.step()
    gradients = inspector._session.run.outcome.stats.peaks["gradient"]
    assert {name: peak.max_abs for name, peak in gradients.items()} == {"0": 2, "0.0": 2, "1": 2, "1.0": 6}


def test_a_scheduler_does_not_make_each_step_walk_the_moments(monkeypatch):
    job = healthy_job()
    inspector = Inspector(**job, lr_scheduler=torch.optim.lr_scheduler.ExponentialLR(job["optimizer"], 0.9))
    inspector.run(3)
    walked = []
    slots = owned.SavedSlots
    monkeypatch.setattr(owned, "SavedSlots", lambda holder: walked.append(id(holder)) or slots(holder))
    inspector.step()
    assert id(job["optimizer"]) in walked and id(job["optimizer"].state) not in walked


def test_the_norm_of_many_short_gradients():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(20)))
    record = Inspector(model, [torch.ones(2)], lambda model, x: model(x).sum(), precision="fp32").step()
    assert record.grad_norm == pytest.approx(
        torch.cat([one.grad.flatten() for one in model.parameters()]).norm().item()
    )


def test_run_measures_only_its_first_and_last_step():
    inspector = Inspector(**healthy_job(precision="fp32"))
    inspector.run(6)
    run = inspector._session.run
    assert [step for step, _ in run.history.headroom] == [0, 5] and run.outcome.stats.detail is Detail.FULL


def test_gradients_that_fail_once_in_an_unmeasured_step_are_a_failure_in_backward():
    calls = itertools.count()
    job = healthy_job(precision="fp32")
    job["model"][0].weight.register_hook(lambda gradient: gradient * (math.nan if next(calls) == 2 else 1))
    found = Inspector(**job).run(5)
    assert (found.step, found.cause, found.phase) == (2, None, "backward")
