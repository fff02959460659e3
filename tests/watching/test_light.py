"""A watcher that finds itself costly records less. It says so, changes nothing, and still notices a failure."""

import contextlib
import math

import pytest
import torch
from loops import half
from torch import nn
from torch.utils.data import DataLoader

import ampinspect
from ampinspect.torch_internals import function_mode_active
from ampinspect.watching import costs
from ampinspect.watching.tape import Tape

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
RESTING = 4  # the first step that is light at the `dear` prices


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It moves only when a test says so."""
    seconds = [0.0]
    monkeypatch.setattr(costs, "now", lambda: costs.Moment(seconds[0], seconds[0]))
    return seconds


@pytest.fixture
def dear(monkeypatch):
    """Prices at which every step is heavy, so that a test needs only a few."""
    monkeypatch.setattr(costs, "MODEL_CALL", 0.2)


def is_taping():
    return function_mode_active(Tape)


class Policy(nn.Module):
    def __init__(self, *more):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), *more, nn.Linear(8, 2))

    def forward(self, x):
        return self.layers(x.sqrt())  # origin


def job(*more):
    torch.manual_seed(0)
    model = Policy(*more)
    return model, torch.optim.Adam(model.parameters(), 1e-3)


def square(step, output):
    return output.float().square().mean()


def train(model, optimizer, steps=8, bad_at=None, loss_of=square, scaler=None):
    """Returns whether each step's loss code was taped."""
    taped = []
    for step in range(steps):
        x = torch.rand(6, 4)
        if step == bad_at:
            x[0, 0] = -1
        optimizer.zero_grad()
        with half() if scaler else contextlib.nullcontext():
            loss = loss_of(step, model(x))
        taped.append(is_taping())
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
    return taped


def said_so(caplog):
    return caplog.text.count("watches lightly")


def episodes(model, optimizer, count=4):
    for _ in range(count):
        chosen = []
        for _ in range(100):
            policy = torch.distributions.Categorical(logits=model(torch.rand(4)))
            chosen.append(policy.log_prob(policy.sample()))
        optimizer.zero_grad()
        (torch.stack(chosen) * torch.randn(100)).mean().backward()
        optimizer.step()
    return [weight.tolist() for weight in model.parameters()]


def test_many_small_calls_are_watched_lightly_and_compute_the_same(caplog):
    expected = episodes(*job())
    with ampinspect.watch() as watcher:
        assert episodes(*job()) == expected
        assert not is_taping()
    assert said_so(caplog) == 1 and [record.step for record in watcher.history] == [0, 1, 2, 3]


def test_the_verdict_claims_no_more_than_was_looked_at(dear):
    model, optimizer = job()
    with ampinspect.watch(model, optimizer) as watcher:
        train(model, optimizer)
    assert str(watcher).startswith("Watched 8 steps, some of them lightly, and saw no failure.")
    assert "From step 1 on" in str(watcher) and "a loss that the loop skips" in str(watcher)


def test_a_short_job_is_recorded_in_full_on_any_machine(caplog):
    model, optimizer = job()
    with ampinspect.watch(model, optimizer):
        assert all(train(model, optimizer, 300))
    assert not said_so(caplog)


def test_a_job_whose_own_work_hides_ours_is_recorded_in_full(dear, clock):
    def slow(step, output):
        clock[0] += 3
        return square(step, output)

    model, optimizer = job()
    with ampinspect.watch(model, optimizer):
        assert all(train(model, optimizer, 30, loss_of=slow))


def test_one_costly_set_up_does_not_count_against_the_training(monkeypatch):
    monkeypatch.setattr(costs, "TORCH_CALL", 0.005)
    model, optimizer = job()
    with ampinspect.watch(model, optimizer):
        for _ in range(1000):
            torch.ones(1)
        assert all(train(model, optimizer))


def test_long_loss_code_costs_more_than_as_many_calls_outside_it():
    def with_calls(on_the_tape):
        def loss_of(_, output):
            value = output if on_the_tape else torch.ones(1)
            for _ in range(2400):
                value = value.view(-1)
            return output.mean()

        model, optimizer = job()
        with ampinspect.watch(model, optimizer):
            return train(model, optimizer, 5, loss_of=loss_of)

    assert all(with_calls(on_the_tape=False))
    assert not all(with_calls(on_the_tape=True))


