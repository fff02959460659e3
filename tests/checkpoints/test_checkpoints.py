import argparse
import collections
import copy
import enum
import gzip
import json
import os
import pickle
import random
import shutil
import zipfile

import numpy as np
import pytest
import torch
from helpers import TESTS, assert_same, healthy_job, scripted, state_of
from safetensors.torch import save_file
from torch import nn

import ampinspect
from ampinspect import Inspector
from ampinspect.checkpoints.reading import non_finite_weights, read_checkpoint
from ampinspect.errors import no_warnings

SAMPLES = TESTS / "data" / "checkpoints"
TRUE = json.loads((SAMPLES / "true_values.json").read_text())


@pytest.mark.parametrize("name", TRUE)
def test_real_checkpoints_give_their_true_values(name):
    checkpoint, true = read_checkpoint(SAMPLES / name), TRUE[name]
    assert (checkpoint.step, checkpoint.loss_scale) == (true["last_step"], true["last_loss_scale"])
    others = true.get("non_parameter_or_duplicate_keys", [])
    parameters = [tensor for key, tensor in checkpoint.weights.items() if key not in others]
    assert sum(tensor.numel() for tensor in parameters) == true["parameter_count"]
    assert sum(tensor.double().sum() for tensor in parameters) == pytest.approx(true["weight_sum_float64"], rel=1e-12)
    everything = checkpoint.weights.values()
    assert sum(tensor.numel() for tensor in everything) == true.get("all_tensors_numel", true["parameter_count"])
    if true.get("all_tensors_sum_float64") is not None:
        assert sum(tensor.double().sum() for tensor in everything) == pytest.approx(true["all_tensors_sum_float64"])
    non_finite = [key for key, tensor in checkpoint.weights.items() if not tensor.isfinite().all()]
    assert non_finite == true.get("nonfinite_keys", [])
    assert "weights are finite" in str(checkpoint) and "weights are finite" in checkpoint._repr_html_()
    if true.get("skipped_steps"):
        assert f"only {true['last_step'] - true['skipped_steps']} updates" in str(checkpoint)


def test_broken_weights_are_named_but_masks_and_placeholders_are_not():
    weights = {"a": [1.0, torch.nan], "b": [torch.inf], "mask": [0, -torch.inf], "pos._float_tensor": [torch.nan]}
    checkpoint = read_checkpoint({name: torch.tensor(values) for name, values in weights.items()})
    assert non_finite_weights(checkpoint) == ["a", "b"] and "NaN or inf in a, b." in str(checkpoint)


def test_a_real_lightning_checkpoint_resumes():
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters())
    inspector = Inspector(
        model, [torch.ones(2, 8)], lambda model, x: model(x).mean(), optimizer, checkpoint=SAMPLES / "lightning.ckpt"
    )
    assert inspector.restored == ("weights", "optimizer state", "loss scale", "step")
    record = inspector.step()
    assert (record.step, record.scale, optimizer.state[model[0].weight]["step"]) == (60, 4096, 53)


