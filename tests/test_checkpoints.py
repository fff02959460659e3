import copy
import os

import pytest
import torch
from helpers import assert_same, healthy_job, state_of
from safetensors.torch import save_file
from torch import nn

import ampinspect
from ampinspect import Inspector


def scheduled_job():
    job = healthy_job(init_scale=None)
    job["model"][3].p = 0
    return job | dict(lr_scheduler=torch.optim.lr_scheduler.StepLR(job["optimizer"], 2, 0.5))


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master", "bf16-true"])
@pytest.mark.parametrize("suffix", ["", "_state_dict"])
def test_a_run_resumes_exactly(precision, suffix, tmp_path):
    whole = Inspector(
        **scheduled_job(), precision=precision, scaler=torch.amp.GradScaler("cpu", 64.0, growth_interval=2)
    )
    whole.run(7)

    job, scaler = scheduled_job(), torch.amp.GradScaler("cpu", 64.0, growth_interval=2)
    with Inspector(**job, precision=precision, scaler=scaler) as first:
        first.run(3)
    parts = dict(model=job["model"], optimizer=job["optimizer"], scheduler=job["lr_scheduler"], scaler=scaler)
    torch.save({name + suffix: part.state_dict() for name, part in parts.items()} | {"step": 3}, tmp_path / "last.pt")

    resumed = Inspector(**scheduled_job(), precision=precision, checkpoint=tmp_path / "last.pt")
    assert resumed.restored == ("weights", "optimizer state", "scheduler state", "loss scale", "step")
    for _ in range(2):
        resumed.run(4)
        assert resumed.history == whole.history[3:]
        resumed.reset()


@pytest.mark.parametrize("form", ["dict", "pt", "safetensors", "prefixed", "nested"])
def test_state_dicts_load_in_any_form(form, tmp_path):
    weights = {name: value + 1 for name, value in healthy_job()["model"].state_dict().items()}
    torch.save(weights, tmp_path / "w.pt")
    save_file(weights, tmp_path / "w.safetensors")
    checkpoint = {
        "dict": weights,
        "prefixed": {f"module._orig_mod.{name}": value for name, value in weights.items()},
        "nested": {"state_dict": weights, "epoch": 3},
    }.get(form, str(tmp_path / f"w.{form}"))
    job = healthy_job()
    inspector = Inspector(**job, checkpoint=checkpoint)
    assert_same(dict(job["model"].state_dict()), weights)
    assert (inspector.restored, inspector.step().step) == (("weights",), 0)


def test_training_does_not_write_into_the_checkpoint():
    job = healthy_job()
    Inspector(**job).run(1)
    checkpoint = dict(model=job["model"].state_dict(), optimizer=job["optimizer"].state_dict())
    before = copy.deepcopy(checkpoint)
    Inspector(**healthy_job(), checkpoint=checkpoint).run(2)
    assert_same(checkpoint, before)


def test_one_copy_of_tied_weights_is_enough():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    Inspector(model, [1], checkpoint={"0.weight": torch.eye(2)})
    assert model[1].weight is model[0].weight and model[1].weight.equal(torch.eye(2))


def test_init_scale_overrides_the_checkpoints():
    checkpoint = dict(model=healthy_job()["model"].state_dict(), scaler={"scale": 4.0})
    assert Inspector(**healthy_job(init_scale=32), checkpoint=checkpoint).step().scale == 32
    assert Inspector(**healthy_job(init_scale=None), checkpoint=checkpoint).step().scale == 4


def stepped_adam(model):
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["model"].pop("4.bias"), "Missing: 4.bias"),
        (lambda saved: saved["model"].update(extra=torch.ones(1)), "Not in the model: extra"),
        (lambda saved: saved["model"].update({"4.bias": torch.ones(9)}), r"4.bias is \(9,\) and should be \(3,\)"),
        (lambda saved: saved.update(optimizer=stepped_adam(nn.Linear(1, 1))), "optimizer state cannot be used"),
        (
            lambda saved: saved.update(optimizer=stepped_adam(nn.Sequential(*(nn.Linear(1, 1) for _ in range(3))))),
            "exp_avg",
        ),
        (lambda saved: saved.update(scaler={"scale": 0.0}), "loss scale cannot be used"),
        (lambda saved: saved.update(ema=saved.pop("model")), "Its keys are: ema"),
    ],
)
def test_a_checkpoint_that_does_not_fit_loads_nothing(spoil, message):
    saved = dict(model={name: value + 1 for name, value in healthy_job()["model"].state_dict().items()})
    spoil(saved)
    job = healthy_job()
    job["model"].bfloat16()
    before = state_of(job)
    with pytest.raises(ampinspect.Error, match=message):
        Inspector(**job, checkpoint=saved, precision="fp16-master")
    assert_same(state_of(job), before)


def test_opening_a_checkpoint_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    job = healthy_job()
    torch.save({"model": job["model"].state_dict(), "extra": MakesAFolder()}, tmp_path / "last.pt")
    with pytest.raises(ampinspect.Error, match="could run code"):
        Inspector(**job, checkpoint=tmp_path / "last.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["last.pt", "last.safetensors"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"hello, world", "not a checkpoint"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_damaged_files(name, damage, message, tmp_path):
    job, path = healthy_job(), tmp_path / name
    with pytest.raises(ampinspect.Error, match="No such file"):
        Inspector(**job, checkpoint=path)
    (torch.save if name.endswith(".pt") else save_file)(job["model"].state_dict(), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ampinspect.Error, match=message):
        Inspector(**job, checkpoint=path)
