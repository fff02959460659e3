"""step, run, replay, reset and close."""

import copy
import math
import random
from types import SimpleNamespace

import numpy as np
import plain_loop
import pytest
import torch
from helpers import PRECISIONS, Apply, assert_same, classify, healthy_job, losses, overflowing_job, state_of
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ampinspect
from ampinspect import Inspector


def accumulating(model, batch):
    for half in zip(*(part.chunk(2) for part in batch), strict=True):
        yield classify(model, half) / 2


@pytest.mark.parametrize("loss_fn", [classify, accumulating])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_precision_matches_a_plain_loop(precision, loss_fn):
    plain_job = healthy_job(loss_fn=loss_fn)
    rng = torch.get_rng_state()
    case = SimpleNamespace(build=lambda: (torch.set_rng_state(rng), plain_job)[1], STEPS=8)
    plain = plain_loop.train(case, precision)

    job = healthy_job(loss_fn=loss_fn)
    inspector = Inspector(**job, precision=precision)
    for _ in range(8):
        inspector.step()
        inspector.headroom(), inspector.replay()
    assert losses(inspector) == plain.losses
    assert_same(job["model"].state_dict(), plain_job["model"].state_dict())


def test_clipping_scheduler_and_back_off_match_torch():
    def build():
        job = healthy_job(init_scale=2.0**20, clip_norm=0.1)
        return job | dict(lr_scheduler=torch.optim.lr_scheduler.StepLR(job["optimizer"], 2, 0.5))

    plain, expected = build(), []
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=3)
    with plain_loop.cuda_op_lists():
        for step in range(12):
            plain["optimizer"].zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = classify(plain["model"], plain["batches"][step % 3])
            scale = scaler.get_scale()
            scaler.scale(loss).backward()
            scaler.unscale_(plain["optimizer"])
            norm = nn.utils.clip_grad_norm_(plain["model"].parameters(), 0.1).item()
            scaler.step(plain["optimizer"])
            scaler.update()
            if math.isfinite(norm):
                plain["lr_scheduler"].step()
            expected.append((loss.item(), scale, not math.isfinite(norm), norm))
    plain_state = state_of(plain)

    job, own_scaler = build(), torch.amp.GradScaler("cpu", growth_interval=3)
    inspector = Inspector(**job, scaler=own_scaler)
    assert inspector.run(12) is None
    assert {record.skipped for record in inspector.history} == {True, False}
    for record, (loss, scale, skipped, norm) in zip(inspector.history, expected, strict=True):
        assert (record.loss, record.scale, record.skipped) == (loss, scale, skipped)
        assert not math.isfinite(record.grad_norm) if skipped else record.grad_norm == pytest.approx(norm)
    assert_same(state_of(job), plain_state)
    assert own_scaler.state_dict() == scaler.state_dict()


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("fp16", "fp16-mixed"),
        ("16-mixed", "fp16-mixed"),
        ("bf16", "bf16-mixed"),
        ("16-true", "fp16-true"),
        ("32-true", "fp32"),
    ],
)
def test_aliases(alias, name):
    assert Inspector(**healthy_job(), precision=alias).precision == name


def test_without_an_optimizer_no_weight_changes():
    job = healthy_job(optimizer=None)
    before = copy.deepcopy(dict(job["model"].named_parameters()))
    record = Inspector(**job).step()
    assert record.grad_norm > 0
    assert_same(dict(job["model"].named_parameters()), before)


def test_the_default_loss_is_the_models_own():
    model = nn.Sequential(nn.Linear(2, 1))
    model.forward = lambda x, labels: SimpleNamespace(loss=(model[0](x) - labels).abs().mean())
    inspector = Inspector(model, [dict(x=torch.zeros(2), labels=torch.zeros(1))], precision="fp32")
    assert inspector.step().loss == model[0].bias.abs().item()


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master", "fp16-true"])
def test_after_a_failure_the_state_is_as_before_that_step(precision):
    healthy = overflowing_job()
    assert Inspector(**healthy, precision=precision).run(2) is None
    expected = state_of(healthy)

    job = overflowing_job()
    inspector = Inspector(**job, precision=precision)
    diagnosis = inspector.run(10)
    assert (diagnosis.step, diagnosis.module, diagnosis.samples) == (2, "0", (4,))
    assert inspector.diagnosis is diagnosis
    assert_same(state_of(job), expected)

    assert inspector.run(10).step == 2
    assert [record.failed for record in inspector.history] == [False, False, True]


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master"])
def test_toggles_work_live_and_keep_the_optimizer_state(precision):
    job = overflowing_job()
    inspector = Inspector(**job, precision=precision)
    inspector.run(10)
    before = state_of(job)

    inspector.keep_fp32("0")
    assert math.isfinite(inspector.replay().loss) and inspector.diagnosis is None
    inspector.release("0")
    assert inspector.replay().failed and inspector.diagnosis.module == "0"
    assert_same(state_of(job), before)

    inspector.keep_fp32("0")
    replayed = inspector.replay()
    torch.rand(9)  # whatever the notebook draws meanwhile, the step keeps its dropout mask
    assert inspector.run(6) is None
    assert inspector.history[2] == replayed
    assert [record.step for record in inspector.history] == list(range(8))
    assert {state["step"].item() for state in job["optimizer"].state.values()} == {8}


