"""`watch()` with no arguments finds the job by itself."""

import copy
import gc
import threading
import weakref
from types import SimpleNamespace

import plain_loop
import pytest
import torch
from helpers import JOBS, assert_expected, assert_same, classify, healthy_job, overflowing_job
from torch import nn
from usual_loop import train
from watched_cases import CAUSE_UNKNOWN, FAILING

import ampinspect

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


@pytest.mark.parametrize("name", sorted(JOBS.keys() - CAUSE_UNKNOWN))
def test_the_cases_get_the_answer_that_they_get_with_arguments(name):
    if name == "timestep_rounds_up" and torch.__version__ < "2.6":
        pytest.skip("this torch's CPU has no mse_loss in bf16")
    with ampinspect.watch() as watcher:
        outcome = plain_loop.train(JOBS[name], around=lambda *_: watcher)
    assert repr(outcome) == repr(plain_loop.train(JOBS[name]))
    assert [record.scale for record in watcher.history] == outcome.scales
    if name in FAILING:
        assert_expected(watcher.diagnosis, JOBS[name])
    else:
        assert watcher.diagnosis is None


def found(watcher):
    return watcher.diagnosis.step, watcher.diagnosis.module


def test_old_models_a_teacher_and_an_average_are_not_part_of_the_job():
    job = overflowing_job()
    teacher, average = nn.Linear(4, 3), copy.deepcopy(job["model"])
    job["loss_fn"] = lambda model, batch: classify(teacher, batch) * 0 + classify(model, batch)
    with ampinspect.watch() as watcher:
        train(job, between=lambda model: average.load_state_dict(model.state_dict()))
    assert found(watcher) == (2, "0") and len(watcher.history) == 4


OLD = healthy_job()


def test_several_models_are_named_by_their_variables():
    job, critic = overflowing_job(), nn.Linear(3, 1)
    generator, optimizers = job.pop("model"), [job["optimizer"], torch.optim.SGD(critic.parameters(), 0.1)]
    with ampinspect.watch() as watcher:
        for x, _ in job["batches"][:3]:
            with torch.autocast("cpu", torch.float16):
                loss = critic(generator(x)).float().mean()
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert found(watcher) == (2, "generator.0")
    models = dict(generator=overflowing_job()["model"], critic=nn.Linear(3, 1))
    assert ampinspect.Inspector.from_capture(watcher.capture, models).diagnosis.module == "generator.0"


def test_a_model_that_is_tried_before_its_optimizer_is_built():
    with ampinspect.watch() as watcher:
        model = overflowing_job()["model"]
        model(torch.ones(2, 4))
        job = overflowing_job(model=model, optimizer=torch.optim.SGD(model.parameters(), 1e-3))
        train(job, steps=2, micro=2)
    assert found(watcher) == (1, "0") and len(watcher.history) == 2


def test_a_second_stage_with_another_optimizer():
    job = overflowing_job()
    head, everything = torch.optim.SGD(job["model"][3].parameters(), 1e-3), job["optimizer"]
    with ampinspect.watch() as watcher:
        for optimizer, steps in [(head, 2), (everything, 3)]:
            train(job | dict(optimizer=optimizer), steps=steps, scaled=False)
    assert found(watcher) == (4, "0") and len(watcher.history) == 5


def test_one_job_after_another():
    with ampinspect.watch() as watcher:
        for build in (healthy_job, overflowing_job):
            train(build())
    assert found(watcher) == (6, "0") and [record.step for record in watcher.history] == list(range(8))


def test_training_on_another_thread():
    with ampinspect.watch() as watcher:
        (thread := threading.Thread(target=train, args=[overflowing_job()])).start()
        thread.join()
    assert found(watcher) == (2, "0")


def test_the_scripts_own_watcher_goes_on_beside_it():
    with ampinspect.watch(out="ours") as watcher:
        own, watched = train(overflowing_job(), ampinspect.watch)
    assert found(watcher) == found(own) == (2, "0")
    assert_same(watched, train(overflowing_job())[1])


def test_looking_runs_no_code_and_keeps_nothing_alive():
    class Touchy:
        def __getattribute__(self, name):
            pytest.fail(f"{name} was read")

    def loop(model):
        touchy, large, options = Touchy(), torch.ones(3), SimpleNamespace(lazy=object.__new__(nn.Linear))
        gone = weakref.ref(large)
        model(torch.ones(1)).backward()
        del large, touchy, options
        gc.collect()
        return gone() is None

    with ampinspect.watch() as watcher:
        assert loop(nn.Linear(1, 1))
    assert len(watcher.history) == 1


def test_no_training_is_not_called_healthy():
    with ampinspect.watch() as watcher, torch.no_grad():
        nn.Linear(1, 1)(torch.ones(1))
    assert str(watcher).startswith("No training has been seen") and (watcher.history, watcher.metrics()) == ([], {})


def test_an_optimizer_without_a_model_is_refused():
    with pytest.raises(ampinspect.Error, match="Give watch the model too"):
        ampinspect.watch(optimizer=healthy_job()["optimizer"])


@pytest.mark.parametrize("by_name", [False, True])
def test_a_loop_whose_passes_run_in_a_closure(by_name):
    """Its optimizer steps before the first call of the model, and takes the NaN gradients without a look."""
    job = overflowing_job()
    model = job["model"].half()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def closure():
        optimizer.zero_grad()
        classify(model, (inputs.half(), labels)).backward()

    with ampinspect.watch() as watcher:
        for inputs, labels in job["batches"][:3]:  # noqa: B007
            optimizer.step(closure=closure) if by_name else optimizer.step(closure)
    assert [record.step for record in watcher.history] == [0, 1, 2]
    assert [(one.step, one.cause) for one in watcher.failures] == [(2, "overflow")]


def test_an_earlier_folds_optimizer_is_not_waited_for():
    gc.disable()  # which keeps it alive
    try:
        with ampinspect.watch(max_captures=0) as watcher:
            latest = []
            for _ in range(3):
                model = nn.Linear(4, 1)
                optimizer = torch.optim.Adam(model.parameters())
                for x in torch.randn(4, 2, 4):
                    model(x).mean().backward()
                    optimizer.step()
                    latest.append(watcher.history[-1].step)
    finally:
        gc.enable()
    assert latest == list(range(12))
