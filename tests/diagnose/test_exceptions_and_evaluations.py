"""Failures that end in an exception, damage that leaves no NaN, evaluations, and models beside the job."""

import itertools
import math

import numpy as np
import pytest
import torch
import transformers
from helpers import PRECISIONS, Apply, assert_same, classify, healthy_job, losses, overflowing_job, state_of
from torch import nn

import ampinspect
from ampinspect import Inspector


def checked(model, batch):
    logits = model(batch[0])
    torch.distributions.Categorical(logits=logits)
    return nn.functional.cross_entropy(logits.float(), batch[1])


@pytest.mark.parametrize("options", [{}, dict(accumulate=2), dict(rewind=False), dict(precision="fp16-master")])
def test_an_exception_is_diagnosed_as_the_nan_that_it_refuses(options):
    plain = Inspector(**overflowing_job(**options)).run(4)
    inspector = Inspector(**overflowing_job(loss_fn=checked, **options))
    found = inspector.run(4)
    assert found.raised.startswith("ValueError") and found.to_dict()["raised"] == found.raised
    assert (found.step, found.module, found.cause, found.samples) == (plain.step, "0", "overflow", (4,))
    assert inspector.headroom()[0].module == "0"
    runs = inspector.compare(2)
    assert [run[-1].failed for run in runs.values()] == [False, False, True, False] and not runs.errors


def test_step_passes_an_exception_and_keeps_nothing_of_that_step():
    job = overflowing_job(loss_fn=checked)
    job["model"].insert(1, nn.BatchNorm1d(8, affine=False))
    inspector = Inspector(**job)
    inspector.run(2)
    before = state_of(job)[0]
    assert inspector.step().failed and inspector.diagnosis.raised
    assert_same(state_of(job)[0], before)
    assert not inspector.step().failed


def test_a_sweep_takes_an_exception_for_a_failing_checkpoint():
    job = overflowing_job(loss_fn=checked)
    loud = job["model"].state_dict()
    result = Inspector(**job).sweep([{name: values / 100 for name, values in loud.items()}, loud])
    assert result.diagnosis.raised and result.diagnosis.module == "0"


@pytest.mark.parametrize("action", ["run", "suggest_fix", "compare"])
@pytest.mark.parametrize("times", [1, 2, 1000])
def test_any_other_exception_passes_untouched_even_one_that_goes_away(action, times):
    errors, calls = [], itertools.count()

    def loss_fn(model, batch):
        loss = classify(model, batch)
        in_fp16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.float16
        if (in_fp16 or times > 2) and next(calls) < times:
            errors.append(OSError("the disk is busy"))
            raise errors[-1]
        return loss

    inspector = Inspector(**healthy_job(loss_fn=loss_fn))
    with pytest.raises(OSError, match="busy") as raised:
        getattr(inspector, action)(1)
    assert raised.value in errors and not raised.value.__context__ and not hasattr(raised.value, "__notes__")
    assert inspector.diagnosis is None and inspector.history == []


def test_a_nan_elsewhere_does_not_take_the_blame_for_a_bug():
    def loss_fn(model, batch):
        return model(batch[0]) @ torch.ones(5, 5)

    job = overflowing_job(loss_fn=loss_fn)
    with pytest.raises(RuntimeError, match="shapes"):
        Inspector(**job | dict(batches=job["batches"][2:])).run(1)


def one_weight(optimizer, size, **options):
    model = nn.Sequential(nn.Linear(16, 1, bias=False))
    nn.init.constant_(model[0].weight, 1e-3)
    batches = [torch.full((1, 16), size)]
    return Inspector(model, batches, lambda model, x: model(x).float().sum(), optimizer(model.parameters()), **options)


@pytest.mark.parametrize(("precision", "size"), [("fp16-true", 2e4), ("bf16-mixed", 1e25), ("fp32", 1e25)])
def test_infinite_optimizer_state_is_a_failure(precision, size):
    found = one_weight(lambda weights: torch.optim.Adam(weights, eps=1e-4), size, precision=precision).run(3)
    assert (found.step, found.phase, found.cause, found.module) == (0, "optimizer", "overflow", "0")
    assert "0.weight's exp_avg_sq" in str(found) and found.fp32_fixes == (precision == "fp16-true")


def test_infinite_state_that_the_optimizer_came_with_is_a_failure():
    with Inspector(**(job := healthy_job())) as inspector:
        inspector.step()
    job["optimizer"].state[job["model"][0].weight]["exp_avg_sq"][0, 0] = math.inf
    assert Inspector(**job).run(1).cause == "bad_weights"


def test_a_clipping_norm_that_overflows_gets_a_warning():
    inspector = one_weight(lambda weights: torch.optim.SGD(weights, 0.1), 3e4, precision="fp16-true", clip_norm=1)
    assert inspector.run(3) is None and "Healthy" not in repr(inspector)
    assert inspector.warnings[0].kind == "swallowed_overflow" and len(set(losses(inspector))) == 1


def masked(y):
    y = y.clone()
    y[~y.isfinite()] = 0
    return y


HIDING = {
    "where": lambda y: torch.where(y.isfinite(), y, 0),
    "masked_fill": lambda y: y.masked_fill(y.isinf(), 0),
    "nan_to_num": lambda y: y.nan_to_num(0, 0, 0),
    "assignment": masked,
    "branch": lambda y: torch.zeros_like(y) if y.isinf().any() else y,
}
HARMLESS = {"saturated": lambda y: y.tanh(), "tested for NaN": lambda y: y.tanh() * (not y.isnan().any())}


