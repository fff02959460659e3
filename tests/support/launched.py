"""Runs small scripts under the launcher in this process, which saves importing torch for each."""

import logging
import sys
from pathlib import Path

import pytest
from loops import half, square_loss, tools, update

from ampinspect.launcher import launch
from ampinspect.launching.options import Options

OUT = Path("ampinspect-out")
HEAD = """
import contextlib, sys, torch, ampinspect
from loops import batch, half, loud_model, square_loss
from launched import train
torch.manual_seed(0)
model = torch.nn.Sequential(loud_model()[:3], loud_model())
"""


@pytest.fixture(name="launch")
def launching(monkeypatch):
    """A function that runs a script, and gives its exit status."""
    log = logging.getLogger("ampinspect")
    level = log.level
    for name in ("propagate", "handlers"):
        monkeypatch.setattr(log, name, getattr(log, name))
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run(code, patch=None, on_failure="warn"):
        log.handlers = []
        Path("train.py").write_text(HEAD + code)
        return launch(Options(OUT, patch, on_failure), ["train.py"])

    yield run
    log.setLevel(level)


OVERFLOWS, BAD_INPUT = "train(model, batch(loud=True))\n", "train(model, batch() * torch.nan)\n"


def train(model, *batches):
    optimizer, scaler = tools(model)
    for x in batches:
        with half():
            loss = square_loss(model, x)
        update(loss, optimizer, scaler)
