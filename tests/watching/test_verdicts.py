"""`watch` says nothing false, and keeps out of the way of signals."""

import copy
import functools
import queue
import signal

import pytest
import torch
from launched import train
from loops import batch, half, loud_model, square_loss
from torch import nn

import ampinspect
from ampinspect.watching.recorder import Recorder
from ampinspect.watching.tape import Tape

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


class Preempted(Exception):
    pass


def preempt(number, frame):
    del number, frame
    raise Preempted


def preempt_once(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Preempted


@pytest.fixture
def on_sigterm():
    earlier = signal.getsignal(signal.SIGTERM)
    yield functools.partial(signal.signal, signal.SIGTERM)
    signal.signal(signal.SIGTERM, earlier)


def signalling_in_replays(number):
    live = loud_model()

    def hook(module, _, output):
        if module is not live[0]:
            signal.raise_signal(number)
        return output

    live[0].register_forward_hook(hook)
    return live


def test_ctrl_c_in_a_diagnosis_leaves_what_was_seen(request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    with pytest.raises(KeyboardInterrupt), ampinspect.watch() as watcher:
        train(signalling_in_replays(signal.SIGINT), batch(), batch(loud=True))
    assert str(watcher).startswith(
        "Step 1: the loss turned NaN or inf, and the cause is unknown because its replay was"
    )


@pytest.mark.parametrize("handler", [preempt, preempt_once, functools.partial(preempt)])
def test_a_handlers_exception_ends_a_diagnosis(handler, on_sigterm):
    on_sigterm(handler)
    model = signalling_in_replays(signal.SIGTERM)
    with pytest.raises(Preempted), ampinspect.watch() as watcher:
        train(model, batch(), batch(loud=True))
    assert "interrupted" in str(watcher)
    assert signal.getsignal(signal.SIGTERM) is (signal.SIG_IGN if handler is preempt_once else handler)
    assert all(weight.grad is not None for weight in model.parameters())


def test_a_handler_that_returns_lets_the_diagnosis_go_on(on_sigterm):
    received = queue.Queue()
    on_sigterm(lambda number, _: received.put(number))
    with ampinspect.watch() as watcher:
        train(signalling_in_replays(signal.SIGTERM), batch(loud=True))
    assert watcher.diagnosis.module == "1" and received.get_nowait() == signal.SIGTERM


@pytest.mark.parametrize("handler", [preempt, preempt_once])
@pytest.mark.parametrize("where", [(Recorder, "end_pass"), (Tape, "_finish")])
def test_a_handlers_exception_in_a_healthy_step_is_no_fault_of_ours(handler, where, on_sigterm, monkeypatch, caplog):
    on_sigterm(handler)
    monkeypatch.setattr(*where, lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Preempted), ampinspect.watch():
        train(loud_model(), batch())
    assert "fault" not in caplog.text


class WithQueue(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = loud_model()
        self.register_buffer("queue", torch.zeros(2**20 + 1))

    def forward(self, x):
        features = self.body(x)
        output = features - self.queue.mean()
        self.queue[:4] += features.detach().flatten()
        return output


def test_a_large_buffer_is_not_blamed_for_the_nan_that_the_step_wrote():
    with ampinspect.watch() as watcher:
        train(WithQueue(), batch(), batch(loud=True), batch())
    [found] = watcher.failures
    assert (found.step, found.cause, found.module, found.fp32_fixes) == (1, "overflow", "body.1", True)
    assert ampinspect.Inspector.from_capture(watcher.capture, WithQueue()).diagnosis.module == "body.1"


def test_a_large_buffer_is_blamed_for_the_nan_that_it_held():
    model = WithQueue()
    model.queue[-1] = torch.nan
    with ampinspect.watch() as watcher:
        train(model, batch())
    assert watcher.diagnosis.cause == "bad_weights" and "queue" in str(watcher)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_compiled_optimizer_ends_its_steps(backend, passes):
    model = loud_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    step = torch.compile(optimizer.step, backend=backend)
    with ampinspect.watch() as watcher:
        for number in range(4):
            optimizer.zero_grad()
            for _ in range(passes):
                with half():
                    loss = square_loss(model, batch(loud=number == 3))
                loss.backward()
            step()
    assert watcher.diagnosis.step == 3 and len(watcher.history) == 4


@pytest.mark.parametrize("loud", [False, True])
@pytest.mark.parametrize("layers", [0, 200], ids=["taped", "too large to tape"])
def test_nan_from_an_averaged_copy_is_not_called_healthy(loud, layers):
    model = loud_model().extend(nn.Identity() for _ in range(layers))
    averaged = copy.deepcopy(model).requires_grad_(False)
    with ampinspect.watch() as watcher:
        train(model, batch(), batch())
        with torch.no_grad(), half():
            square_loss(averaged, batch(loud)).item()
    assert [(found.cause, found.op) for found in watcher.failures] == ([("overflow", "addmm")] if loud else [])
    assert ("Sequential.1" in str(watcher)) == loud
    assert ("without a failure" in str(watcher)) != loud
