"""Ctrl-C at random places: whatever it cuts short, going on gives the run that was never interrupted."""

import contextlib
import functools
import gc
import itertools
import os
import random
import signal
import sys

import pytest
import torch
from gans import gan, gan_state
from helpers import TESTS, assert_same, classify, global_state, overflowing_job, state_of
from stateful import STATES, Stateful
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import ampinspect
from ampinspect import Inspector
from ampinspect.measure.ranges import Meter
from ampinspect.session.store import StateStore

# An exception inside a finalizer is printed and dropped by Python itself, as a real interrupt there would be.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
ROUNDS = int(os.environ.get("INTERRUPT_ROUNDS", "12"))
OURS = os.path.dirname(ampinspect.__file__)
FOLLOWED = (OURS, os.path.dirname(torch.__file__), str(TESTS), sys.modules["contextlib"].__file__)


@pytest.fixture(autouse=True)
def usual_handler():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def raising():
    raise KeyboardInterrupt


def signalling():
    signal.raise_signal(signal.SIGINT)


def interrupted(work, at):
    """Run `work`, and press Ctrl-C before the line with the number `at`. Returns the places of the lines that ran."""
    places = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(FOLLOWED) or frame.f_code.co_name == "__del__":
            return None
        if event == "line":
            places.append((frame.f_code.co_filename, frame.f_lineno))
            if len(places) - 1 == at:
                sys.settrace(None)
                signalling()
        return trace

    earlier = sys.gettrace()
    try:
        sys.settrace(trace)
        work()
    except KeyboardInterrupt as interrupt:
        interrupted.kept = interrupt  # as a notebook keeps the last traceback
    finally:
        sys.settrace(earlier)
    return places


def spread_over(places, seed):
    """Random moments. Each source line is as likely as another, or hot loops would get them all."""
    moments, choose = {}, random.Random(seed)
    for at, place in enumerate(places):
        moments.setdefault(place, []).append(at)
    ours = [place for place in moments if place[0].startswith(OURS)]
    return [choose.choice(moments[choose.choice(ours if n % 3 else list(moments))]) for n in range(ROUNDS)]


class Samples(Dataset):
    def __init__(self, batches, hook=lambda index: None):
        self.samples, self.hook = [sample for batch in batches for sample in zip(*batch, strict=True)], hook

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.hook(index)
        x, label = self.samples[index]
        return x + torch.rand(()) / 10, label


def stateful():
    job = overflowing_job(precision="fp16-master", init_scale=2.0**17)
    job["model"].append(Stateful(*STATES["own class"]))
    job["lr_scheduler"] = torch.optim.lr_scheduler.ExponentialLR(job["optimizer"], 0.9)
    job["batches"] = DataLoader(Samples(job["batches"]), 4, shuffle=True)
    return job, lambda: (state_of(job), list(job["model"][-1].held.images))


def adversarial():
    job = gan(4, accumulate=2)
    return job, lambda: gan_state(job)


def go_on(inspector, state):
    """To the failure, and past it with a patch."""
    found = inspector.run(20)
    at_failure = str(found), state()
    inspector.keep_fp32(found.module)
    assert inspector.run(2) is None
    return at_failure, list(map(str, inspector.history)), state()


ACTIONS = {
    "run": lambda inspector: inspector.run(20),
    "replay": lambda inspector: (inspector.replay(), inspector.headroom()),
    "search": lambda inspector: inspector.suggest_fix(2),
    "toggle": lambda inspector: (inspector.keep_fp32("*0"), inspector.release("*0")),
    "reset": lambda inspector: inspector.reset(),
}


def test_an_interrupt_as_a_step_begins_waits_for_that_step(monkeypatch):
    inspector = Inspector(**stateful()[0] | dict(precision="fp32"))
    inspector.run(1)
    begin = StateStore.begin

    def interrupted_begin(*args, **kwargs):
        signalling()
        return begin(*args, **kwargs)

    monkeypatch.setattr(StateStore, "begin", interrupted_begin)
    with pytest.raises(KeyboardInterrupt):
        inspector.run(5)
    assert [record.step for record in inspector.history] == [0, 1]
    assert inspector.replay().step == 1


