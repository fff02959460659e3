"""Bad arguments get an error that names the cause, and leave the model as it was."""

import functools

import pytest
import torch
from helpers import assert_same, classify, healthy_job, state_of
from torch import nn

import ampinspect
from ampinspect import Inspector


def other_optimizer():
    return torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(precision="fp17"), "Unknown precision 'fp17'.*fp16-mixed"),
        (dict(precision=16), "Unknown precision 16"),
        (dict(batches=[]), "no batches"),
        (dict(batches=None), "not a NoneType"),
        (dict(batches={"x": torch.ones(1)}), r"pass \[batch\]"),
        (dict(loss_fn="mse"), "must be a function"),
        (dict(loss_fn=nn.MSELoss()), "called with .model, batch."),
        (dict(optimizer=other_optimizer()), "another model"),
        (dict(optimizer=torch.optim.SGD), "Optimizer instance"),
        (dict(lr_scheduler=torch.optim.lr_scheduler.StepLR(other_optimizer(), 1)), "another optimizer"),
        (dict(scaler="fairsq"), "Did you mean 'fairseq'"),
        (dict(init_scale=0), "init_scale must be"),
        (dict(init_scale=float("nan")), "init_scale must be"),
        (dict(clip_norm=-1), "clip_norm must be"),
        (dict(device="cuda:99"), "Cannot use device"),
        (dict(device="gpu"), "Cannot use device"),
        (dict(checkpoint=nn.Linear(1, 1).state_dict()), "does not fit"),
        (dict(checkpoint=7), "must be a state dict"),
    ],
)
def test_bad_arguments(changes, message):
    job = healthy_job(precision="fp16-master")
    before = state_of(job)
    with pytest.raises(ampinspect.Error, match=message):
        Inspector(**job | changes)
    assert_same(state_of(job), before)


def test_bad_models():
    with pytest.raises(ampinspect.Error, match="Module, not a function"):
        Inspector(classify, [1])
    with pytest.raises(ampinspect.Error, match="no values yet"):
        Inspector(nn.Linear(1, 1, device="meta"), [1])
    with pytest.raises(ampinspect.Error, match="does not reach the lazy 1"):
        Inspector(nn.Sequential(nn.LazyLinear(1), nn.LazyLinear(1)), [torch.ones(1)], lambda model, x: model[0](x))
    model = nn.Linear(1, 1)
    with pytest.raises(ampinspect.Error, match="needs a closure"):
        Inspector(model, [1], classify, torch.optim.LBFGS(model.parameters()))


def yields_nothing(model, batch):
    return classify(model, batch)
    yield


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(loss_fn=lambda model, batch: model(batch[0])), r"scalar.*\(6, 3\).*mean"),
        (dict(loss_fn=lambda model, batch: classify(model, batch).detach()), "no gradient"),
        (dict(loss_fn=lambda model, batch: classify(model, batch).item()), "Leave out .item"),
        (dict(loss_fn=lambda model, batch: {"loss": classify(model, batch)}), "gave a dict"),
        (dict(loss_fn=lambda model, batch: nn.Linear(4, 1).half()(batch[0]).sum()), "this model's parameters"),
        (dict(loss_fn=yields_nothing), "yielded no loss"),
        (dict(loss_fn=None), "Pass loss_fn"),
        (dict(batches=iter([])), "no batches"),
        (dict(batches=[functools.reduce(lambda inner, _: [inner], range(5000), torch.ones(1))]), "at most 64 levels"),
    ],
)
def test_bad_steps(changes, message):
    job = healthy_job(precision="fp16-master")
    inspector = Inspector(**job | changes)
    before = state_of(job)
    with pytest.raises(ampinspect.Error, match=message):
        inspector.step()
    assert_same(state_of(job)[0], before[0])
    assert inspector.history == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda inspector: inspector.replay(), "no step to replay"),
        (lambda inspector: inspector.run(-1), "whole number"),
        (lambda inspector: inspector.run(2.5), "whole number"),
        (lambda inspector: inspector.suggest_fix(0), "1 or more"),
        (lambda inspector: inspector.keep_fp32("0", "44"), "No module matches '44'. Did you mean '4'"),
        (lambda inspector: inspector.keep_fp32(nn.ReLU()), "in a string"),
        (lambda inspector: inspector.release("x*"), "No module matches"),
        (lambda inspector: inspector.export("fix.yaml"), r"\.json"),
        (lambda inspector: inspector.plot("los_scale"), "Did you mean 'loss_scale'"),
        (lambda inspector: setattr(inspector, "precision", "fp8"), "Unknown precision"),
    ],
)
def test_bad_calls(call, message):
    inspector = Inspector(**healthy_job())
    with pytest.raises(ampinspect.Error, match=message):
        call(inspector)
    assert (inspector.fp32_modules, inspector.precision) == ([], "fp16-mixed")
