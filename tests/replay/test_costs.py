"""What a healthy step costs, counted and not timed."""

import gc
import weakref

import pytest
from helpers import Apply, assert_same, healthy_job, inspect_case, overflowing_job, state_of

import ampinspect
from ampinspect import Inspector
from ampinspect.state.saved_tensors import SavedTensors


def test_an_optimizer_with_hooks_is_never_stepped_on_trust():
    job, stepped = healthy_job(init_scale=2.0**22), []
    job["optimizer"].register_step_post_hook(lambda *_: stepped.append(1))
    inspector = Inspector(**job)
    inspector.run(10)
    assert 0 < len(stepped) == sum(not record.skipped for record in inspector.history) < 10


def test_no_activation_outlives_its_use():
    seen, alive_in_backward = [], []
    job = healthy_job()

    def note(x):
        seen.append(weakref.ref(unsaved := x + 1))  # nothing needs it for backward
        x.register_hook(lambda _: alive_in_backward.append(seen[-1]() is not None))
        return unsaved

    job["model"].insert(1, Apply(note)).insert(2, Apply(lambda x: x + 1))
    Inspector(**job).run(2)
    assert alive_in_backward == [False, False]


@pytest.mark.parametrize(("rewind", "copies"), [(True, 2), (False, 0)])
def test_copies_of_the_weights(rewind, copies):
    job = healthy_job()
    inspector = Inspector(**job, rewind=rewind)
    inspector.run(5)
    gc.collect()
    held = [thing.values_of(job["model"][0].weight) for thing in gc.get_objects() if type(thing) is SavedTensors]
    assert len({values.data_ptr() for values in held if values is not None}) == copies


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master"])
def test_without_rewind_training_and_diagnosis_are_the_same(precision):
    results = []
    for rewind in (True, False):
        inspector = Inspector(**(job := overflowing_job(precision=precision, init_scale=2.0**17)), rewind=rewind)
        results.append([str(inspector.run(5)), state_of(job), inspector.suggest_fix(2).modules])
    assert_same(*results)
    with pytest.raises(ampinspect.Error, match="rewind=False"):
        inspector.reset()


def test_without_rewind_a_failed_update_gets_no_cause():
    found = inspect_case("adam_eps_pure_fp16", rewind=False).run(20)
    assert (found.cause, found.phase) == (None, "optimizer") and "rewind=True" in found.advice