@pytest.mark.parametrize(("build", "action"), [*[(stateful, action) for action in ACTIONS], (adversarial, "run")])
@pytest.mark.long
def test_an_interrupt_at_a_random_line(build, action):
    def attempt(at):
        job, state = build()
        inspector = Inspector(**job)
        if action != "run":
            inspector.run(20)
        places = interrupted(lambda: ACTIONS[action](inspector), at)
        assert global_state() == torch_before
        inspector.release("*0") if action == "toggle" else None
        assert inspector.fp32_modules == []
        result = go_on(inspector, state)
        interrupted.kept = None
        gc.collect(0)
        assert_same(state(), result[-1])
        return places, result

    torch_before = global_state()
    attempt(None)  # fills the caches, so that each later attempt runs the same lines
    places, expected = attempt(None)
    wrong = {}
    for at in spread_over(places, seed=action):
        try:
            assert_same(attempt(at)[1], expected)
        except Exception as error:
            wrong[places[at]] = repr(error)
    assert not wrong, "\n".join(map(str, wrong.items()))


@pytest.mark.parametrize("times", [1, 2])
def test_ctrl_c_during_the_rollback(monkeypatch, times):
    job, state = stateful()
    expected = go_on(Inspector(**job), state)
    job, state = stateful()
    inspector, presses, set_state = Inspector(**job), [1] * times, torch.set_rng_state
    inspector.run(1)

    def interrupting(*args):
        while presses and sys.exc_info()[1]:
            presses.pop()
            signalling()
        set_state(*args)

    monkeypatch.setattr(torch, "set_rng_state", interrupting)
    with job["model"][3].register_forward_hook(lambda *_: raising()), pytest.raises(KeyboardInterrupt):
        inspector.run(20)
    assert presses == []
    assert_same(go_on(inspector, state), expected)


def pressing_in_forward(times, at_call):
    """An inspector whose loss function gets Ctrl-C in one call, and the numbers of the calls that got past it."""
    job, numbers, finished = overflowing_job(init_scale=8.0), itertools.count(), []

    def loss_fn(model, batch):
        number = next(numbers)
        for _ in range(times if number == at_call else 0):
            signalling()
        finished.append(number)
        return classify(model, batch)

    return job, Inspector(**job | dict(loss_fn=loss_fn)), finished


def test_a_first_ctrl_c_lets_the_step_finish_and_leaves_it_replayable():
    _, inspector, finished = pressing_in_forward(times=1, at_call=1)
    with pytest.raises(KeyboardInterrupt):
        inspector.run(20)
    assert finished == [0, 1] and len(inspector.history) == 2
    assert inspector.replay() == inspector.history[1]


def test_a_first_ctrl_c_stops_a_search_after_the_replay_that_is_running():
    job, inspector, finished = pressing_in_forward(times=1, at_call=1)
    before = state_of(job)
    with pytest.raises(KeyboardInterrupt):
        inspector.suggest_fix(4)
    assert finished == [0, 1]
    assert_same(state_of(job), before)


def test_a_second_ctrl_c_does_not_wait_and_the_step_is_rolled_back():
    job, inspector, finished = pressing_in_forward(times=2, at_call=1)
    inspector.step()
    before = state_of(job)
    with pytest.raises(KeyboardInterrupt):
        inspector.run(20)
    assert finished == [0]
    assert_same(state_of(job), before)
    assert inspector.step().step == 1


def test_the_users_own_handler_gets_the_signal_once():
    _, inspector, finished = pressing_in_forward(times=1, at_call=0)
    heard = []
    earlier = signal.signal(signal.SIGINT, lambda *_: heard.append(list(finished)))
    try:
        inspector.run(2)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert heard == [[0]] and len(inspector.history) == 2


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


LOADERS = {
    "in order": lambda samples: DataLoader(samples, 4),
    "shuffled": lambda samples: DataLoader(samples, 4, shuffle=True),
    "own generator": lambda samples: DataLoader(samples, 4, shuffle=True, generator=torch.Generator()),
    "stream": lambda samples: DataLoader(Stream(samples), 4),
}


def with_loader(make, how=None, at=None):
    """The run of an inspector whose loader is interrupted when it loads its sample number `at`."""
    job, loaded = overflowing_job(), []

    def hook(index):
        loaded.append(index)
        if len(loaded) - 1 == at:
            how()

    inspector, hit = Inspector(**job | dict(batches=make(Samples(job["batches"], hook)))), False
    while len(inspector.history) < 14:
        try:
            inspector.step()
        except KeyboardInterrupt:
            hit = True
    assert hit == (at is not None) and any(record.failed for record in inspector.history)
    return list(map(str, inspector.history)), state_of(job)