def test_a_real_hugging_face_checkpoint_resumes(tmp_path):
    import transformers

    folder = SAMPLES / "hf_checkpoint-40"
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(folder))
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
    optimizer = torch.optim.AdamW(groups)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 40)
    batches = [dict.fromkeys(["input_ids", "labels"], torch.arange(16)[None])]
    inspector = Inspector(model, batches, None, optimizer, lr_scheduler=scheduler, checkpoint=folder)
    assert inspector.restored == ("weights", "optimizer state", "scheduler state", "loss scale", "step")
    assert model.lm_head.weight.equal(read_checkpoint(folder).weights["transformer.wte.weight"])
    assert (scheduler.last_epoch, optimizer.state[model.lm_head.weight]["step"]) == (40, 30)
    diagnosis = inspector.run(1)
    assert (diagnosis.step, diagnosis.cause) == (40, "overflow") and ".mlp" in diagnosis.module
    inspector.close()

    model.transformer.save_pretrained(tmp_path, max_shard_size="4KB")  # the base model, which lacks the prefix
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    fresh = transformers.GPT2LMHeadModel(model.config)
    assert Inspector(fresh, batches, checkpoint=tmp_path).restored == ("weights",)
    assert_same(dict(fresh.state_dict()), dict(model.state_dict()))
    max(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(ampinspect.Error, match=r"model-0000\d-of-0000\d.safetensors: No such file"):
        read_checkpoint(tmp_path)


def test_a_damaged_companion_file_does_not_stop_the_weights(tmp_path, caplog):
    job = healthy_job(init_scale=None)
    torch.save(job["model"].state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "optimizer.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "trainer_state.json").write_text('{"global_st')
    restored = Inspector(**job, checkpoint=tmp_path).restored
    assert restored == ("weights",) and "Git LFS pointer" in caplog.text
    assert (
        "cut short" in restored.left_out["step"]
        and restored.left_out["loss scale"] == "none was found in the checkpoint"
    )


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


@pytest.mark.parametrize(
    ("part", "saved", "reason"),
    [
        ("optimizer", lambda: stepped_adam(nn.Linear(1, 1)), "a group of 2 weights where this optimizer has 6"),
        ("optimizer", lambda: stepped_adam(nn.Sequential(*(nn.Linear(1, 1) for _ in range(3)))), "exp_avg is (1, 1)"),
        ("optimizer", lambda: torch.optim.SGD(healthy_job()["model"].parameters()).state_dict(), "another kind"),
        ("optimizer", lambda: {"param_groups": [7], "state": {}}, "does not fit"),
        ("scheduler", lambda: {"T_max": 9, "last_epoch": 3}, "another kind of scheduler"),
        ("scaler", lambda: {"scale": 0.0}, "must be a finite number above 0"),
    ],
)
def test_other_parts_that_do_not_fit_are_left_out_and_named(part, saved, reason, caplog):
    weights, job = {name: value + 1 for name, value in healthy_job()["model"].state_dict().items()}, scheduled_job()
    before = state_of(job)[0][1:]
    inspector = Inspector(**job, checkpoint={"model": weights, part: saved(), "step": 5})
    assert inspector.restored == ("weights", "step") and reason in repr(inspector) and reason in caplog.text
    assert_same(state_of(job)[0], [weights, *before])
    assert inspector.step().scale == 65536


class LossScaler:
    cur_scale = None


def as_fairseq(weights, adam, folder):
    moments = {
        key: torch.cat([one[key].flatten() for one in adam["state"].values()]) for key in ("exp_avg", "exp_avg_sq")
    }
    group = {key: adam["param_groups"][0][key] for key in ("lr", "betas", "eps", "weight_decay")} | {"params": [0]}
    flat = {"state": {0: {"step": 3, **moments}}, "param_groups": [group]}
    saved = {"model": weights, "optimizer_history": [{"num_updates": 3}], "args": argparse.Namespace()}
    torch.save(saved | {"last_optimizer_state": flat | {"loss_scale": 64}}, folder / "crash.pt")
    return flat


def as_deepspeed(weights, adam, folder):
    optimizer = {"cur_scale": 64, "optimizer_state_dict": as_fairseq(weights, adam, folder)}
    (folder / "global_step3").mkdir()
    (folder / "latest").write_text("global_step3")
    saved = {"module": weights, "optimizer": optimizer, "lr_scheduler": None, "global_steps": 3, "mp_world_size": 1}
    torch.save(saved, folder / "global_step3" / "mp_rank_00_model_states.pt")


def as_lightning(weights, adam, folder):
    weights = {f"net.{name}": value for name, value in weights.items()} | {"criterion.weight": torch.ones(3)}
    saved = {"state_dict": weights, "optimizer_states": [adam], "native_amp_scaling_state": {"scale": 64.0}}
    torch.save(saved | {"global_step": 3}, folder / "last.ckpt")


def as_apex(weights, adam, folder):
    saved = {"model": weights, "optimizer": adam, "amp": {"loss_scaler0": {"loss_scale": 64.0}}, "iter": np.int64(3)}
    torch.save(saved, folder / "last.pth", _use_new_zipfile_serialization=False)


def as_distributed(weights, adam, folder):
    import torch.distributed.checkpoint as dcp

    names = [name for name, _ in healthy_job()["model"].named_parameters()]
    state = {names[number]: moments for number, moments in adam["state"].items()}
    optimizer = {"state": state, "param_groups": [adam["param_groups"][0] | {"params": names[::-1]}]}
    with no_warnings():
        dcp.save(
            {"app": {"model": weights, "optim": optimizer, "scaler": {"scale": 64.0}}, "step": 3}, checkpoint_id=folder
        )


@pytest.mark.parametrize("save", [as_fairseq, as_deepspeed, as_lightning, as_apex, as_distributed])
def test_every_layout_resumes_exactly(save, tmp_path):
    def job():
        return scheduled_job() | dict(lr_scheduler=None)

    whole, first = Inspector(**job() | dict(init_scale=64)), job()
    whole.run(6)
    Inspector(**first | dict(init_scale=64)).run(3)
    save(first["model"].state_dict(), first["optimizer"].state_dict(), tmp_path)
    for checkpoint in (tmp_path, read_checkpoint(tmp_path)):
        resumed = Inspector(**job(), checkpoint=checkpoint)
        assert resumed.restored == ("weights", "optimizer state", "loss scale", "step")
        resumed.run(3)
        assert resumed.history == whole.history[3:]


def test_deepspeed_zero(tmp_path):
    job, scaler = healthy_job(init_scale=None), LossScaler()
    scaler.cur_scale = 512.0
    saved = {"module": job["model"].state_dict(), "optimizer": None, "global_steps": 9}
    torch.save(saved, states := tmp_path / "mp_rank_00_model_states.pt")
    torch.save(
        {"optimizer_state_dict": {"loss_scaler": scaler}}, tmp_path / "zero_pp_rank_0_mp_rank_00_optim_states.pt"
    )
    inspector = Inspector(**job, checkpoint=states)
    assert inspector.step().scale == 512 and "in slices" in inspector.restored.left_out["optimizer state"]

    torch.save(saved | {"mp_world_size": 2}, states)
    with pytest.raises(ampinspect.Error, match="split over several GPUs"):
        read_checkpoint(tmp_path)
    states.rename(tmp_path / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    with pytest.raises(ampinspect.Error, match=r"zero_to_fp32\.py"):
        read_checkpoint(tmp_path)


def test_a_real_checkpoint_of_two_fsdp_ranks(tmp_path):
    whole = torch.load(SAMPLES / "fsdp_two_ranks_whole.pt", weights_only=True)
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1))
    optimizer = torch.optim.Adam(model.parameters())
    inspector = Inspector(model, [1], None, optimizer, checkpoint=SAMPLES / "fsdp_two_ranks")
    assert inspector.restored == ("weights", "optimizer state", "step")
    assert_same(dict(model.state_dict()), whole["weights"])
    assert_same([optimizer.state[weight]["exp_avg"] for weight in model.parameters()], whole["exp_avg"])

    for name, message in [("__1_0.distcp", "__1_0.distcp: No such file"), (".metadata", "hidden file")]:
        shutil.copytree(SAMPLES / "fsdp_two_ranks", tmp_path / name, ignore=shutil.ignore_patterns(name))
        with pytest.raises(ampinspect.Error, match=message):
            read_checkpoint(os.fspath(tmp_path / name))


def test_opennmt_safetensors(tmp_path):
    torch.save({"vocab": {}, "opt": argparse.Namespace(), "optim": {"training_step": 8}}, tmp_path / "m_step_7.pt")
    save_file({"generator.weight": torch.ones(2)}, tmp_path / "m_step_7.safetensors")
    checkpoint = read_checkpoint(tmp_path)
    assert (list(checkpoint.weights), checkpoint.step) == (["generator.weight"], 7)


def test_prefixes_and_ties_are_not_guessed():
    weights = nn.Linear(2, 2).state_dict()
    twins = {f"{role}.{name}": value for role in ("student", "teacher") for name, value in weights.items()}
    with pytest.raises(ampinspect.Error, match=r"several models that fit, under student\., teacher\."):
        Inspector(nn.Linear(2, 2), [1], checkpoint=twins)
    layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(3, 3)).state_dict()
    with pytest.raises(ampinspect.Error, match="does not fit"):
        Inspector(nn.Linear(2, 2), [1], checkpoint=layers)
    tied = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    untied = copy.deepcopy(tied.state_dict())
    tied[1].weight = tied[0].weight
    with pytest.raises(ampinspect.Error, match="Tied to another weight"):
        Inspector(tied, [1], checkpoint=untied)


