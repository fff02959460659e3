"""Our work grows in proportion to a job's size. It is counted in Python calls, which no machine's speed changes."""

import sys

import pytest
import torch
from torch import nn

import ampinspect
from ampinspect.measure.ranges import Meter
from ampinspect.watching import costs

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def blocks(count):
    return [nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1)) for _ in range(count)]


def one_deep_model(size):
    model = nn.Sequential(*blocks(size))
    return model, lambda: model(torch.ones(2)).sum()


def blocks_that_the_loop_calls(size):
    model = nn.ModuleList(blocks(size))
    return model, lambda: torch.stack([block(torch.ones(2)) for block in model]).sum()


def many_calls(size):
    (model,) = blocks(1)
    return model, lambda: torch.stack([model(torch.ones(2)) for _ in range(size)]).sum()


def calls_with_and_without_a_graph(size):
    (model,) = blocks(1)

    def pair():
        with torch.no_grad():
            target = model.eval()(torch.ones(2))
        return model.train()(torch.ones(2)) - target

    return model, lambda: torch.stack([pair() for _ in range(size)]).sum()


def python_calls(model, loss, trace):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    count = 0

    def profile(frame, event, _):
        nonlocal count
        count += event == "call"

    earlier = sys.getprofile()
    sys.setprofile(profile)
    try:
        with ampinspect.watch(trace=trace) as watcher:
            for _ in range(2):
                loss().backward()
                optimizer.step()
    finally:
        sys.setprofile(earlier)
    assert len(watcher.history) == 2
    return count


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize(
    "job", [one_deep_model, blocks_that_the_loop_calls, many_calls, calls_with_and_without_a_graph]
)
def test_each_further_part_adds_the_same_work(job, trace, monkeypatch):
    monkeypatch.setattr(costs.Allowance, "charge", lambda *_: None)  # so that everything is recorded
    python_calls(*job(1), trace)  # for the imports and the caches
    small, middle, large = (python_calls(*job(size), trace) for size in (5, 10, 50))
    assert (large - middle) / 40 < 1.05 * (middle - small) / 5


@pytest.mark.parametrize(("dtype", "reads_each_step"), [(torch.float16, True), (torch.bfloat16, False)])
def test_an_update_reads_only_the_weights_that_it_may_have_spoiled(dtype, reads_each_step, monkeypatch):
    model = nn.Sequential(nn.Linear(7, 7).requires_grad_(False), nn.Linear(7, 3)).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    shapes = []
    add = Meter.add
    monkeypatch.setattr(Meter, "add", lambda self, tensor: shapes.append(tensor.shape) or add(self, tensor))
    with ampinspect.watch(model, optimizer):
        for step in range(14):
            if step == 10:
                shapes.clear()
            model(torch.rand(2, 7, dtype=dtype)).mean().backward()
            optimizer.step()
        assert (shapes.count((7, 7)), shapes.count((3, 7))) == (0, 4 * reads_each_step)
