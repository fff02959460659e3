"""The real `AdamW8bit`, whose state is in dtypes of its own."""

import math

import bitsandbytes
import pytest
import torch
from torch import nn

from ampinspect import Inspector


def loss_fn(model, x):
    return model(x).float().square().mean()


def losses(dtype, use=None):
    """Those of four steps of a plain loop. After the first, an inspector is given to `use` and closed."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)).to(dtype)
    optimizer, x = bitsandbytes.optim.AdamW8bit(model.parameters(), 1e-3), torch.randn(8, 128).to(dtype)
    found = []
    for step in range(4):
        if use and step == 1:
            dtypes = {key: value.dtype for key, value in optimizer.state[model[0].weight].items() if key != "step"}
            with Inspector(model, [x], loss_fn, optimizer, precision="bf16-true", device="cpu") as inspector:
                use(inspector)
            assert {key: optimizer.state[model[0].weight][key].dtype for key in dtypes} == dtypes
            assert optimizer.state[model[2].weight]["state2"].dtype == torch.float32
        optimizer.zero_grad()
        loss = loss_fn(model, x)
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_training_goes_on_as_if_nobody_had_looked(dtype):
    def look(inspector):
        assert inspector.audit(3).complete
        assert not any(record.failed for record in inspector.compare(2)["bf16-true"])

    assert losses(dtype, look) == losses(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_training_goes_on_from_an_inspectors_steps(dtype):
    def train(inspector):
        assert inspector.run(3) is None

    found = losses(dtype, train)
    assert all(map(math.isfinite, found)) and found[1] != losses(dtype)[1]
