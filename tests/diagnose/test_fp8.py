"""Casts to fp8, by hand and in torchao's emulation."""

import math

import pytest
import torch
from helpers import Apply, losses
from torch import nn

from ampinspect import Inspector
from ampinspect.errors import no_warnings
from ampinspect.numerics.autocast import cuda_numerics

pytestmark = pytest.mark.filterwarnings("ignore:::torchao")


def loss_fn(model, x):
    return (model(x).float() - 1).square().mean()


def with_a_cast(dtype, peak):
    cast = Apply(lambda x: (x.float() * (peak / x.detach().float().abs().max())).to(dtype).float() / peak)
    model = nn.Sequential(nn.Linear(8, 8), cast, nn.Linear(8, 1))
    return Inspector(model, [torch.randn(4, 8)], loss_fn, precision="bf16-mixed")


@pytest.mark.parametrize(("dtype", "name"), [(torch.float8_e4m3fn, "e4m3"), (torch.float8_e5m2, "e5m2")])
def test_headroom_is_against_the_tensors_own_format(dtype, name):
    inspector = with_a_cast(dtype, peak=112)
    assert inspector.run(1) is None and not inspector.warnings
    row = next(row for row in inspector.headroom() if row.module == "1")
    assert name in row.format and row.bits == pytest.approx(math.log2(torch.finfo(dtype).max / 112))


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_an_overflow_in_the_cast_is_diagnosed(dtype):
    found = with_a_cast(dtype, peak=1e6).run(1)
    assert (found.module, found.cause, found.file) == ("1", "overflow", __file__)
    assert found.magnitude == pytest.approx(1e6) and "Scale the tensor" in str(found) and "keep_fp32" not in str(found)


def test_a_cast_that_saturates_is_not_called_healthy():
    inspector = with_a_cast(torch.float8_e4m3fn, peak=1e4)
    found = inspector.run(1) or inspector.warnings[0]  # older releases of torch make NaN, and newer ones 448
    assert found.module == "1" and "e4m3" in str(found) and "Healthy" not in repr(inspector)


def emulated():
    with no_warnings():
        float8 = pytest.importorskip("torchao.float8", exc_type=(ImportError, AttributeError))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=True))
    return model, list(torch.randn(4, 16, 16)), torch.optim.Adam(model.parameters())


def test_torchao_trains_as_it_does_alone_and_raises_no_alarm():
    model, batches, optimizer = emulated()
    alone = []
    for x in batches:
        with cuda_numerics(torch.device("cpu")), torch.autocast("cpu", torch.bfloat16):
            loss = loss_fn(model, x)
        optimizer.zero_grad(), loss.backward(), optimizer.step(), alone.append(loss.item())
    model, batches, optimizer = emulated()
    inspector = Inspector(model, batches, loss_fn, optimizer, precision="bf16-mixed")
    assert inspector.run(4) is None and losses(inspector) == alone and not inspector.warnings
    assert {row.module for row in inspector.headroom() if "e4m3" in row.format} == {"0", "2"}
    assert (audit := inspector.audit(4)).complete and not audit.findings


def test_a_bad_batch_is_followed_through_torchao():
    model, batches, optimizer = emulated()
    batches[1][3, 0] = math.inf
    found = Inspector(model, batches, loss_fn, optimizer, precision="bf16-mixed").run(4)
    assert (found.step, found.cause) == (1, "bad_input")
