"""A replay leaves no trace, or says what it could not put back."""

import collections
import functools
import itertools
import queue
import sys
from types import ModuleType, SimpleNamespace

import gan_inside_loss
import numpy as np
import plain_loop
import pytest
import torch
from helpers import assert_same, classify, healthy_job, losses, overflowing_job
from stateful import STATES, Stateful
from torch import nn
from torch.optim import lr_scheduler
from usual_loop import train

import ampinspect
from ampinspect import Inspector

# How to make some state, and how a forward pass moves it and gets a number from it.


def stateful_job(make, use, build=healthy_job):
    job = build(init_scale=2.0**19)  # its first steps are skipped, and so replayed
    job["model"].append(Stateful(make, use))
    return job


def plain_losses(build, steps):
    return plain_loop.train(SimpleNamespace(build=lambda: build() | dict(precision="fp16-mixed")), steps=steps).losses


def restless(inspector, steps):
    """Train, with every kind of replay in between."""
    for _ in range(steps):
        record = inspector.step()
        assert inspector.replay().loss == record.loss
        inspector.headroom()
    inspector.suggest_fix(2), inspector.compare(2), inspector.step()


@pytest.mark.parametrize("kind", STATES)
def test_whatever_a_module_holds(kind, caplog):
    build = functools.partial(stateful_job, *STATES[kind])
    expected, inspector = plain_losses(build, 5), Inspector(**build())
    restless(inspector, 4)
    assert losses(inspector) == expected and inspector.history[0].skipped and not caplog.records
    inspector.reset()
    inspector.run(5)
    assert losses(inspector) == expected


@pytest.mark.parametrize("kind", sorted(STATES.keys() - {"hidden module"}))
def test_a_watched_replay_leaves_it_alone_too(kind, tmp_path):
    build = functools.partial(stateful_job, *STATES[kind], overflowing_job)
    watcher, state = train(build(), lambda *parts: ampinspect.watch(*parts, out=tmp_path), steps=8)
    assert_same(state, train(build(), steps=8)[1])
    assert watcher.diagnosis.module == "0"


def test_a_rewind_keeps_each_object_the_same_object():
    job = stateful_job(*STATES["nested"])
    held, inner = job["model"][-1].held, job["model"][-1].held["a"]
    restless(Inspector(**job), 2)
    assert job["model"][-1].held is held and held["a"] is inner and inner == [{"n": 3}]


def test_a_gan_whose_critic_is_stepped_inside_the_loss(caplog):
    torch.manual_seed(0)
    inspector = Inspector(**gan_inside_loss.build())
    restless(inspector, gan_inside_loss.STEPS - 1)
    assert losses(inspector) == plain_loop.train(gan_inside_loss).losses and not caplog.records


class Critic:
    """All of it is outside the model, and it accumulates its gradients over two steps."""

    def __init__(self):
        self.net, self.noise = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), np.random.default_rng(0)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.1)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def __call__(self, model, batch):
        logits = model(batch[0])
        self.net(logits.detach()).float().pow(3).mean().backward()
        if self.noise.random() < 0.5:
            self.optimizer.step(), self.schedule.step(), self.optimizer.zero_grad()
        return torch.func.functional_call(
            self.net, {k: v.detach() for k, v in self.net.named_parameters()}, logits
        ).std()


def through_a_global(model, batch):
    return GLOBALS["critic"](model, batch)


GLOBALS = {}
WAYS = {
    "object": lambda critic: critic,
    "method": lambda critic: critic.__call__,
    "partial": lambda critic: functools.partial(Critic.__call__, critic),
    "closure": lambda critic: torch.enable_grad()(lambda model, batch: critic(model, batch)),
    "default": lambda critic: lambda model, batch, critic=critic: critic(model, batch),
    "global": lambda critic: GLOBALS.update(critic=critic) or through_a_global,
}


