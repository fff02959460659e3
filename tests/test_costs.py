"""What a healthy step costs, counted and not timed."""

import contextlib
import gc
import weakref

import pytest
import torch
import transformers
from helpers import Apply, assert_same, healthy_job, inspect_case, overflowing_job, state_of
from test_watch import train

import ampinspect
from ampinspect import Inspector
from ampinspect.replay.saved_tensors import SavedTensors


@contextlib.contextmanager
def counted_reads():
    """The calls that would wait for a GPU. A generator's state, which is bytes, is on the host anyway."""
    names = []

    def counting(name, method):
        return lambda self, *args: names.extend([name] * (self.dtype != torch.uint8)) or method(self, *args)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("item", "tolist", "cpu", "equal", "nonzero", "__bool__", "__float__", "__int__"):
            patch.setattr(torch.Tensor, name, counting(name, getattr(torch.Tensor, name)))
        yield names


def with_sgd(**changes):
    """Adam reads its step counter, which is on the host, but a count cannot tell."""
    job = healthy_job(**changes)
    return job | dict(optimizer=torch.optim.SGD(job["model"].parameters(), 0.01, momentum=0.9))


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master", "bf16-mixed", "bf16-true", "fp32"])
def test_a_healthy_step_reads_once(precision):
    inspector = Inspector(**with_sgd(precision=precision, clip_norm=1))
    inspector.run(5)  # the first steps also read a sample of the updates
    with counted_reads() as reads:
        assert not inspector.step().skipped
    assert reads == ["cpu"]


def test_a_watched_backward_pass_reads_once(tmp_path):
    job = with_sgd()
    with ampinspect.watch(job["model"], job["optimizer"], out=tmp_path):
        train(job, steps=3, dtype=torch.bfloat16, scaled=False)
        with counted_reads() as reads:
            job["loss_fn"](job["model"], job["batches"][0]).backward()
            job["optimizer"].step()
    assert reads == ["cpu"]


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


def narrow_gpt2():
    words = dict(vocab_size=256, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=12, n_embd=64, n_head=4, **words))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    model.loss_type = "ForCausalLM"
    return model, Inspector(model, [torch.randint(256, (4, 16))], lambda m, x: m(x, labels=x).loss, optimizer)


def test_a_redraw_a_diagnosis_and_a_trial_read_in_batches():
    model, inspector = narrow_gpt2()
    inspector.run(3)
    with counted_reads() as redraw:
        assert inspector.headroom()
    model.transformer.h[3].mlp.c_fc.weight.data *= 100
    model.transformer.h[3].mlp.c_proj.weight.data *= 1e6
    with counted_reads() as diagnosis:
        assert inspector.run(1).cause == "overflow"
    with counted_reads() as search:
        assert inspector.suggest_fix(3).modules
    assert len(redraw) < 40 and len(diagnosis) < 100 and len(search) < 400, list(map(len, [redraw, diagnosis, search]))


@pytest.mark.parametrize(("rewind", "is_small", "copies"), [(True, False, 2), (True, True, 3), (False, True, 0)])
def test_copies_of_the_weights(rewind, is_small, copies, monkeypatch):
    monkeypatch.setattr("ampinspect.session.run._SMALL_STATE", 2**22 * is_small)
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
