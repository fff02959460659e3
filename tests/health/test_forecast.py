import math
import re

import numpy as np
import pytest
from helpers import CASES, inspect_case
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ampinspect.health.forecast import FEW_BITS, soonest_forecast


def forecast(steps, bits, module="", few_bits=FEW_BITS):
    return soonest_forecast(steps, bits, [module], few_bits)


STEPS = np.arange(100)


def noise(size, shape=100):
    return np.random.default_rng(0).normal(0, size, shape)


def forecasts_along(name, length):
    """The diagnosis of a case, and the forecast that its live history gives after each step."""
    inspector = inspect_case(name)
    diagnosis, history = inspector.run(length), inspector._session.run.history
    steps, bits = zip(*history.headroom, strict=True)
    return diagnosis, [soonest_forecast(steps[:end], bits[:end], history.modules) for end in range(len(steps))]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.EXPECT is None])
def test_healthy_jobs_raise_no_alarm(name):
    diagnosis, found = forecasts_along(name, CASES[name].STEPS)
    assert diagnosis is None and not any(found)


@pytest.mark.parametrize(("name", "op"), [("moe_gate_exp_overflow", "exp"), ("attention_logit_creep", "matmul")])
def test_a_drift_inside_a_module_is_seen_coming(name, op):
    inspector, warned = inspect_case(name), []
    while not (diagnosis := inspector.run(1)):
        warned += [one for one in inspector._session.warnings if one.kind == "shrinking_headroom"]
    assert {one.module for one in warned} == {diagnosis.module} and warned[0].step <= diagnosis.step * 0.6
    assert all(f"result of {op}," in one.message for one in warned)
    steps = [int(re.search(r"near step (\d+)", one.message)[1]) for one in warned]
    assert steps == pytest.approx([diagnosis.step] * len(steps), rel=0.2)


def test_live_history_sees_a_drift_coming():
    diagnosis, found = forecasts_along("wav2vec_conv_drift", 150)
    early = [one for one in found[: 2 * diagnosis.step // 3] if one]
    assert len(early) > 10 and {one.module for one in early} == {diagnosis.module}
    assert np.mean([one.earliest <= diagnosis.step <= (one.latest or math.inf) for one in early]) > 2 / 3


@pytest.mark.parametrize("points", [4, 8, 100])
@pytest.mark.parametrize(
    "bits_at",
    [
        lambda step: (150_000 - step) / 20_000,
        lambda step: np.log2(170_000 / (step + 20_000)),
        lambda step: 4 * np.log2(200_000 / (step + 50_000)),
    ],
    ids=["exponential", "linear", "quartic"],
)
def test_growth_that_overflows_at_step_150_000(bits_at, points):
    steps = np.linspace(0, 100_000, points).round()
    found = forecast(steps, bits_at(steps) + noise(0.02, points))
    assert found.earliest < 150_000 < found.latest and found.step == pytest.approx(150_000, rel=0.1)


def test_a_run_that_takes_off_late():
    found = forecast(STEPS, 7 - 0.2 * np.maximum(STEPS - 80, 0) + noise(0.05))
    assert found.step == pytest.approx(115, abs=5) and found.first_step > 50


@pytest.mark.parametrize(
    "bits",
    [
        np.full(100, 0.5),
        1.5 + noise(0.4),
        1 + 0.02 * STEPS,
        np.where(STEPS < 70, 5, 1) + noise(0.1),
        np.where(STEPS < 99, 5, 0.1),
        2 + 6 * np.exp(-STEPS / 10) + noise(0.05),
        16 - 0.08 * STEPS,
        5 - 0.001 * STEPS,
        np.where(STEPS < 50, 120, 3),
        np.where(STEPS < 60, 6 - 0.08 * STEPS, np.nan),
        np.where(STEPS < 90, 6 - STEPS / 15, -np.inf),
    ],
    ids=["flat", "noisy", "recovering", "jump", "spike", "plateau", "ample", "slow", "released", "gone", "overflowing"],
)
def test_no_forecast(bits):
    assert forecast(STEPS, bits) is None


def test_a_lone_early_step_is_no_trend():
    assert forecast([0, *range(9_000, 9_100)], [15, *(1 + noise(0.1))]) is None


@pytest.mark.parametrize("steps", [6, 30, 256])
def test_one_shrinking_module_among_3000_noisy_ones(steps):
    at, modules = np.arange(steps), [f"layers.{i}" for i in range(3000)]
    bits = (np.linspace(1, 12, 3000) + noise(0.1, (steps, 3000))).astype(np.float32)
    bits[:, 100], bits[:, 101], bits[:, 102], bits[::2, 103] = np.nan, np.inf, -np.inf, np.nan
    assert soonest_forecast(at, bits, modules) is None
    bits[:, 7] = np.linspace(7, 3, steps)
    bits[:, 9] = np.linspace(9, 1, steps)
    bits[1, 9], bits[2, 9] = np.nan, np.inf
    found = soonest_forecast(at, bits, modules)
    assert found.module == "layers.9" and found.step == pytest.approx((steps - 1) * 9 / 8, abs=1)


@given(arrays(np.float32, st.tuples(st.integers(0, 20), st.just(3)), elements=st.floats(width=32) | st.integers(0, 6)))
def test_any_history_gives_a_sound_answer(bits):
    for table in (bits, -np.sort(-bits, axis=0)):
        if found := soonest_forecast(np.arange(len(table)), table, "abc"):
            assert found.last_step < found.earliest <= found.step <= (found.latest or math.inf)
