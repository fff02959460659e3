"""How often the host waits for the device, counted by the pretend GPUs."""

from unittest import mock

import pretend_gpu
import pytest
import torch
import transformers
from gpu_loops import train
from helpers import assert_same, healthy_job, state_of
from pretend_gpu import counting
from torch import nn

import ampinspect
from ampinspect import Inspector
from ampinspect.nested import map_tensors
from ampinspect.session.detail import FIRST_STEPS
from ampinspect.session.training import train_step

pytestmark = pytest.mark.pretend_gpu


def test_the_pretend_gpus_refuse_and_count_as_real_ones_do():
    x = torch.ones(4, device="cuda")
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(4, device=other)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with counting() as counted:
        assert (x * torch.tensor(2.0)).sum().item() == 8 and x.tolist() == [1] * 4
    assert (counted.syncs, counted.to_host) == (2, 16)
    with pytest.raises(torch.OutOfMemoryError), counting(room=8):
        x.clone()
    for doomed in (lambda: (x * torch.nan).multinomial(1), x.sum):
        with pytest.raises(RuntimeError, match="device-side assert"):
            doomed()
    pretend_gpu.revive()
    assert x.sum() == 4


def job_on_the_gpu(**changes):
    job = healthy_job(**changes)
    return job | dict(batches=map_tensors(torch.Tensor.cuda, job["batches"]))


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master", "bf16-mixed", "bf16-true", "fp32"])
def test_a_healthy_step_waits_once_and_moves_no_weights(precision):
    inspector = Inspector(**job_on_the_gpu(precision=precision, clip_norm=1))
    inspector.run(5)  # the first steps also read a sample of the updates
    with counting() as counted:
        assert not inspector.step().skipped
    assert counted.syncs == 1 and counted.to_host < 1000 and counted.to_device == 0


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp32"])
def test_so_does_a_step_that_nobody_sees(precision):
    inspector = Inspector(**job_on_the_gpu(precision=precision))
    inspector.run(FIRST_STEPS + 1)
    with counting() as counted:
        train_step(inspector._session.run, hold_failure=True, is_shown=False)
    assert counted.syncs == 1 and not inspector._session.run.outcome.stats.peaks["weight"]


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master"])
def test_an_update_that_did_not_wait_is_undone_if_the_gradients_overflowed(precision):
    def trained(checks_first):
        job = job_on_the_gpu(precision=precision, clip_norm=0.1)
        job["lr_scheduler"] = torch.optim.lr_scheduler.StepLR(job["optimizer"], 2, 0.5)
        if checks_first:
            job["optimizer"].register_step_post_hook(lambda *_: None)
        del job["init_scale"]
        inspector = Inspector(**job, scaler=torch.amp.GradScaler(init_scale=2.0**18, growth_interval=2))
        assert inspector.run(FIRST_STEPS + 8) is None
        assert {record.skipped for record in inspector.history[FIRST_STEPS:]} == {True, False}
        return list(map(str, inspector.history)), state_of(job)

    assert_same(trained(checks_first=False), trained(checks_first=True))


def test_the_state_is_copied_with_one_kernel_for_each_device_and_dtype():
    inspector = Inspector(**job_on_the_gpu())
    inspector.run(5)
    with mock.patch("torch._foreach_copy_", wraps=torch._foreach_copy_) as copy:
        inspector.step()
    kinds = [{(one.device, one.dtype) for one in call.args[0]} for call in copy.call_args_list]
    assert kinds and all(len(found) == 1 for found in kinds)


def test_a_watched_backward_pass_waits_once():
    job = job_on_the_gpu()
    model = job["model"].cuda()
    with ampinspect.watch(model, job["optimizer"]):
        for _ in range(4):
            with counting() as counted:
                job["loss_fn"](model, job["batches"][0]).backward()
                job["optimizer"].step()
    assert counted.syncs == 1


def test_nothing_waits_while_a_cuda_graph_is_captured():
    job = job_on_the_gpu()
    model, other = job["model"].cuda(), nn.Linear(3, 2**19).cuda()  # too large for the tape
    with ampinspect.watch() as watcher:
        train(job, watch=False)
        with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True), counting() as counted:
            loss = other(model(job["batches"][0][0])).sum()
            loss.backward(torch.ones_like(loss))
            job["optimizer"].step()
    assert counted.syncs == 0
    assert "CUDA graph" in str(watcher) and "without a failure" not in str(watcher)


def test_a_redraw_a_diagnosis_and_a_trial_read_in_batches():
    words = dict(vocab_size=256, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=12, n_embd=64, n_head=4, **words))
    model.loss_type = "ForCausalLM"
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    inspector = Inspector(model, [torch.randint(256, (4, 16)).cuda()], lambda m, x: m(x, labels=x).loss, optimizer)
    inspector.run(3)
    with counting() as redraw:
        assert inspector.headroom()
    model.transformer.h[3].mlp.c_fc.weight.data *= 100
    model.transformer.h[3].mlp.c_proj.weight.data *= 1e6
    with counting() as diagnosis:
        assert inspector.run(1).cause == "overflow"
    with counting() as search:
        assert inspector.suggest_fix(3).modules
    waits = redraw.syncs, diagnosis.syncs, search.syncs
    assert waits[0] < 40 and waits[1] < 100 and waits[2] < 400, waits
