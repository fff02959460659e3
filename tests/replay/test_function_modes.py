"""torch behaves differently under any function mode. None of ours may let that show."""

import contextlib
import inspect
import sys
import traceback

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, losses
from torch import nn

import ampinspect
from ampinspect import Inspector
from ampinspect.health.writes import WriteMeter
from ampinspect.numerics.autocast import cuda_numerics
from ampinspect.watching.tape import Tape

pytestmark = [pytest.mark.usefixtures("in_a_new_folder"), pytest.mark.filterwarnings("ignore:.*nested tensors")]
HAS_WEIGHT = pytest.mark.skipif("weight" not in inspect.signature(F.l1_loss).parameters, reason="an older l1_loss")


class Weighted(nn.Module):
    """`l1_loss` does not pass `weight` on to a mode."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        return F.l1_loss(self.head(x[:, 0]).float(), x[:, 1, :2].float(), weight=x[:, 2, :2].float() ** 4)


class Encoded(nn.Module):
    """The encoder's fused kernel gives zeros for padding, and its ordinary path does not."""

    def __init__(self, registered):
        super().__init__()
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
        self.encoders, self.head = nn.ModuleList([encoder]) if registered else [encoder], nn.Linear(16, 2)
        self.register_buffer("half_precision_state", torch.ones(1).bfloat16())

    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            hidden = self.encoders[0].eval()(x, src_key_padding_mask=torch.arange(6) > torch.arange(2, 6)[:, None])
        return self.head(hidden.mean(1)).float().square().mean()


def job_of(build):
    torch.manual_seed(0)
    model = build()
    return model, torch.randn(4, 6, 16), torch.optim.SGD(model.head.parameters(), 0.1)


def train(model, x, optimizer):
    found, scaler = [], torch.amp.GradScaler("cpu", init_scale=128)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model.train()(x)
        scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
        found.append(loss.item())
    return found


@pytest.mark.parametrize(
    "build", [pytest.param(Weighted, marks=HAS_WEIGHT), lambda: Encoded(True), lambda: Encoded(False)]
)
def test_both_drivers_train_as_the_bare_loop(build):
    bare, job = train(*job_of(build)), job_of(build)
    with ampinspect.watch(job[0], job[2]):
        assert_same(train(*job), bare)
    with cuda_numerics(torch.device("cpu")):
        bare = train(*job_of(build))
    model, x, optimizer = job_of(build)
    inspector = Inspector(model, [x], lambda model, x: model.train()(x), optimizer, init_scale=128)
    inspector.run(3)
    assert_same(losses(inspector), bare)


@HAS_WEIGHT
@pytest.mark.parametrize("how", ["block", "config", "snippet"])
def test_a_patch_keeps_every_argument(how):
    model, x, _ = job_of(Weighted)
    expected, outer = model(x).item(), nn.Sequential(model, nn.Identity())
    if how != "block":
        with Inspector(outer, [x], lambda model, x: model(x)) as inspector:
            inspector.keep_fp32("0")
            config, snippet = inspector.export("p.json"), inspector.export("p.py")
        names = {}
        exec(snippet.read_text(), names)
        ampinspect.apply(outer, config) if how == "config" else names["apply"](outer)
    with torch.autocast("cpu", torch.float16), ampinspect.fp32() if how == "block" else contextlib.nullcontext():
        assert outer(x).item() == pytest.approx(expected)


@pytest.mark.parametrize("modes", [["tape"], ["meter"], ["tape", "meter"]], ids=" and ".join)
@pytest.mark.skipif(sys.version_info < (3, 11), reason="a bare raise puts the frames back")
def test_an_exception_has_no_frame_of_a_mode(modes):
    known = dict(tape=Tape(list, pytest.fail), meter=WriteMeter({}, []))
    with contextlib.ExitStack() as stack:
        for name in modes:
            stack.enter_context(known[name])
        with pytest.raises(RuntimeError, match="size") as raised:
            torch.ones(2, requires_grad=True) + torch.ones(3)
    assert [frame.filename for frame in traceback.extract_tb(raised.tb)] == [__file__]
