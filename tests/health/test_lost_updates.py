"""The warning about updates that rounding takes away, from an inspector and from `watch`."""

import contextlib
import copy

import pytest
import torch
import torch._dynamo
from helpers import SILENT, assert_same, inspect_silent
from torch import nn

import ampinspect
from ampinspect import Inspector

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


class Kahan(torch.optim.Optimizer):
    """Carries what rounding takes from one update into the next."""

    def __init__(self, weights, lr):
        super().__init__(weights, dict(lr=lr))

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            carried = self.state[weight].setdefault("carried", torch.zeros_like(weight))
            carried.add_(weight.grad.sign(), alpha=-self.param_groups[0]["lr"])
            before = weight.clone()
            weight.add_(carried)
            carried.add_(before.sub_(weight))


class Mastered(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, dict(lr=lr))

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            master = self.state[weight].setdefault("master", weight.float())
            weight.copy_(master.add_(weight.grad.sign(), alpha=-self.param_groups[0]["lr"]))


class Average(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.mean, self.rate = nn.Buffer(torch.ones(8)), rate

    def forward(self, x):
        self.mean = (1 - self.rate) * self.mean + self.rate * (x.detach().mean(0) + 1.5)
        return x


SETUPS = {  # the optimizer, a last layer, and the module that loses its updates
    "adamw": (lambda p: torch.optim.AdamW(p, 2e-5), nn.Identity, "0"),
    "foreach": (lambda p: torch.optim.AdamW(p, 2e-5, foreach=True), nn.Identity, "0"),
    "fused": (lambda p: torch.optim.AdamW(p, 2e-5, fused=True), nn.Identity, "0"),
    "sgd": (lambda p: torch.optim.SGD(p, 1e-3), nn.Identity, "0"),
    "large steps": (lambda p: torch.optim.AdamW(p, 1e-2), nn.Identity, None),
    "kahan": (lambda p: Kahan(p, 2e-5), nn.Identity, None),
    "master copies": (lambda p: Mastered(p, 2e-5), nn.Identity, None),
    "batch norm": (lambda p: torch.optim.Adam(p, 1e-2), lambda: nn.BatchNorm1d(8), None),
    "slow batch norm": (lambda p: torch.optim.Adam(p, 1e-2), lambda: nn.BatchNorm1d(8, momentum=1e-3), "1"),
    "average": (lambda p: torch.optim.Adam(p, 1e-2), lambda: Average(0.1), None),
    "slow average": (lambda p: torch.optim.Adam(p, 1e-2), lambda: Average(1e-3), "1"),
}


def loss_fn(model, x):
    return (model(x) - x).float().square().mean()


def build(setup):
    torch.manual_seed(0)
    optimizer, last, _ = SETUPS[setup]
    model = nn.Sequential(nn.Linear(8, 8), last())
    return model, list(torch.randn(12, 32, 8)), optimizer(model.parameters())


def losing(holder):
    return [warning.module for warning in holder.warnings if warning.kind == "lost_update"]


@pytest.mark.parametrize("setup", SETUPS)
def test_an_inspector_warns_with_no_audit(setup):
    model, batches, optimizer = build(setup)
    inspector = Inspector(model, batches, loss_fn, optimizer, precision="bf16-true")
    inspector.run(12)
    assert losing(inspector) == [SETUPS[setup][2]] * bool(SETUPS[setup][2])
    assert ("Healthy" in repr(inspector)) == (not losing(inspector))


@pytest.mark.parametrize(("setup", "closure"), [*((setup, False) for setup in SETUPS), ("adamw", True)])
def test_watch_warns_and_changes_no_bit(setup, closure):
    results = []
    for watched in (False, True):
        model, batches, optimizer = build(setup)
        model.bfloat16()
        with ampinspect.watch() if watched else contextlib.nullcontext() as watcher:
            for x in batches:

                def backward(x=x, model=model):
                    model.zero_grad()
                    loss_fn(model, x.bfloat16()).backward()

                optimizer.step(backward) if closure else (backward(), optimizer.step())
        results.append(copy.deepcopy([model.state_dict(), optimizer.state_dict()]))
    assert_same(*results)
    assert losing(watcher) == [SETUPS[setup][2]] * bool(SETUPS[setup][2])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("what", ["model", "loss", "closure", "step", "around the step", "hook"])
def test_compiled_code_is_compiled_as_without_us(what):
    def train(watched):
        torch.compiler.reset()
        graphs, (model, batches, optimizer) = [], build("adamw")

        def compiled(code, *kinds):
            backend = lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph  # noqa: E731
            return torch.compile(code, backend=backend) if what in kinds else code

        call = compiled(model.bfloat16(), "model")
        criterion = compiled(lambda y, x: (y - x).float().square().mean(), "loss", "closure")
        torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
        if what == "hook":
            hook = compiled(lambda x: x * 2, what)
            optimizer.register_step_post_hook(lambda *_: hook(batches[0]))
        optimizer.step = compiled(optimizer.step, "step")
        step = compiled(lambda: optimizer.step(), "around the step")
        with ampinspect.watch(model, optimizer) if watched else contextlib.nullcontext() as watcher:
            for x in batches[:6]:
                backward = lambda x=x: criterion(call(x.bfloat16()), x).backward()  # noqa: E731
                optimizer.step(backward) if what == "closure" else (backward(), step())
                model.zero_grad()
        return watcher, model.state_dict(), graphs

    (watcher, *watched), (_, *bare) = train(True), train(False)
    assert_same(watched, bare)
    assert bare[1] and losing(watcher) == ["0"] * (what in ("model", "loss"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("precision", "compiled"), [("bf16-true", 0), ("bf16-true", 1), ("bf16-mixed", 0)])
def test_under_lightning(precision, compiled):
    torch._dynamo.utils.counters["stats"]["unique_graphs"] = compiled
    import lightning

    from ampinspect.integrations.lightning import WatchCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

        def training_step(self, x):
            return loss_fn(self.layer, x)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 2e-5)

    options = dict(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = lightning.Trainer(precision=precision, max_steps=8, callbacks=[callback := WatchCallback()], **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=8))
    assert losing(callback.watcher) == ["layer"] * (precision == "bf16-true")


def test_a_warm_up_is_no_loss():
    model, batches, optimizer = build("large steps")
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=5000)
    inspector = Inspector(model, batches, loss_fn, optimizer, precision="bf16-true", lr_scheduler=schedule)
    inspector.run(12)
    assert not losing(inspector) and "learning rate was rising" in str(inspector.audit(5))


@pytest.mark.parametrize(
    ("name", "warns"), [("ema_stuck", True), ("norm_gains_never_move", True), ("healthy_transformer", False)]
)
def test_the_silent_jobs(name, warns):
    inspector = inspect_silent(name)
    inspector.run(70)
    assert bool(losing(inspector)) == warns


def test_bf16_master_keeps_what_bf16_true_loses():
    moved = {}
    for precision in ("bf16-true", "bf16-master", "fp32"):
        torch.manual_seed(0)
        job = SILENT["norm_gains_never_move"].build() | dict(precision=precision)
        with Inspector(**job) as inspector:
            inspector.run(30)
            assert bool(losing(inspector)) == (precision == "bf16-true")
        moved[precision] = (job["model"].norm.weight - 1).abs().mean().item()
    assert moved["bf16-true"] == 0 and moved["bf16-master"] == pytest.approx(moved["fp32"], rel=0.05)