@pytest.mark.parametrize("how", [raising, signalling])
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.long
def test_an_interrupt_in_the_loader_loses_no_batch(loader, how, caplog):
    expected = with_loader(LOADERS[loader])
    for at in (0, 5, 17, 24, 41):  # in the first and the second epoch, at the start and further in
        assert_same(with_loader(LOADERS[loader], how, at), expected)
    assert not caplog.records


def test_an_interrupt_that_waited_for_a_later_batch_of_a_step_changes_no_random_number():
    def accumulating(how):
        job, loaded = overflowing_job(accumulate=2), itertools.count()
        samples = Samples(job["batches"][:2], lambda _: how() if next(loaded) == 5 else None)
        inspector = Inspector(**job | dict(batches=DataLoader(samples, 4, shuffle=True)))
        with contextlib.suppress(KeyboardInterrupt):
            inspector.step()
        inspector.run(3 - len(inspector.history))
        return state_of(job)

    assert_same(accumulating(signalling), accumulating(lambda: None))


def test_a_meter_survives_an_interrupt_at_every_line():
    for at in range(len(interrupted(lambda: Meter().add(torch.ones(1)), None))):
        meter = Meter()
        interrupted(functools.partial(meter.add, torch.ones(1)), at)
        meter.clear(), meter.add(torch.tensor([3.0]))
        assert meter.read()[0].high == 3


def test_a_generator_of_batches_survives_ctrl_c():
    def endless(samples):
        while True:
            yield from DataLoader(samples, 4)

    assert_same(with_loader(endless, signalling, 17), with_loader(endless))


def test_a_source_that_may_have_lost_a_batch_says_so(caplog):
    job = overflowing_job()
    inspector = Inspector(**job | dict(batches=map(lambda batch: batch or raising(), [None, *job["batches"]])))
    with pytest.raises(KeyboardInterrupt):
        inspector.run(2)
    inspector.run(2)
    assert "may have lost a batch" in caplog.text and inspector.warnings[-1].kind == "unrestored_state"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.long
def test_workers_that_the_interrupt_ended_are_started_again(persistent):
    def run(end_workers):
        job = overflowing_job()
        loader = DataLoader(Samples(job["batches"]), 2, shuffle=True, num_workers=1, persistent_workers=persistent)
        inspector = Inspector(**job | dict(batches=loader))
        inspector.step(), inspector.step()
        for worker in inspector._session.run.batches._loader._iterator._workers * end_workers:
            while worker.is_alive():  # in a notebook, the stop button reaches every process of the kernel
                os.kill(worker.pid, signal.SIGINT)
                worker.join(0.2)
        return [str(inspector.step()) for _ in range(8)]

    assert run(end_workers=True) == run(end_workers=False)


def test_a_loader_that_raises_goes_on_with_its_next_batch():
    job = overflowing_job()
    samples = Samples(job["batches"], lambda index: 1 / (index - 7))
    inspector = Inspector(**job | dict(batches=DataLoader(samples, 6)))
    with pytest.raises(ZeroDivisionError):
        inspector.run(4)
    assert inspector.run(4).samples == (4,)


def test_a_module_that_raises_once_is_not_made_to_raise_again():
    class Flaky(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            if self.calls == 2:
                raise KeyboardInterrupt
            return x

    job = overflowing_job()
    job["model"].append(Flaky())
    inspector = Inspector(**job)
    with pytest.raises(KeyboardInterrupt):
        inspector.run(4)
    assert inspector.run(4).step == 2


def test_without_rewind_an_interrupted_update_is_owned_up_to(caplog):
    inspector = Inspector(**(job := overflowing_job()), rewind=False)
    with job["optimizer"].register_step_post_hook(lambda *_: raising()), pytest.raises(KeyboardInterrupt):
        inspector.step()
    assert "rewind=False cannot undo" in caplog.text


def test_an_error_that_an_interrupt_causes_in_some_clean_up_is_still_the_interrupt():
    def fragile(model, batch):
        try:
            return classify(model, batch) if torch.is_autocast_enabled("cpu") else raising()
        except KeyboardInterrupt:
            raise RuntimeError("cannot clean up") from None

    with pytest.raises(KeyboardInterrupt):  # and not a diagnosis that says the fp32 run raised
        Inspector(**overflowing_job(loss_fn=fragile)).run(4)