def test_step_passes_a_failure_as_a_trainer_would():
    inspector = Inspector(**overflowing_job())
    records = [inspector.step() for _ in range(3)]
    assert records[2].skipped and inspector.diagnosis.step == 2
    assert inspector.suggest_fix(3).modules == ("0",)
    assert (inspector.step().scale, inspector.diagnosis) == (64, None)
    assert "step 2 failed" in repr(inspector)


def test_step_never_keeps_spoiled_state():
    job = healthy_job()
    job["batches"][0][0][0] = 1e6
    before = copy.deepcopy(job["model"].state_dict())
    inspector = Inspector(**job)
    assert inspector.step().failed
    assert_same(job["model"].state_dict(), before)
    assert not inspector.step().failed


def test_replay_restores_every_generator_and_attribute():
    class Noisy(nn.Linear):
        calls, generator = 0, None

        def forward(self, x):
            self.calls += 1
            noise = random.random() + np.random.rand() + torch.rand(()) + torch.rand((), generator=self.generator)
            return super().forward(x) * noise * self.calls

    model = Noisy(2, 1)
    model.generator = torch.Generator()
    inspector = Inspector(
        model, [dict(x=torch.ones(2))], lambda model, batch: model(batch.pop("x").mul_(2)).sum(), precision="fp32"
    )
    inspector.run(2)
    assert inspector.replay() == inspector.replay() == inspector.history[-1]
    assert model.calls == 2


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", ["loader", "loader with a generator", "iterator"])
def test_reset_repeats_the_run(precision, kind):
    job = healthy_job()
    data = TensorDataset(*map(torch.cat, zip(*job["batches"], strict=True)))
    generator = torch.Generator() if kind == "loader with a generator" else None
    job["batches"] = iter(job["batches"] * 2) if kind == "iterator" else DataLoader(data, 6, True, generator=generator)
    job["lr_scheduler"] = torch.optim.lr_scheduler.LambdaLR(job["optimizer"], lambda step: 1 / (1 + step))
    inspector = Inspector(**job, precision=precision)
    start = state_of(job)
    inspector.run(5)
    first = inspector.history

    inspector.reset()
    assert inspector.history == []
    assert_same(state_of(job), start)
    inspector.run(5)
    assert inspector.history == first


def test_reset_keeps_the_fp32_set():
    inspector = Inspector(**overflowing_job())
    inspector.keep_fp32("0")
    inspector.reset()
    assert inspector.fp32_modules == ["0"] and inspector.run(4) is None


def test_an_iterator_that_runs_out_says_so():
    job = healthy_job()
    inspector = Inspector(**job | dict(batches=iter(job["batches"])))
    with pytest.raises(ampinspect.Error, match="ran out after 3 steps"):
        inspector.run(5)
    assert len(inspector.history) == 3 and inspector.replay() == inspector.history[-1]


def test_reset_refuses_an_iterator_that_is_too_long_to_remember(monkeypatch):
    monkeypatch.setattr("ampinspect.replay.batches.MAX_REMEMBERED_BYTES", 200)
    job = healthy_job()
    inspector = Inspector(**job | dict(batches=iter(job["batches"])))
    inspector.run(2)
    before = state_of(job)
    with pytest.raises(ampinspect.Error, match="Nothing was reset"):
        inspector.reset()
    assert_same(state_of(job), before)