@pytest.mark.parametrize("options", [dict(on_failure="raise"), dict(on_failure="heal"), dict(trace=True)], ids=str)
def test_whoever_asks_for_answers_gets_the_whole_record(dear, options):
    model, optimizer = job()
    with ampinspect.watch(model, optimizer, **options):
        assert all(train(model, optimizer))


@pytest.mark.parametrize("scales", [False, True])
def test_the_history_is_that_of_a_full_record(dear, scales):
    def history(on_failure):
        model, optimizer = job()
        scaler = torch.amp.GradScaler("cpu", init_scale=64) if scales else None
        with ampinspect.watch(model, optimizer, scaler, on_failure=on_failure) as watcher:
            is_taped = train(model, optimizer, scaler=scaler)[-1]
        return is_taped, list(watcher.history)

    assert history("warn") == (False, history("raise")[1])


def test_two_optimizers_keep_their_steps(dear):
    torch.manual_seed(0)
    models = dict(maker=nn.Linear(4, 4), judge=nn.Linear(4, 1))
    makers, judges = (torch.optim.SGD(one.parameters(), 0.01) for one in models.values())
    with ampinspect.watch(models, [makers, judges]) as watcher:
        for _ in range(6):
            made = models["maker"](torch.rand(2, 4))
            for optimizer, given in [(judges, made.detach()), (makers, made)]:
                optimizer.zero_grad()
                models["judge"](given).mean().backward()
                optimizer.step()
        assert not is_taping()
    assert [record.step for record in watcher.history] == list(range(6))


def test_a_loop_that_keeps_its_old_graphs_keeps_its_steps(dear):
    kept = []

    def loss_of(step, output):
        kept.append(output)
        return square(step, output)

    model, optimizer = job()
    with ampinspect.watch(model, optimizer) as watcher:
        assert not train(model, optimizer, loss_of=loss_of)[-1]
    assert [record.step for record in watcher.history] == list(range(8))


def test_a_rest_ends_and_the_job_is_judged_again(dear, clock):
    model, optimizer = job()
    with ampinspect.watch(model, optimizer):
        assert train(model, optimizer, 4) == [True, True, False, False]
        clock[0] += costs.REST
        assert train(model, optimizer, 4) == [False, True, False, False]


def test_a_nan_in_the_model_gets_its_line_and_its_capture(dear):
    model, optimizer = job(nn.Dropout(0.1))
    with ampinspect.watch(model, optimizer) as watcher:
        assert not train(model, optimizer, bad_at=RESTING)[RESTING - 1]
    diagnosis = watcher.diagnosis
    assert (diagnosis.step, diagnosis.op) == (RESTING, "sqrt") and "# origin" in str(diagnosis)
    assert watcher.capture.exists()


def test_the_replay_of_a_late_record_leaves_the_random_numbers_alone(dear):
    def after_training():
        model, optimizer = job(nn.Dropout(0.5))
        train(model, optimizer, bad_at=RESTING)
        return torch.rand(3).tolist()

    expected = after_training()
    with ampinspect.watch() as watcher:
        assert after_training() == expected
    assert watcher.diagnosis.op == "sqrt"


def test_a_call_that_has_spoiled_its_buffers_is_not_replayed(dear):
    model, optimizer = job(nn.BatchNorm1d(8))
    with ampinspect.watch(model, optimizer) as watcher:
        train(model, optimizer, bad_at=RESTING)
    diagnosis = watcher.diagnosis
    assert (diagnosis.step, diagnosis.cause) == (RESTING, None)
    assert "watched lightly" in str(diagnosis) and "--trace" in diagnosis.advice


def test_a_call_that_has_spoiled_its_input_does_not_blame_the_data(dear):
    class InPlace(Policy):
        def forward(self, x):
            return self.layers(x.sqrt_())

    model = InPlace()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with ampinspect.watch(model, optimizer) as watcher:
        train(model, optimizer, bad_at=RESTING)
    assert (watcher.diagnosis.step, watcher.diagnosis.cause) == (RESTING, None)
    assert "input holds" not in str(watcher.diagnosis)


