"""Runs small scripts under the launcher in this process, which saves importing torch for each."""

import logging
import os
import socket
import subprocess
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

    def run(code, patch=None, on_failure="warn", arguments=(), **options):
        log.handlers = []
        Path("train.py").write_text(HEAD + code)
        return launch(Options(OUT, patch, on_failure, **options), ["train.py", *arguments])

    yield run
    log.setLevel(level)


def on_two_ranks(script, *arguments):
    """Run a script of this folder under torchrun, on loopback and under a time limit."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*torchrun, f"--master-port={port}", Path(__file__).with_name(f"{script}.py"), *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr


OVERFLOWS, BAD_INPUT = "train(model, batch(loud=True))\n", "train(model, batch() * torch.nan)\n"


def train(model, *batches):
    optimizer, scaler = tools(model)
    for x in batches:
        with half():
            loss = square_loss(model, x)
        update(loss, optimizer, scaler)