@pytest.mark.parametrize("given", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_close_gives_the_model_back(precision, given, tmp_path):
    job = healthy_job()
    model = job["model"].to(given)
    attributes, parameters = [set(vars(module)) for module in model.modules()], list(model.parameters())
    weight = model[0].weight.clone()
    with Inspector(**job, precision=precision) as inspector:
        inspector.keep_fp32("1")
        assert inspector.run(3) is None

    assert [set(vars(module)) for module in model.modules()] == attributes
    assert all(a is b for a, b in zip(parameters, job["optimizer"].param_groups[0]["params"], strict=True))
    assert {t.dtype for t in model.state_dict().values()} == {given, torch.int64}
    assert not model[0].weight.equal(weight)
    classify(model, (torch.randn(6, 4, dtype=given), torch.zeros(6).long())).backward()
    job["optimizer"].step()

    inspector.close()
    assert '"1"' in inspector.export(tmp_path / "precision.json").read_text()
    assert "closed" in inspector.report(tmp_path / "report.html").read_text(encoding="utf-8")
    with pytest.raises(ampinspect.Error, match="closed"):
        inspector.step()


def test_a_second_inspector_on_a_half_model_finds_the_fp32_weights():
    job = healthy_job()
    before = copy.deepcopy(job["model"].state_dict())
    Inspector(**job, precision="fp16-master")
    assert job["model"][0].weight.dtype == torch.float16
    Inspector(**job, precision="fp32")
    assert_same(job["model"].state_dict(), before)


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master"])
def test_a_weight_edited_between_steps_is_used(precision):
    job = overflowing_job()
    inspector = Inspector(**job, precision=precision)
    inspector.run(10)
    job["model"][0].weight.data /= 1000
    assert not inspector.replay().failed
    assert inspector.run(4) is None


@pytest.mark.parametrize("old", PRECISIONS)
@pytest.mark.parametrize("new", PRECISIONS)
def test_precision_can_change_between_steps(old, new):
    def build():
        job = healthy_job()
        return job | dict(optimizer=torch.optim.SGD(job["model"].parameters(), lr=0.1, momentum=0.9))

    reference, seen = Inspector(**build(), precision="fp32"), []
    reference.run(4)
    job = build()
    job["model"][4].register_forward_hook(lambda _, __, output: seen.append(str(output.dtype)))
    inspector = Inspector(**job, precision=old)
    inspector.run(2)
    inspector.precision = new
    inspector.replay(), inspector.run(2)
    assert set(seen[2:]) == {dict(fp16="torch.float16", bf16="torch.bfloat16", fp32="torch.float32")[new[:4]]}
    assert losses(inspector) == pytest.approx(losses(reference), rel=0.03)


def test_normal_back_off_costs_one_more_pass():
    calls = []
    job = healthy_job(init_scale=2.0**30, loss_fn=lambda model, batch: calls.append(1) or classify(model, batch))
    inspector = Inspector(**job)
    assert inspector.run(20) is None
    assert len(calls) == 20 + sum(record.skipped for record in inspector.history) > 25


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("where", ["forward", "backward", "between losses", "optimizer", "scheduler"])
@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master"])
def test_an_interrupted_step_leaves_nothing_behind(precision, where, error):
    armed = []

    def trap(place):
        if place == where and armed:
            raise armed.pop()

    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.float16, enabled=precision == "fp16-mixed"):  # still open at each yield
            for loss in accumulating(model, batch):
                loss.register_hook(lambda _: trap("backward"))
                yield loss
                trap("between losses")

    def build():
        job = healthy_job(loss_fn=loss_fn)
        job["model"].append(Apply(lambda x: trap("forward") or x))
        job["optimizer"].register_step_post_hook(lambda *_: trap("optimizer"))
        job["lr_scheduler"] = torch.optim.lr_scheduler.LambdaLR(job["optimizer"], lambda n: trap("scheduler") or 0.9**n)
        inspector = Inspector(**job, precision=precision)
        inspector.keep_fp32("1", "5")
        return job, inspector

    _, reference = build()
    reference.run(4)

    job, inspector = build()
    inspector.run(2)
    before = state_of(job)
    armed.append(error())
    with pytest.raises(error):
        inspector.run(2)
    assert_same(state_of(job), before)
    assert all(parameter.grad is None for parameter in job["model"].parameters())
    inspector.run(2)
    assert inspector.history == reference.history


@pytest.mark.parametrize("call", range(4, 9))
def test_an_interrupt_during_the_diagnosis_leaves_nothing_behind(call):
    calls = []

    def loss_fn(model, batch):
        calls.append(1)
        if len(calls) == call:
            raise KeyboardInterrupt
        return classify(model, batch)

    job = overflowing_job(loss_fn=loss_fn)
    inspector = Inspector(**job, precision="fp16-master")
    inspector.run(2)
    before = state_of(job)
    with pytest.raises(KeyboardInterrupt):
        inspector.run(1), inspector.suggest_fix(3)
    assert_same(state_of(job), before)
    assert (inspector.precision, inspector.fp32_modules, inspector.run(1).module) == ("fp16-master", [], "0")