def test_weight_normalisation_in_its_older_form():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2, bias=False)))
    Inspector(model, [1], checkpoint={"0.weight_g": torch.full((2, 1), 3.0), "0.weight_v": torch.eye(2)})
    assert model[0].weight.equal(3 * torch.eye(2))


def test_buffers_that_come_and_go_are_no_mismatch():
    model = nn.BatchNorm1d(2)
    model.register_buffer("position_ids", torch.arange(2), persistent=False)
    saved = model.state_dict() | {"position_ids": torch.arange(2), "embed._float_tensor": torch.tensor([torch.nan])}
    del saved["num_batches_tracked"]
    assert Inspector(model, [1], checkpoint=saved).restored == ("weights",)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_are_read_as_torch_reads_them(zipped, protocol, tmp_path):
    base, tagged = torch.randn(4, 6), torch.ones(2)
    tagged.note = "an attribute"
    dtypes = [torch.bool, torch.uint8, torch.half, torch.bfloat16, torch.double, torch.long, torch.cfloat]
    weights = {str(dtype): (base * 9).abs().to(dtype)[0, :3] for dtype in dtypes}
    weights |= dict(view=base[1:, ::2].T, parameter=nn.Parameter(base), empty=torch.ones(0, 3), scalar=base[2, 2])
    weights |= dict(sparse=base.relu().to_sparse(), tagged=tagged, conj=torch.randn(2, dtype=torch.cfloat).conj())
    weights |= {"fp8": base.to(torch.float8_e5m2)} if zipped else {}
    torch.save(weights, tmp_path / "w", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    checkpoint = read_checkpoint(tmp_path / "w")
    (tmp_path / "w").write_bytes(b"")  # the result does not depend on the file
    assert_same(checkpoint.weights, {name: tensor.detach() for name, tensor in weights.items()})


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_pickled_model_gives_its_weights(zipped, tmp_path):
    model = healthy_job()["model"]
    for saved in (model, {"model": model}):
        torch.save(saved, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
        assert_same(read_checkpoint(tmp_path / "model.pt").weights, dict(model.state_dict()))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class Meters(collections.OrderedDict):
    pass


class Names(list):
    pass


class Slotted:
    __slots__ = ("value",)


Stage = enum.Enum("Stage", "ONE")
Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_unknown_classes_neither_run_nor_stop_the_weights(zipped, protocol, tmp_path):
    job, slotted = healthy_job(), Slotted()
    slotted.value = slotted
    extras = [MakesAFolder(tmp_path / "ran"), Meters(a=1), Names([1, 2]), Names([1]), slotted, Stage.ONE, Pair(1, 2)]
    extras += [np.ones(3), tmp_path, collections.defaultdict(list, a=[]), collections.deque([1]), {Stage.ONE}, len]
    adam = stepped_adam(job["model"])
    adam["param_groups"][0]["betas"] = Names([0.5, 0.5])
    saved = {"extras": extras, "model": job["model"].state_dict(), "optimizer": adam, "step": 4}
    torch.save(saved, tmp_path / "last.pt", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    fresh = healthy_job()
    inspector = Inspector(**fresh, checkpoint=read_checkpoint(tmp_path / "last.pt"))
    assert_same(fresh["model"].state_dict(), job["model"].state_dict())
    assert inspector.step().step == 4 and not (tmp_path / "ran").exists()


def test_a_distributed_checkpoints_metadata_runs_no_code(tmp_path):
    shutil.copytree(SAMPLES / "fsdp_two_ranks", folder := tmp_path / "copy")
    index = pickle.loads((folder / ".metadata").read_bytes())
    index.storage_meta = MakesAFolder(tmp_path / "ran")
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    assert len(read_checkpoint(folder).weights) == 4 and not (tmp_path / "ran").exists()


def test_files_that_are_something_else(tmp_path):
    with zipfile.ZipFile(tmp_path / "upload.zip", "w") as archive:
        archive.write(SAMPLES / "lightning.ckpt", "lightning.ckpt")
    (tmp_path / "last.pt.gz").write_bytes(gzip.compress((SAMPLES / "lightning.ckpt").read_bytes()))
    torch.save([1, 2], tmp_path / "list.pt")
    torch.save([3], tmp_path / "other.pt")
    (tmp_path / "empty").mkdir()
    messages = {
        "upload.zip": "Unpack it",
        "last.pt.gz": "Unpack it",
        "list.pt": "holds a list",
        "empty": "no checkpoint",
    }
    for name, message in (messages | {"": "several checkpoints"}).items():
        with pytest.raises(ampinspect.Error, match=message):
            read_checkpoint(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_archive_is_refused(tmp_path):
    scripted(nn.Linear(1, 1)).save(tmp_path / "script.pt")
    with pytest.raises(ampinspect.Error, match="TorchScript"):
        read_checkpoint(tmp_path / "script.pt")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_mangled_file_loads_or_gets_our_error(zipped, tmp_path):
    job, rng, refused = healthy_job(), random.Random(0), 0
    saved = {"model": job["model"].state_dict(), "optimizer": stepped_adam(job["model"]), "step": 3}
    torch.save(saved, tmp_path / "good.pt", _use_new_zipfile_serialization=zipped)
    for attempt in range(100):
        data = bytearray((tmp_path / "good.pt").read_bytes())
        data[rng.randrange(len(data))] = rng.randrange(256)
        (path := tmp_path / f"{attempt}.pt").write_bytes(data if attempt % 5 else data[: rng.randrange(len(data))])
        try:
            assert "A checkpoint" in str(read_checkpoint(path)) and attempt % 5
        except ampinspect.Error:
            refused += 1
    assert 20 < refused < 100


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
