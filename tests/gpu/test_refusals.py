"""Kernels that assert, or that refuse what a replay would give them."""

import pretend_gpu
import pytest
import torch
import torch.nn.functional as F
from gpu_loops import job_with, train
from helpers import Apply, classify, overflowing_job
from refusing_jobs import ASSERTING, job_ending_in
from torch import nn

from ampinspect import Inspector


@pytest.mark.parametrize("name", ASSERTING)
def test_an_inspector_explains_a_bad_probability_and_the_gpu_lives_on(name):
    inspector = Inspector(**job_ending_in(name))
    found = inspector.run(4)
    assert (found.step, found.module, found.samples) == (2, "0", (4,)) and found.raised.startswith("RuntimeError")
    assert inspector.suggest_fix(2).modules == ("0",)


def test_so_does_an_evaluation():
    job = overflowing_job()
    x = job["batches"][2][0].cuda()
    assert Inspector(**job).evaluate(lambda model: model(x).float().softmax(-1).multinomial(1)).module == "0"


@pytest.mark.pretend_gpu
@pytest.mark.parametrize("name", ASSERTING)
def test_watch_diagnoses_just_before_the_assert(name, caplog, tmp_path):
    with pytest.raises(RuntimeError, match="device-side assert"):
        train(job_ending_in(name))
    assert "Step 2: fp16 overflow in 0" in caplog.text and "fault of its own" not in caplog.text
    pretend_gpu.revive()
    (capture,) = tmp_path.glob("ampinspect-out/capture-*")
    assert Inspector.from_capture(capture, overflowing_job()["model"]).suggest_fix().modules == ("0",)


def job_with_its_own_loss(loss):
    return job_with(lambda model: model.append(Apply(loss)), loss_fn=lambda model, batch: model(batch[0]))


@pytest.mark.parametrize("name", ["multinomial", "binary_cross_entropy"])
def test_inside_a_watched_model_an_exception_takes_its_place(name, caplog, tmp_path):
    with pytest.raises(RuntimeError, match=r"probability tensor|between 0 and 1"):
        train(job_with_its_own_loss(ASSERTING[name]))
    assert "Step 2: fp16 overflow in 0" in caplog.text and list(tmp_path.glob("ampinspect-out/capture-*"))


@pytest.mark.pretend_gpu
def test_any_other_assert_is_named_as_such(caplog):
    job = job_with_its_own_loss(lambda logits: logits[logits[:, 0].isnan() * 99].sum())
    with pytest.raises(RuntimeError, match="device-side assert"):
        train(job)
    assert "Watching ended at step 2" in caplog.text and "fault of its own" not in caplog.text


@pytest.mark.parametrize("driver", ["Inspector", "watch"])
def test_ctc_lengths_may_be_on_the_host(driver):
    def loss_fn(model, batch):
        scores = model(batch[0]).float().log_softmax(-1)[:, None]
        return F.ctc_loss(scores, batch[1][None, :2] % 2 + 1, torch.full([1], 6), torch.full([1], 2))

    job = overflowing_job(loss_fn=loss_fn)
    inspector = Inspector(**job) if driver == "Inspector" else train(job).inspect()
    assert inspector.run(4).module == "0" and inspector.headroom()
    assert inspector.suggest_fix(1).loss > 0  # the real loss, and no stand-in


def test_the_fp32_replay_survives_cudnn_flags():
    def loss_fn(model, batch):
        with torch.backends.cudnn.flags(enabled=False):  # as in every ForCTC model of transformers
            return classify(model, batch)

    assert Inspector(**overflowing_job(loss_fn=loss_fn)).run(4).fp32_fixes


def test_a_run_heals_although_a_kernel_refuses_fp32():
    def attention(x):
        if x.dtype == torch.float32:
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
        return x

    assert "Healed: 0" in str(train(job_with(lambda model: model.append(Apply(attention))), on_failure="heal"))


def test_an_audit_sees_rounding_before_dropout():
    layers = [Apply(lambda x: x + 200), nn.Dropout(0.5), Apply(lambda x: torch.where(x > 0, x - 400, 0))]
    model = nn.Sequential(nn.Linear(16, 64), *layers, nn.Linear(64, 1))
    job = model, [torch.randn(8, 16)], lambda model, x: model(x).float().square().mean()
    assert [found.module for found in Inspector(*job, precision="bf16-mixed").audit(3).findings] == ["1"]
