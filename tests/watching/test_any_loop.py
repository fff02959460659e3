"""A seeded property test: whatever the loop and the model's state, the watched run equals the bare one."""

import contextlib
import math
import random
import tempfile

import numpy as np
import torch
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from stateful import STATES, Stateful
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampinspect
from ampinspect.errors import log as our_log


class Carried(nn.Module):
    def forward(self, x):
        self.state = x.detach().float().mean().nan_to_num(0, 0, 0).clamp(-1, 1) + getattr(self, "state", 0) / 2
        return x + self.state


class Drawing(nn.Module):
    def forward(self, x):
        return x * (1 + random.random() / 10 + np.random.random() / 10)


LAYERS = {
    "dropout": lambda: nn.Dropout(0.2),
    "batch norm": lambda: nn.BatchNorm1d(8),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "in place": lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True)),
    "carried": Carried,
    "global generators": Drawing,
} | {kind: lambda kind=kind: Stateful(*STATES[kind]) for kind in STATES}
LOOPS = st.fixed_dictionaries(
    dict(
        layers=st.lists(st.sampled_from(sorted(LAYERS)), max_size=3),
        dtype=st.sampled_from([torch.float16, torch.float16, torch.bfloat16]),
        init_scale=st.sampled_from([4.0, 128.0, 2.0**16, 2.0**22]),
        faults=st.dictionaries(st.integers(0, 7), st.sampled_from(["loud", "nan", "loss", "gradient"]), max_size=3),
        extras=st.sets(
            st.sampled_from(["hook", "clip", "accumulate", "validate", "skip", "teacher", "checkpoint", "raise"])
        ),
        given=st.integers(1, 3),
        replay=st.sampled_from([True, True, True, False]),
    )
)


def loss_of(model, x, fault, dtype, extras, collected):
    x = x * {"loud": 1e6, "nan": math.nan}.get(fault, 1)
    with torch.autocast("cpu", dtype):
        with torch.no_grad():
            target = model(x) if "teacher" in extras else torch.full((4, 2), 5.0)
        if torch.__version__ < "2.13":  # its cache would keep the teacher's casts, which have no gradient
            torch.clear_autocast_cache()
        y = checkpoint(model, x.requires_grad_(), use_reentrant=True) if "checkpoint" in extras else model(x)
        assert "raise" not in extras or y.isfinite().all()
        error = nn.functional.dropout((y - target).float().square(), 0.1)
        spoiled = {"loss": lambda: (error - 1e9).log(), "gradient": lambda: (error * 0).sqrt()}.get(fault, int)()
        return (error + spoiled).mean() + sum(collected)


def train(watched, layers, dtype, init_scale, faults, extras, given, replay):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = nn.Sequential(nn.Linear(8, 8), *(LAYERS[kind]() for kind in layers), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    scaler, collected, log = torch.amp.GradScaler("cpu", init_scale, enabled=dtype == torch.float16), [], []
    if "hook" in extras:
        model[0].register_forward_hook(lambda _, __, out: collected.append(out.float().square().mean()))

    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:
        if watched:
            stack.enter_context(ampinspect.watch(*[model, optimizer, scaler][:given], out=out, replay=replay))
        for step in range(8):
            optimizer.zero_grad()
            try:
                for _ in range(1 + ("accumulate" in extras)):
                    collected.clear()
                    loss = loss_of(model, torch.randn(4, 8), faults.get(step), dtype, extras, collected)
                    log.append(loss.item())
                    if "skip" in extras and not math.isfinite(log[-1]):
                        raise AssertionError
                    scaler.scale(loss).backward()
                    log.append(len(collected))
            except AssertionError:
                log.append(len(collected))
                continue
            if "clip" in extras:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            if "validate" in extras:
                with torch.no_grad(), torch.autocast("cpu", dtype):
                    log.append(model.eval()(torch.randn(4, 8) * (1e6 if step == 5 else 1)).sum().item())
                model.train()
    draws = torch.rand(1), random.random(), np.random.random()
    gradients = [weight.grad for weight in model.parameters()]
    return repr(log), model.state_dict(), gradients, optimizer.state_dict(), scaler.state_dict(), draws


@settings(max_examples=60)
@given(LOOPS)
def test_the_watched_run_equals_the_bare_one(loop):
    errors = []
    our_log.addFilter(noting := lambda record: errors.append(record.exc_info) and False)
    try:
        assert_same(train(True, **loop), train(False, **loop))
    finally:
        our_log.removeFilter(noting)
    assert not any(errors)
