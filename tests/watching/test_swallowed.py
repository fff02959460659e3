"""An fp16 overflow inside a model that leaves no NaN gets a warning, and an infinity that is meant gets none."""

import linecache
import math

import pytest
import torch
from helpers import Apply
from torch import nn

import ampinspect

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def rms_norm(x):
    return x * (1000 * x).pow(2).mean(-1, keepdim=True).rsqrt()  # guilty


def clamped_product(x):
    return ((300 * x) @ (300 * x).T).clamp(-1, 1)  # guilty


def nearest_other(x):
    return (x @ x.T + torch.full((8,), math.inf, dtype=x.dtype).diag()).min(-1).values


def masked_division(x):
    counts = torch.arange(8, dtype=x.dtype)
    return x * torch.where(counts > 0, 1 / counts, 0)


def warnings_of(function, autocast, **options):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), Apply(function)).to(torch.float32 if autocast else torch.float16)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for x in torch.randn(12, 8, 8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=autocast):
                loss = model(x.to(model[0].weight.dtype)).float().mean()
            (loss * 0).backward()
            optimizer.step()
            yield loss.item()

    with ampinspect.watch(**options) as watcher:
        losses = list(train())
    assert losses == list(train()) and not watcher.failures
    return [one for one in watcher.warnings if one.kind == "swallowed_overflow"]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("function", "op"), [(rms_norm, "pow"), (clamped_product, "matmul")])
def test_the_op_and_its_line_are_named(function, op, autocast):
    (found,) = warnings_of(function, autocast)
    assert found.module == "1" and found.message.startswith(f"{op} in 1")
    assert "# guilty" in linecache.getline(found.file, found.line)


@pytest.mark.parametrize("function", [nearest_other, masked_division])
def test_an_infinity_that_is_meant_is_no_overflow(function):
    assert not warnings_of(function, autocast=False)