@pytest.mark.parametrize("way", WAYS)
def test_however_the_loss_function_reaches_its_own_optimizer(way, caplog):
    def build():
        return healthy_job(init_scale=2.0**20) | dict(loss_fn=WAYS[way](Critic()))

    expected, inspector = plain_losses(build, 6), Inspector(**build())
    restless(inspector, 5)
    assert losses(inspector) == expected and not caplog.records


class TwoInOne(torch.optim.Optimizer):
    """One optimizer for the matrices and another for the rest."""

    def __init__(self, weights):
        matrices, others = ([weight for weight in weights if weight.ndim == n] for n in (2, 1))
        self.parts = torch.optim.SGD(matrices, 0.05, momentum=0.9), torch.optim.Adam(others)
        super().__init__([part.param_groups[0] for part in self.parts], {})

    def step(self):
        for part in self.parts:
            part.step()


def warm_up_and_decay(optimizer):
    return [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 5)]


def prepared(optimizer):
    optimizer = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(optimizer)
    return dict(optimizer=optimizer, lr_scheduler=lr_scheduler.ExponentialLR(optimizer, 0.5))


DELEGATING = {
    "SequentialLR": lambda one: dict(lr_scheduler=lr_scheduler.SequentialLR(one, warm_up_and_decay(one), [3])),
    "ChainedScheduler": lambda one: dict(lr_scheduler=lr_scheduler.ChainedScheduler(warm_up_and_decay(one))),
    "two in one": lambda one: dict(optimizer=TwoInOne(one.param_groups[0]["params"])),
    "Accelerate": prepared,
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")  # torch 2.5 warns about its own SequentialLR
@pytest.mark.parametrize("kind", DELEGATING)
def test_optimizers_and_schedulers_inside_others(kind):
    def build():
        job = healthy_job(init_scale=64.0)
        job["optimizer"] = torch.optim.SGD(job["model"].parameters(), 0.1, momentum=0.9)
        job.pop("lr_scheduler", None)
        return job | DELEGATING[kind](job["optimizer"])

    (undisturbed := Inspector(**build())).run(7)
    expected, inspector = losses(undisturbed), Inspector(**build())
    restless(inspector, 6)
    assert losses(inspector) == expected
    inspector.reset(), inspector.run(7)
    assert losses(inspector) == expected


def test_a_layer_that_is_unfrozen_later_stays_frozen_until_then():
    def unfreezing(model, batch):
        model.steps += 1
        model[0].requires_grad_(True) if model.steps == 3 else None
        return classify(model, batch)

    def build():
        job = healthy_job(loss_fn=unfreezing, init_scale=64.0)
        job["model"].steps, _ = 0, job["model"][0].requires_grad_(False)
        return job

    expected, inspector = plain_losses(build, 5), Inspector(**build())
    inspector.step(), inspector.compare(4), inspector.run(4)
    assert losses(inspector) == expected


@pytest.mark.parametrize("precision", ["fp16-master", "bf16-true"])
def test_the_loss_functions_own_optimizer_follows_a_change_of_precision(precision):
    def loss_fn(model, batch):
        inner.zero_grad(), classify(model, batch).backward(), inner.step()
        return classify(model, batch)

    job = healthy_job(loss_fn=loss_fn, precision=precision, init_scale=1.0)
    inner, inspector = torch.optim.Adam(job["model"][0].parameters(), eps=1e-3), Inspector(**job)
    inspector.run(2)
    assert [len(run) for run in inspector.compare(2).values()] == [2, 2, 2]


def test_compare_says_which_precision_could_not_run(caplog):
    job = healthy_job(loss_fn=lambda model, batch: (model(batch[0]) @ torch.ones(3).half()).mean())
    comparison = Inspector(**job | dict(precision="fp16-true", init_scale=1.0)).compare(2)
    assert list(comparison.errors) == ["fp32", "bf16-true"] and len(comparison["fp16-true"]) == 2
    assert repr(comparison).count("could not run") == 2 and "The fp32 run raised RuntimeError" in caplog.text


def said(job):
    inspector = Inspector(**job)
    inspector.run(3)
    return " ".join(warning.message for warning in inspector.warnings if warning.kind == "unrestored_state")


@pytest.mark.parametrize(
    ("make", "use", "name"),
    [
        (itertools.count, next, "the iterator `model.5.held`"),
        (lambda: (n for n in range(999)), next, "the iterator `model.5.held`"),
        (queue.Queue, lambda held: held.put(1) or 0, "`model.5.held.queue`"),
    ],
)
def test_what_a_module_holds_and_cannot_be_put_back_is_named(make, use, name, caplog):
    assert name in said(stateful_job(make, use)) and len(caplog.records) == 1 and name in caplog.text


def test_so_is_a_log_that_the_loss_function_keeps():
    logged, calls = [], 0

    def loss_fn(model, batch):
        nonlocal calls
        calls += 1
        logged.append(calls)
        return classify(model, batch)

    assert "cannot put back `logged`." in said(healthy_job(loss_fn=loss_fn))
    assert len(logged) > calls == 3


def test_numbers_are_put_back_wherever_they_are_kept():
    bank, array, settings = collections.deque(range(2000), 2000), np.zeros(3), ModuleType("settings")
    sobol = torch.quasirandom.SobolEngine(1)

    def loss_fn(model, batch):
        bank.append(sobol.draw().item())
        array[1] += 1
        return classify(model, batch)

    def counting(model, batch):
        counting.calls += 1
        settings.step += 1
        model.append(nn.Identity())
        return classify(model, batch)

    counting.calls = settings.step = 0
    assert said(healthy_job(loss_fn=loss_fn)) == ""
    assert (list(bank)[-4:], array[1], sobol.num_generated) == ([1999, 0, 0.5, 0.75], 3, 3)
    assert "_modules" in said(healthy_job(loss_fn=counting)) and counting.calls == settings.step == 3


def test_an_attribute_is_not_taken_for_the_global_of_that_name(monkeypatch):
    def loss_fn(model, batch):
        print(end="", file=output)
        return model(batch[0].data).float().softmax(-1).log().mean()

    output = sys.__stderr__
    monkeypatch.setitem(globals(), "data", iter([])), monkeypatch.setitem(globals(), "log", iter([]))
    assert said(healthy_job(loss_fn=loss_fn)) == ""


def test_a_failure_that_does_not_repeat_names_the_likely_reason():
    job = stateful_job(lambda: iter([torch.nan]), lambda held: next(held, 0))
    assert "the iterator `model.5.held`" in str(Inspector(**job).run(1))


@pytest.mark.parametrize("driver", ["Inspector", "watch"])
@pytest.mark.parametrize(("values", "fails"), [([-torch.inf, -torch.inf], True), ([0, -torch.inf], False)])
def test_both_drivers_have_one_rule_for_a_spoiled_buffer(driver, values, fails, tmp_path):
    job = healthy_job()
    job["model"][0].register_buffer("total", torch.zeros(2))
    job["model"][0].register_forward_hook(lambda layer, *_: layer.total.add_(torch.tensor(values)) is None or None)
    if driver == "watch":
        found = train(job, lambda *parts: ampinspect.watch(*parts, out=tmp_path))[0].diagnosis
    else:
        found = Inspector(**job).run(4)
    assert bool(found) == fails and (not found or "0.total" in str(found))


@pytest.mark.parametrize("driver", ["Inspector", "watch"])
def test_both_drivers_follow_static_methods_and_remove_what_a_replay_adds(driver, tmp_path):
    seen = SimpleNamespace(calls=0)

    class Counting(nn.Module):
        @staticmethod
        def count():
            seen.calls += 1
            if seen.calls > 3:  # only a replay gets this far
                seen.extra = 1

        def forward(self, x):
            self.count()
            return x

    job = overflowing_job(init_scale=8.0)
    job["model"].append(Counting())
    if driver == "watch":
        watcher = train(job, lambda *parts: ampinspect.watch(*parts, out=tmp_path), steps=3)[0]
        assert watcher.diagnosis.cause == "overflow"
    else:
        assert Inspector(**job).run(3).cause == "overflow"
    assert vars(seen) == {"calls": 3}