def in_the_loss(step, output):
    return square(step, output) * (math.nan if step == RESTING else 1)


def in_backward(step, output):
    return (square(step, output) * (step != RESTING)).sqrt()


@pytest.mark.parametrize("loss_of", [in_the_loss, in_backward])
def test_a_nan_that_was_not_recorded_is_a_failure_with_no_invented_cause(dear, loss_of):
    model, optimizer = job()
    with ampinspect.watch(model, optimizer) as watcher:
        train(model, optimizer, loss_of=loss_of)
    (diagnosis,) = watcher.failures
    assert (diagnosis.step, diagnosis.cause) == (RESTING, None)
    assert "not recorded" in str(diagnosis) and "--trace" in diagnosis.advice


def test_with_a_scaler_the_next_failure_gets_the_line(dear):
    def loss_of(step, output):
        return (square(step, output) - 100 * (step >= RESTING)).sqrt()

    model, optimizer = job()
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    with ampinspect.watch(model, optimizer, scaler) as watcher:
        train(model, optimizer, loss_of=loss_of, scaler=scaler)
    assert watcher.failures[0].step == RESTING and "sqrt" in [one.op for one in watcher.failures]


def test_back_off_is_no_failure(dear):
    model, optimizer = job()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**7, growth_factor=2.0**20, growth_interval=RESTING)
    scaler.set_backoff_factor(2.0**-20)
    with ampinspect.watch(model, optimizer, scaler) as watcher:
        taped = train(model, optimizer, scaler=scaler)
    assert watcher.history[RESTING].skipped and taped[RESTING : RESTING + 2] == [False, True]
    assert not watcher.failures


def test_a_scale_that_only_the_tape_shows_keeps_the_tape(dear):
    model, optimizer = job()
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    with ampinspect.watch(model, optimizer):  # it is not told of the scaler
        assert all(train(model, optimizer, scaler=scaler))


def test_an_exception_about_a_nan_gets_its_line(dear):
    class Sampling(Policy):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1.0).rsample()

    model = Sampling()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(ValueError, match="loc"), ampinspect.watch(model, optimizer) as watcher:
        train(model, optimizer, bad_at=RESTING)
    assert (watcher.diagnosis.step, watcher.diagnosis.op) == (RESTING, "sqrt")


def test_costly_inference_leaves_the_training_recorded(monkeypatch, caplog):
    monkeypatch.setattr(costs, "MODEL_CALL", 0.05)
    model, optimizer = job()
    with ampinspect.watch(model, optimizer) as watcher:
        with torch.no_grad():
            for _ in range(70):
                model(torch.rand(4))
            assert not is_taping()
        assert all(train(model, optimizer, 3))
        with torch.no_grad():
            model.eval()(-torch.ones(4))
    assert said_so(caplog) == 1 and watcher.diagnosis.op == "sqrt"


def test_the_tape_stays_for_a_watcher_that_wants_it(dear):
    model, optimizer = job()
    with ampinspect.watch(), ampinspect.watch(model, optimizer, on_failure="raise"):
        assert all(train(model, optimizer))
    assert not is_taping()


def test_closing_a_light_watcher_leaves_nothing_behind(dear):
    load = torch.utils.data.dataloader._SingleProcessDataLoaderIter._next_data
    model, optimizer = job()
    with ampinspect.watch(model, optimizer):
        train(model, optimizer)
    assert not any(train(model, optimizer))
    assert torch.utils.data.dataloader._SingleProcessDataLoaderIter._next_data is load
    with ampinspect.watch(model, optimizer):
        assert is_taping()


def test_the_tape_is_off_in_a_data_loader_and_back_after_it():
    taped = []

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            x = nn.Identity()(torch.rand(4))  # as a transform does
            taped.append(is_taping())
            if index == 3:
                raise KeyError(index)
            return x

    model, optimizer = job()
    with ampinspect.watch(model, optimizer):
        batches = iter(DataLoader(Samples(), batch_size=2))
        next(batches)
        assert is_taping()
        with pytest.raises(KeyError):
            next(batches)
        assert is_taping()
    assert taped == [False] * 4
