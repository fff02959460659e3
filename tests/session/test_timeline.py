"""Replaying a failure that the run has gone past."""

import pytest
import torch
from helpers import assert_same, losses, overflowing_job, state_of
from torch.utils.data import DataLoader

import ampinspect
from ampinspect import Inspector
from ampinspect.errors import OutOfRoom
from ampinspect.session.timeline import MOST_FAILURES, MOST_STATES


def shuffled(job):
    return job | dict(batches=DataLoader(job["batches"], batch_size=None, shuffle=True))


@pytest.mark.parametrize("options", [{}, dict(accumulate=2), dict(precision="fp16-master")], ids=str)
def test_an_earlier_failure_replays_exactly_and_training_goes_on_unchanged(options):
    results = []
    for revisits in (False, True):
        inspector, failures = Inspector(**(job := shuffled(overflowing_job(**options)))), []
        for _ in range(9):
            failures += [inspector.diagnosis] if inspector.step().failed else []
        for failure in failures * revisits:
            assert inspector.replay(failure.step).failed and inspector.diagnosis.to_dict() == failure.to_dict()
            assert inspector.suggest_fix().modules == ("0",) and inspector.headroom()[0].module == "0"
        for _ in range(6):
            inspector.step()
        results.append([str(losses(inspector)), state_of(job)])
    assert len(failures) > 1
    assert_same(*results)


def test_only_the_first_and_the_latest_states_are_kept():
    job = overflowing_job()
    inspector = Inspector(**job | dict(batches=job["batches"][2:3]))
    for _ in range(MOST_FAILURES + 2):
        inspector.step()
    failures = inspector._session.run.timeline.failures
    assert len(failures) == MOST_FAILURES and sum(bool(one.replay) for one in failures.values()) == MOST_STATES
    assert inspector.replay(0).failed and inspector.replay(MOST_FAILURES).failed
    with pytest.raises(ampinspect.Error, match=r"step 20 has not been kept.*: 0, 45"):
        inspector.replay(20)
    with pytest.raises(ampinspect.Error, match="step"):
        inspector.replay(-1)


@pytest.mark.parametrize("reason", ["no rewind", "a full disk"])
def test_without_a_state_the_failure_is_still_told(reason, monkeypatch):
    def refuse(_):
        raise OutOfRoom("full")

    monkeypatch.setattr("ampinspect.replay.state.TrainingState.offload", refuse)
    inspector = Inspector(**overflowing_job(), rewind=reason != "no rewind")
    for _ in range(4):
        inspector.step()
    assert "but step 2 failed" in repr(inspector)
    with pytest.raises(ampinspect.Error, match="has not been kept"):
        inspector.replay(2)


def test_an_interrupted_step_leaves_the_evaluation_on_show():
    job, errors = overflowing_job(), []

    def loss_fn(model, batch):
        if errors:
            raise errors.pop()
        return job["loss_fn"](model, batch)

    inspector = Inspector(**job | dict(loss_fn=loss_fn))
    found = inspector.evaluate(lambda model: model(torch.full((1, 4), 5000.0)))
    errors.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        inspector.step()
    assert inspector.replay().failed and inspector.diagnosis == found
