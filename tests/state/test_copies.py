"""The copies that rewinding needs: where they are kept, and that nothing is missed for being left out."""

import gc
import itertools
import logging
import shutil
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import assert_same, state_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ampinspect
from ampinspect import Inspector
from ampinspect.state import storing
from ampinspect.state.saved_tensors import SavedTensors

pytestmark = pytest.mark.usefixtures("on_disk")
WIDTH = 128


def wide_job(layers=3, frozen=False, width=WIDTH, **changes):
    """Its weights are large enough to go to a file. Layer `0` overflows on the third batch."""
    torch.manual_seed(0)
    body = [nn.Linear(width, width, bias=False).requires_grad_(not frozen) for _ in range(layers)]
    model = nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width), *body)
    model[0].weight.data *= 100
    batches = [torch.randn(2, 4) * size for size in (1, 1, 5000, 1)]
    job = dict(model=model, batches=batches, loss_fn=lambda model, x: model(x).float().square().mean())
    return job | dict(optimizer=torch.optim.Adam(model.parameters(), 1e-4), init_scale=16.0) | changes


@pytest.fixture
def on_disk(monkeypatch):
    """As if these small models were large."""
    monkeypatch.setattr(storing, "_MOST_IN_MEMORY", 0)


@pytest.fixture
def written(monkeypatch):
    """The bytes of each file that is written."""
    sizes, write = [], storing._written
    monkeypatch.setattr(storing, "_STORED", weakref.WeakValueDictionary())
    monkeypatch.setattr(storing, "_written", lambda ts: sizes.append(sum(t.nbytes for t in ts)) or write(ts))
    return sizes


def peak_bytes(work):
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_healthy_step_moves_no_weights(written, monkeypatch, frozen, accumulate):
    job = wide_job(frozen=frozen)
    inspector = Inspector(**job | dict(batches=itertools.cycle(job["batches"][:2])), accumulate=accumulate)
    monkeypatch.setattr(storing.Stored, "load", None)
    inspector.run(5)
    assert written == [3 * 4 * WIDTH**2]  # the starting point, for `reset`


def test_frozen_weights_are_written_once(written):
    inspector = Inspector(**wide_job(frozen=True))
    assert inspector.run(4) and inspector.suggest_fix(4).modules == ("0",) and inspector.headroom()
    assert written == [3 * 4 * WIDTH**2]


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("change", [lambda w: w.mul_(0.99), lambda w: w.neg_(), lambda w: w.copy_(w.roll(1, 0))])
def test_a_frozen_weight_that_changes_unseen_is_rewound(written, change, every):
    def run(looking):
        job = wide_job(frozen=True)
        job["model"].calls = 0
        start = state_of(job)[0]

        def loss_fn(model, x):
            model.calls += 1
            if model.calls % every == 0:
                change(model[2].weight.data)
            return model(x).float().square().mean()

        inspector = Inspector(**job | dict(batches=job["batches"][:2], loss_fn=loss_fn))
        for _ in range(7):
            record = inspector.step()
            assert not looking or (inspector.replay() == record and inspector.suggest_fix(2))
        end = state_of(job)
        inspector.reset()
        assert_same(state_of(job)[0], start)
        return end

    alone = run(looking=False)
    assert len(written) <= (4 if every == 1 else 6)  # one that changes in every step soon stays on the device
    assert_same(run(looking=True), alone)


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master", "bf16-true"])
def test_experiments_leave_large_weights_and_gradients_as_they_were(precision):
    job = wide_job(precision=precision)
    job["model"][2].weight.data = job["model"][2].weight.data.T.contiguous().T
    (inspector := Inspector(**job)).run(2)
    gradient = job["model"][2].weight.grad
    before = state_of(job), gradient.clone(), gradient.stride()
    inspector.suggest_fix(4), inspector.compare(3), inspector.replay(), inspector.headroom()
    assert_same((state_of(job), job["model"][2].weight.grad, job["model"][2].weight.grad.stride()), before)


@pytest.mark.parametrize(("frozen", "limit"), [(False, 16), (True, 2)])
@pytest.mark.long
def test_the_memory_that_a_search_takes_for_each_weight(monkeypatch, frozen, limit):
    monkeypatch.setattr("ampinspect.trace.backlog._MOST_ON_CPU", 2**18)  # these two do not grow with the model
    monkeypatch.setattr(storing, "_PIECE", 2**18)
    plain, job = (wide_job(16, frozen, width=256) for _ in range(2))

    def train():
        for batch in plain["batches"][:2]:
            plain["optimizer"].zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = plain["loss_fn"](plain["model"], batch)
            loss.backward()
            plain["optimizer"].step()

    def search():
        assert (inspector := Inspector(**job)).run(4) and inspector.suggest_fix(3).modules

    assert (peak_bytes(search) - peak_bytes(train)) / (16 * 256**2) <= limit


def test_closing_frees_the_files():
    gc.collect()
    held = len(storing._STORED)
    with Inspector(**wide_job()) as inspector:
        assert inspector.run(4) and inspector.suggest_fix(2) and len(storing._STORED) > held
    gc.collect()
    assert len(storing._STORED) == held


def test_a_search_says_what_it_needs(caplog):
    with caplog.at_level(logging.INFO, "ampinspect"):
        Inspector(**wide_job(4, width=256)).suggest_fix(1)
    assert "The search needs 3.0 MiB more on cpu than training does, and up to 12.1 MiB in" in caplog.text


def test_a_full_disk_is_said_and_loses_nothing():
    (inspector := Inspector(**(job := wide_job()))).run(2)
    before = state_of(job)
    nearly_full = mock.patch.object(shutil, "disk_usage", return_value=SimpleNamespace(free=1000))
    with nearly_full, pytest.raises(ampinspect.Error, match="TMPDIR"):
        inspector.suggest_fix(2)
    assert_same(state_of(job), before)
    assert inspector.suggest_fix(2).modules == ("0",)


def test_without_room_for_its_copy_a_run_goes_on(monkeypatch, caplog):
    def copies():
        sets = [thing for thing in gc.get_objects() if type(thing) is SavedTensors]
        saved = [one._saved.get(job["model"][2].weight) for one in sets]
        return any(one and isinstance(one.values, torch.Tensor) for one in saved)

    def loss_fn(model, x):
        if len(inspector.history) == 1 and copies():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(x).float().square().mean()

    monkeypatch.setattr("ampinspect.session.training._WORTH_FREEING", 0)
    (roomy := Inspector(**(other := wide_job()))).run(4)
    inspector = Inspector(**(job := wide_job(loss_fn=loss_fn)))
    assert inspector.run(4).cause == "overflow" and inspector.history[:2] == roomy.history[:2]
    assert_same(state_of(job)[0], state_of(other)[0])
    assert "no room for a copy" in caplog.text and inspector.suggest_fix(2).modules == ("0",)


@given(st.sampled_from([torch.float32, torch.float16, torch.bool, torch.int64]), st.integers(1, 3 * 4093), st.data())
def test_any_entry_shows_in_the_checksum_and_comes_back_from_the_file(dtype, size, data):
    values = torch.zeros(size + 1, dtype=dtype)[1:]
    changed = values.clone().index_fill(0, torch.tensor(data.draw(st.integers(0, size - 1))), 1)
    sums = storing.checksums(tensors := [values, changed, torch.ones_like(values), values.clone()])
    assert sums[0] not in sums[1:3]
    assert_same([one.load(values) for one in storing.store(tensors, sums)], tensors)
