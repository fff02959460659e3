"""Small jobs and comparisons that the tests share."""

import copy
import os
import re
from pathlib import Path

import plain_loop
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ampinspect import Inspector
from ampinspect.errors import no_warnings
from ampinspect.patch.rules import Patch

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
ROOT = TESTS.parent
PRECISIONS = ["fp16-mixed", "fp16-master", "fp16-true", "bf16-mixed", "bf16-master", "bf16-true", "fp32"]
CPU_FSDP2 = torch.__version__ >= "2.6"
CASES = {path.stem: plain_loop.load(path) for path in sorted((TESTS / "cases").glob("*.py"))}
WILD = {path.stem: plain_loop.load(path) for path in sorted((TESTS / "wild").glob("*.py"))}
JOBS = CASES | WILD
SILENT = {path.stem: plain_loop.load(path) for path in sorted((TESTS / "silent").glob("*.py"))}


def need(condition, reason):
    """Skip on a user's machine, and fail in CI."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def scripted(module):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with no_warnings():
        return torch.jit.script(module)


def global_state():
    hooks = nn.modules.module
    with torch.autocast("cpu", torch.float16):
        softmax_dtype = torch.ones(1).half().softmax(0).dtype
    return dict(
        hooks=[len(hooks._global_forward_hooks), len(hooks._global_forward_pre_hooks)],
        modes=[len(torch.overrides._get_current_function_mode_stack()), len(_get_current_dispatch_mode_stack())],
        autocast=[torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"), softmax_dtype],
        nesting=[torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()],
        functions=[torch.is_autocast_enabled, torch.autocast.__init__, torch.autograd.backward],
        call_slot=vars(nn.Module)["_compiled_call_impl"],
        grad=torch.is_grad_enabled(),
    )


def inspect_case(name, **changes):
    torch.manual_seed(0)
    return Inspector(**JOBS[name].build() | changes)


def inspect_silent(name, seed=0, **options):
    torch.manual_seed(seed)
    return Inspector(**SILENT[name].build(**options))


def assert_expected(found, job):
    unjudged, expect = getattr(job, "UNJUDGED", []), dict(job.EXPECT)
    op = expect.pop("op")
    for key in expect.keys() - unjudged:
        assert getattr(found, key) in (expect[key] if isinstance(expect[key], tuple) else [expect[key]]), key
    assert "op" in unjudged or (re.search(op, found.op) if op else found.op is None)
    marked = [n for n, line in enumerate(Path(job.__file__).read_text().splitlines(), 1) if "# origin" in line]
    assert "line" in unjudged or not marked or (found.file == job.__file__ and found.line in marked)
    assert (found.raised and found.raised.partition(":")[0]) == getattr(job, "RAISES", None)
    assert "watcher's diagnosis" not in str(found)


def classify(model, batch):
    x, labels = batch
    return F.cross_entropy(model(x).float(), labels)


def healthy_job(**changes):
    """Dropout, BatchNorm and momentum: every kind of state that a step changes."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(8, 3))
    batches = [(torch.randn(6, 4), torch.randint(3, (6,))) for _ in range(3)]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-4)
    return dict(model=model, batches=batches, loss_fn=classify, optimizer=optimizer, init_scale=256.0) | changes


def overflowing_job(**changes):
    """Its layer `0` overflows fp16 on the third batch, because of sample 4."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Dropout(0.1), nn.Linear(8, 3))
    model[0].weight.data *= 100
    batches = [(torch.randn(6, 4), torch.randint(3, (6,))) for _ in range(4)]
    batches[2][0][4] = 5000
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-4)
    return dict(model=model, batches=batches, loss_fn=classify, optimizer=optimizer, init_scale=128.0) | changes


def state_of(job):
    """A copy of everything that training changes."""
    parts = [job[key].state_dict() for key in ("model", "optimizer", "lr_scheduler") if job.get(key)]
    return copy.deepcopy(parts), torch.get_rng_state()


def assert_same(a, b):
    """Equal bit for bit, dtypes included, through any nesting."""
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        a, b = list(a.values()), [b[key] for key in a]
    if isinstance(a, list | tuple):
        for left, right in zip(a, b, strict=True):
            assert_same(left, right)
    elif isinstance(a, torch.Tensor):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    else:
        assert a == b


def fp32_set(model):
    return Patch.on(model).reasons


def losses(inspector):
    return [record.loss for record in inspector.history]


class Apply(nn.Module):
    """A module whose forward is the given function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)
