"""Looking changes nothing: not the weights, the optimizer's state, an average of the weights, or a file."""

import copy
import functools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PRECISIONS, assert_same, classify, healthy_job, overflowing_job, state_of
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from usual_loop import train

import ampinspect
from ampinspect import Inspector
from ampinspect.errors import no_warnings

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


class OwnDtype(torch.optim.Optimizer):
    """Like those of bitsandbytes and apex, it insists on a dtype of its own for its state."""

    def __init__(self, weights, dtype=torch.float32):
        super().__init__(weights, dict(dtype=dtype))

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight, dtype=group["dtype"]))
            assert momentum.dtype == group["dtype"]
            weight -= 1e-3 * momentum.mul_(0.9).add_(weight.grad)


class Lion(torch.optim.Optimizer):
    """Its state has the weights' dtype, and `lerp_` raises for any other."""

    def __init__(self, weights, lr):
        super().__init__(weights, dict(lr=lr))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                weight -= group["lr"] * average.lerp_(weight.grad, 0.1).sign()


class Wrapping(Lion):
    """It cannot be built from weights alone."""

    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"], lr=1e-3)


OPTIMIZERS = {
    "Adam": functools.partial(torch.optim.Adam, eps=1e-4),
    "SGD": functools.partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
    "Adagrad": functools.partial(torch.optim.Adagrad, eps=1e-4),
    "fp32 state": OwnDtype,
    "bf16 state": functools.partial(OwnDtype, dtype=torch.bfloat16),
    "Lion": functools.partial(Lion, lr=1e-3),
    "wrapper": lambda weights: Wrapping(torch.optim.SGD(weights)),
}


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_sequence_of_looks(name, dtype):
    choice = random.Random(f"{name}{dtype}")
    capture = train(overflowing_job(), ampinspect.watch)[0].capture
    Path("report.html").write_text("my results")

    def stepped():
        job = overflowing_job(precision="bf16-true" if dtype == torch.bfloat16 else "fp16-mixed")
        job["optimizer"] = OPTIMIZERS[name](job["model"].to(dtype).parameters())
        inspector = Inspector(**job)
        inspector.run(3)  # in fp16 it stops at the failure
        return job, inspector

    job, untouched = stepped()
    untouched.close()
    expected, on_disk = state_of(job), files()
    job, inspector = stepped()
    state = copy.deepcopy(job["optimizer"].state_dict())
    looks = [
        inspector.replay,
        inspector.headroom,
        lambda: inspector.keep_fp32(choice.choice("013")),
        lambda: inspector.release("*"),
        lambda: inspector.audit(2),
        lambda: inspector.compare(1),
        lambda: inspector.suggest_fix(1),
        lambda: Inspector.from_capture(capture, job["model"]).suggest_fix(),
        *[lambda: setattr(inspector, "precision", choice.choice(PRECISIONS))] * 4,
    ]
    for look in choice.sample(looks, len(looks)):
        look()
        assert_same(job["optimizer"].state_dict(), state)
    inspector.close()
    assert_same(state_of(job), expected)
    assert files() == on_disk


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_follows_the_weights_only_where_the_optimizer_means_it_to(name):
    job = healthy_job()
    optimizer = job["optimizer"] = OPTIMIZERS[name](job["model"].parameters())

    def dtypes():
        return {value.dtype for state in optimizer.state.values() for value in state.values() if value.ndim}

    with Inspector(**job) as inspector:
        inspector.run(2)
        own = dtypes()
        inspector.precision = "fp16-true"
        assert inspector.run(1) is None
        assert dtypes() == ({torch.float16} if name in ("Adam", "SGD", "Lion", "wrapper") else own)
    assert dtypes() == own


@pytest.mark.filterwarnings("ignore")
def test_state_that_is_quantised_in_a_tensor_subclass():
    optim = pytest.importorskip("torchao.optim")
    model = nn.Linear(64, 64)
    optimizer = optim.AdamW8bit(model.parameters())
    with Inspector(
        model, [torch.randn(4, 64)], lambda model, x: model(x).square().mean(), optimizer, precision="bf16"
    ) as inspector:
        inspector.run(2)
        before = optimizer.state[model.weight]["exp_avg"].dequantize()
        inspector.audit(2)
    assert_same(optimizer.state[model.weight]["exp_avg"].dequantize(), before)


