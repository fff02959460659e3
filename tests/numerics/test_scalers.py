import json

import pytest
import torch
from helpers import TESTS, healthy_job
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ampinspect
from ampinspect import Inspector
from ampinspect.errors import no_warnings
from ampinspect.numerics.scalers import make_scaler

TRACES = json.loads((TESTS / "data/scaler_traces.json").read_text())


def scales_after(overflows, **options):
    """The scale after each step of an inspector whose gradients overflow where `overflows` has a 1."""
    batches = [torch.tensor(0.0 if overflow == "1" else 1e6) for overflow in [*overflows, "0"]]
    inspector = Inspector(nn.Linear(1, 1), batches, lambda model, x: (0 * model.weight + x).sqrt().sum(), **options)
    return [inspector.step().scale for _ in batches][1:]


@pytest.mark.parametrize(
    ("trace", "options"),
    [
        ("fairseq_fp16_simple", dict(scaler={"name": "fairseq", "window": 16}, init_scale=4096)),
        ("fairseq_fp16_min_scale", dict(scaler="fairseq")),
        ("fairseq_memeff_json", dict(scaler={"name": "fairseq", "window": 16, "tolerance": 0.25}, init_scale=16384)),
        ("fairseq_amp_simple", dict(scaler="torch")),
        ("lightning_metrics", dict(scaler=torch.amp.GradScaler("cpu", growth_interval=10))),
    ],
)
def test_traces_recorded_from_real_trainers(trace, options):
    assert scales_after(TRACES[trace]["overflows"], **options) == TRACES[trace]["scales"]


def scales(choice, overflows):
    scaler = make_scaler(choice)
    return [(scaler := scaler.after(overflow == "1")).scale for overflow in overflows]


def test_documented_rules():
    assert scales("deepspeed", "1" * 19) == [2**16, *(2**n for n in range(15, -1, -1)), 1, 1]
    assert scales("megatron", "1" * 10)[-1] == 2**23
    assert scales("megatron", "1" * 50)[-1] == 1
    assert scales("apex", "0" * 20_000)[-1] == 2**24
    assert scales("apex", "1" * 1091)[-2:] == [2**-1074, 0]
    assert scales({"name": "megatron", "window": 2}, "110011") == [2**n for n in (32, 31, 31, 32, 32, 31)]
    assert scales({"name": "deepspeed", "window": 2}, "00000") == [2**n for n in (16, 16, 17, 17, 18)]


@given(st.text("01", max_size=40), st.integers(1, 5))
def test_torchs_scaler_is_matched(overflows, window):
    theirs, expected = torch.amp.GradScaler("cpu", growth_interval=window), []
    ours = scales(theirs, overflows)
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    for overflow in overflows:
        optimizer.zero_grad()
        theirs.scale(weight * (torch.inf if overflow == "1" else 0)).backward()
        theirs.step(optimizer), theirs.update()
        expected.append(theirs.get_scale())
    assert ours == expected


def test_a_cuda_scaler_works_on_a_laptop():
    with no_warnings():
        scaler = torch.amp.GradScaler("cuda")
    assert Inspector(**healthy_job(init_scale=None), scaler=scaler).step().scale == 65536


def test_a_disabled_scaler_scales_nothing():
    assert (
        Inspector(**healthy_job(init_scale=None), scaler=torch.amp.GradScaler("cpu", enabled=False)).step().scale == 1
    )


def test_bad_settings():
    with pytest.raises(ampinspect.Error, match="Unknown scaler setting 'windw'"):
        make_scaler({"windw": 3})
    with pytest.raises(ampinspect.Error, match="window must be"):
        make_scaler({"window": 0})
