"""The main features on CUDA."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import PRECISIONS, Apply, assert_same, healthy_job, overflowing_job, state_of
from torch import nn

import ampinspect
from ampinspect import Inspector
from ampinspect.nested import map_tensors


def test_cuda_is_the_default():
    with Inspector(**(job := healthy_job())):
        assert job["model"][0].weight.is_cuda


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_step_replays_and_the_model_comes_back(precision):
    job = healthy_job()
    with Inspector(**job, precision=precision) as inspector:
        assert inspector.run(4) is None and inspector.replay() == inspector.history[-1] and inspector.headroom()
    assert {tensor.device.type for tensor in job["model"].state_dict().values()} == {"cpu"}
    assert job["model"][0].weight.dtype == torch.float32


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master"])
def test_the_fix_holds(precision):
    inspector = Inspector(**overflowing_job(), precision=precision)
    assert inspector.run(8).samples == (4,)
    inspector.keep_fp32(*inspector.suggest_fix(8).modules)
    assert inspector.fp32_modules == ["0"] and inspector.run(8) is None


def test_weights_come_back_from_their_file():
    model = nn.Sequential(nn.Linear(256, 2048).requires_grad_(False), nn.Linear(2048, 2048))
    job = dict(model=model, optimizer=torch.optim.Adam(model.parameters()))
    inspector = Inspector(**job, batches=[torch.randn(4, 256)], loss_fn=lambda m, x: m(x).float().mean())
    start = state_of(job)
    inspector.run(3)
    later = state_of(job)
    inspector.compare(2)
    assert_same(state_of(job), later)
    inspector.reset()
    assert_same(state_of(job), start)


def diagnosis_of(*layers, batch, loss=lambda y: y.float().mean()):
    return Inspector(nn.Sequential(*layers), [batch], lambda m, x: loss(m(x)), init_scale=8).run(1)


def test_dropout_overflows_by_its_own_mask():
    nn.init.constant_((layer := nn.Linear(8, 8)).bias, 50_000)
    found = diagnosis_of(layer, nn.Dropout(0.5), batch=torch.zeros(8, 8))
    assert (found.module, found.cause, found.magnitude) == ("1", "overflow", pytest.approx(100_000, rel=1e-3))


def test_fused_attention_is_not_blamed_for_a_later_derivative():
    attention = Apply(lambda x: F.scaled_dot_product_attention(x, x, x, torch.ones_like(x[0, 0, :, :13]).tril().bool()))
    layers, batch = [nn.Linear(16, 16), attention], torch.randn(2, 2, 13, 16)
    assert diagnosis_of(*layers, batch=batch) is None
    found = diagnosis_of(*layers, batch=batch, loss=lambda y: (y * 0).sqrt().sum())
    assert (found.phase, found.op, found.file) == ("backward", "sqrt", __file__)


def test_a_recurrent_layer_with_lengths_and_dropout_replays():
    def loss_fn(model, batch):
        return model(nn.utils.rnn.pack_padded_sequence(*batch))[0].data.float().mean()

    model, batch = nn.LSTM(4, 8, num_layers=2, dropout=0.5), (torch.randn(5, 2, 4), torch.tensor([5, 3]))
    inspector = Inspector(model, [batch], loss_fn, torch.optim.SGD(model.parameters(), 0.1))
    assert inspector.run(3) is None and inspector.replay().loss == inspector.history[-1].loss


def test_a_packed_batch_keeps_its_sizes_on_the_host():
    batch = nn.utils.rnn.pack_sequence([torch.ones(2, 4), torch.ones(1, 4)])
    assert Inspector(nn.LSTM(4, 8), [batch], lambda model, x: model(x)[0].data.float().mean()).run(1) is None


def test_a_fused_optimizer_goes_on_from_a_checkpoint():
    def fused_job():
        return (job := healthy_job()) | dict(optimizer=torch.optim.AdamW(job["model"].parameters(), fused=True))

    with Inspector(**(job := fused_job())) as inspector:
        inspector.run(2)
    saved = {name: job[name].state_dict() for name in ("model", "optimizer")}
    job = fused_job()
    assert Inspector(**job, checkpoint=saved).run(1) is None
    assert [state["step"].item() for state in job["optimizer"].state.values()] == [3] * 6


def test_watch_names_the_failure_and_changes_nothing():
    def train(watching):
        job = overflowing_job()
        model, scaler = job["model"].cuda(), torch.amp.GradScaler(init_scale=128)
        watcher = ampinspect.watch(model, job["optimizer"], scaler) if watching else None
        for batch in map_tensors(lambda tensor: tensor.cuda(), job["batches"]):
            job["optimizer"].zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = job["loss_fn"](model, batch)
            scaler.scale(loss).backward()
            scaler.step(job["optimizer"])
            scaler.update()
        if watcher:
            watcher.close()
        return watcher, (copy.deepcopy(model.state_dict()), torch.rand(4, device="cuda"))

    (watcher, watched), (_, alone) = train(True), train(False)
    assert_same(watched, alone)
    with Inspector.from_capture(watcher.capture, overflowing_job()["model"]) as inspector:
        assert [(found.module, found.cause) for found in (watcher.diagnosis, inspector.diagnosis)] == [
            ("0", "overflow")
        ] * 2