def by_module(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    return lambda: average.update_parameters(model), average.state_dict


def by_tensors(model):
    shadows = [weight.detach().clone() for weight in model.parameters()]

    def update():
        for shadow, weight in zip(shadows, model.parameters(), strict=True):
            shadow.data.lerp_(weight.data.float(), 0.1)

    return update, lambda: shadows


def on_the_weights(model):
    def update():
        for weight in model.parameters():
            weight.average = getattr(weight, "average", torch.zeros(weight.shape)).lerp_(weight.data.float(), 0.1)

    return update, lambda: [weight.average for weight in model.parameters()]


class Shadows:
    """It starts on its first call, warms its decay up, and assigns new tensors."""

    def __init__(self, model):
        self.model, self.updates, self.values = model, 0, None

    def update(self):
        self.updates += 1
        now = {name: weight.detach().float().clone() for name, weight in self.model.named_parameters()}
        self.values = {name: (self.values or now)[name].lerp(now[name], 1 / self.updates) for name in now}


def by_object(model):
    shadows = Shadows(model)
    return shadows.update, lambda: (shadows.updates, shadows.values)


def by_variables(model):
    total, steps, array = torch.zeros(()), 0, np.zeros(2)

    def update():
        nonlocal total, steps
        steps += 1
        total = total + model[0].weight.detach().float().sum()
        array[0] += steps

    return update, lambda: (total, steps, array.tolist())


@pytest.mark.parametrize("where", ["loss_fn", "the optimizer's hook"])
@pytest.mark.parametrize("make", [by_module, by_tensors, on_the_weights, by_object, by_variables])
def test_an_average_moves_only_with_training(make, where):
    def average_after(look):
        job = healthy_job()
        update, read = make(job["model"])
        if where == "loss_fn":
            job["loss_fn"] = lambda model, batch: update() or classify(model, batch)
        else:
            job["optimizer"].register_step_post_hook(lambda *_: update())
        with Inspector(**job) as inspector:
            if look:
                inspector.audit(2)
            for _ in range(2):
                inspector.run(2)
                if look:
                    inspector.headroom(), inspector.replay(), inspector.compare(2)
                    assert inspector.warnings == []
        return read()

    assert_same(average_after(look=True), average_after(look=False))


@pytest.mark.parametrize("make", [by_module, by_tensors])
def test_a_step_that_is_rolled_back_takes_the_average_with_it(make):
    job = overflowing_job()
    update, read = make(job["model"])
    inspector = Inspector(**job | dict(loss_fn=lambda model, batch: update() or classify(model, batch)))
    inspector.run(2)
    before = copy.deepcopy(read())
    assert inspector.run(1).cause == "overflow"
    assert_same(read(), before)


def test_a_bank_that_is_too_large_for_each_steps_state(monkeypatch):
    monkeypatch.setattr("ampinspect.replay.surroundings._SPARE_BYTES", 0)
    bank = torch.zeros(10_000)

    def loss_fn(model, batch):
        bank.data[5] += 1
        return classify(model, batch)

    inspector = Inspector(**healthy_job(loss_fn=loss_fn))
    inspector.run(2), inspector.headroom(), inspector.compare(2)
    assert bank[5] == 2


def test_what_the_loader_shares_with_the_loss_is_not_rewound():
    class Task:
        def __init__(self):
            self.position, self.data = 0, torch.randn(100, 6, 4)

        def batches(self):
            while True:
                self.position += 1
                yield self.data[self.position]

        def loss_fn(self, model, x):
            return model(x).float().square().mean()

    def losses(look):
        model, task = healthy_job()["model"], Task()
        inspector = Inspector(model, task.batches(), task.loss_fn, init_scale=8)
        if look:
            inspector.compare(3)
        inspector.run(6)
        return [record.loss for record in inspector.history]

    assert losses(look=True) == losses(look=False)


def test_a_tensor_over_a_file_that_is_mapped_read_only():
    np.save("table.npy", np.ones(3, np.float32))
    with no_warnings():
        table = torch.from_numpy(np.load("table.npy", mmap_mode="r"))
    inspector = Inspector(**healthy_job(loss_fn=lambda model, batch: (model(batch[0]) * table).mean()))
    assert inspector.run(1) is None and inspector.headroom()


class Counting(nn.Sequential):
    def forward(self, x):
        self.seen.append(len(x))
        return super().forward(x)


def test_a_capture_only_borrows_the_model():
    job = overflowing_job()
    model = job["model"] = Counting(*job["model"])
    model.seen, around = [], dict(calls=0, total=torch.zeros(()))

    def count(*_):
        around["calls"] += 1
        around["total"] += 1

    model.register_forward_pre_hook(count)
    capture = train(job, ampinspect.watch)[0].capture
    model.eval()[3].requires_grad_(False)

    def held():
        flags = [(weight.requires_grad, weight.grad, weight.data_ptr()) for weight in model.parameters()]
        return copy.deepcopy([state_of(job), flags, model.training, model.seen, around, sorted(vars(model[0]))])

    before, inspector = held(), Inspector.from_capture(capture, model)
    assert_same(held(), before)
    inspector.keep_fp32("0")
    inspector.precision = "fp16-true"
    assert not inspector.step().failed and inspector.fp32_modules == ["0"]
    assert_same(held(), before)

    nn.init.zeros_(model[0].weight)  # the user trains on, and the inspector still has the failed step
    inspector.release("0")
    assert inspector.run(1).module == "0"
    inspector.close()
    assert not model[0].weight.any() and model[0].weight.dtype == torch.float32


def test_an_inspector_that_cannot_be_made_gives_the_model_back(monkeypatch):
    monkeypatch.setattr("ampinspect.state.storing._MOST_IN_MEMORY", 0)
    monkeypatch.setattr("ampinspect.state.storing._SPARE_DISK", 2**62)
    model = nn.Linear(128, 128).half()
    with pytest.raises(ampinspect.Error, match="TMPDIR"):
        Inspector(model, [torch.ones(128)], lambda model, x: model(x).sum())
    assert model.weight.dtype == torch.float16
