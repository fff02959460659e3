"""`watch` says nothing false, and keeps out of the way of signals."""

import pytest
import torch
from loops import batch, loud_model
from torch import nn

import ampinspect

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_deliberate_infinity_excuses_no_later_overflow():
    class Distances(nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill(x == 0, torch.inf)

    model = Distances(2, 2).half()
    nn.init.constant_(model.weight, 100.0)
    with ampinspect.watch(model) as watcher, torch.no_grad():
        for _ in range(5):
            model(torch.tensor([[0.0, 1.0]]).half())
        assert not watcher.failures
        for _ in range(5):
            model(torch.full([1, 2], 1000.0).half())
    assert watcher.diagnosis.cause == "overflow"


def test_a_run_without_steps_gets_no_verdict():
    model = loud_model()
    with ampinspect.watch(model) as watcher:
        model(batch())
    assert str(watcher) == "No training step was seen, so there is no verdict on this run."