@pytest.mark.parametrize("way", HIDING | HARMLESS)
def test_an_overflow_that_the_code_replaces_gets_a_warning(way):
    model = nn.Sequential(nn.Linear(1, 4).requires_grad_(False), Apply((HIDING | HARMLESS)[way]), nn.Linear(4, 1))
    model[0].weight.fill_(300)
    inspector = Inspector(model, [torch.full((2, 1), 300.0)], lambda model, x: model(x).mean(), init_scale=1)
    assert inspector.run(1) is None
    assert [w.module for w in inspector.warnings if w.kind == "swallowed_overflow"] == ["0"] * (way in HIDING)


RESULTS = {
    "tensor": lambda y: y,
    "indices": lambda y: y.argmax(-1),
    "accuracy": lambda y: {"accuracy": (y.argmax(-1) == 0).float().mean().item()},
    "exception": lambda y: torch.multinomial(y.float().softmax(-1), 1),
    "nothing": lambda y: None,
}


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master"])
@pytest.mark.parametrize("result", RESULTS)
def test_an_evaluation_is_diagnosed_toggled_and_fixed(result, precision):
    inspector = Inspector(**(job := overflowing_job(precision=precision)))
    calm, loud = job["batches"][0][0], job["batches"][2][0]
    assert inspector.evaluate(lambda model: RESULTS[result](model(calm))) is None
    assert repr(inspector).startswith("The evaluation is finite")
    found = inspector.evaluate(lambda model: RESULTS[result](model(loud)))
    assert (found.module, found.cause, found.fp32_fixes) == ("0", "overflow", True) and found is inspector.diagnosis
    assert inspector.headroom()[0].module == "0" and "overflow in 0" in inspector._repr_html_()
    assert inspector.suggest_fix().modules == ("0",)
    inspector.keep_fp32("0")
    assert not inspector.replay().failed
    inspector.release("0")
    assert inspector.replay().failed and inspector.history == []


@pytest.mark.parametrize("precision", PRECISIONS)
def test_evaluating_leaves_training_as_it_was(precision):
    def trained(between):
        inspector = Inspector(**(job := healthy_job(precision=precision)))
        for _ in range(3):
            inspector.step()
            between(inspector)
        return losses(inspector), state_of(job), job["model"].training

    def evaluate(inspector):
        assert inspector.evaluate(lambda model: (model(torch.randn(3, 4)), model.eval())[0]) is None
        assert inspector.evaluate(lambda model: model(torch.full((3, 4), torch.nan))).cause
        inspector.suggest_fix()
        inspector.compare()

    assert_same(trained(evaluate), trained(lambda _: None))


@pytest.mark.parametrize("sample", [False, True])
def test_generate(sample):
    words = dict(vocab_size=16, bos_token_id=0, eos_token_id=None, pad_token_id=0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, **words)).eval()
    model.transformer.h[1].mlp.c_fc.weight.data *= 1e4
    model.transformer.h[1].mlp.c_proj.weight.data *= 1e5
    inspector, prompt = Inspector(model, [{}]), torch.tensor([[1, 2, 3]])
    found = inspector.evaluate(lambda model: model.generate(prompt, max_new_tokens=3, do_sample=sample))
    assert (found.module, bool(found.raised)) == ("transformer.h.1.mlp.c_proj", sample)
    assert inspector.suggest_fix().modules == (found.module,)


def test_what_counts_as_damage_in_a_result():
    inspector, x = Inspector(**healthy_job()), torch.randn(3, 4)
    assert inspector.evaluate(lambda model: model(x).masked_fill(torch.eye(3).bool(), -math.inf)) is None
    assert inspector.evaluate(lambda model: (model(x).abs() + 9) * -1e4).cause == "overflow"
    assert inspector.evaluate(lambda model: [((model(x).abs() + 9) * 1e4).max().item()]).op == "mul"
    assert "no torch op" in str(inspector.evaluate(lambda model: np.float32("nan")))
    x[0, 0] = math.nan
    assert inspector.evaluate(lambda model: model(x)).cause == "bad_input"
    with pytest.raises(KeyError):
        inspector.evaluate(lambda model: {}["x"])
    with pytest.raises(ampinspect.Error, match="takes a function"):
        inspector.evaluate(x)
    assert not inspector.step().failed and not inspector.replay().failed


@pytest.mark.parametrize("precision", ["fp16-mixed", "bf16-mixed", "fp32"])
def test_a_half_model_beside_the_job_is_named_and_replayed_in_fp32(precision):
    reference = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).requires_grad_(False).half()
    weight = reference[0].weight.fill_(300)

    def loss_fn(model, x):
        with torch.autocast("cpu", enabled=False):
            target = reference(x.half())
        return (model(x / 300) - target).float().square().mean()

    inspector = Inspector(nn.Linear(8, 8), [torch.full((2, 8), 300.0)], loss_fn, precision=precision, init_scale=1)
    found = inspector.run(1)
    assert found.fp32_fixes and found.module is None and "overflow in Sequential.0" in str(found)
    fix = inspector.suggest_fix(2)  # no plain edit widens half weights
    assert fix.lines == () and "ampinspect.fp32()" in fix.advice
    inspector.keep_fp32(f"{found.file}:{found.line}")
    assert inspector.run(2) is None
    assert reference[0].weight is weight and weight.dtype == torch.float16 and not inspector.warnings
