"""Where CUDA or a library differs from a plain CPU run, the answer must not."""

import ctypes
import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cuda_stand_ins import cuda_kernels
from helpers import JOBS, Apply, assert_expected, healthy_job, inspect_case, overflowing_job
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from usual_loop import train

import ampinspect
from ampinspect import Inspector
from ampinspect.replay.job import Job
from ampinspect.replay.step import attempt
from ampinspect.trace.calls import wide_attention
from ampinspect.trace.indices import IndexGuard

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
KERNELS = ("BatchNorm", "batch_norm", "scaled_dot_product", "Transformer", "Multihead")


def diagnosis_of(*layers, batch, loss=lambda y: y.float().mean(), **options):
    return Inspector(nn.Sequential(*layers), [batch], lambda model, x: loss(model(x)), **options).run(1)


def filled(value, size=4):
    layer = nn.Linear(size, size)
    nn.init.zeros_(layer.weight)
    nn.init.constant_(layer.bias, value)
    return layer


@pytest.mark.parametrize(
    "name", [name for name, job in JOBS.items() if any(map(inspect.getsource(job).count, KERNELS))]
)
def test_the_cases_get_the_same_answer_from_cudas_kernels(name):
    with cuda_kernels():
        found = inspect_case(name).run(JOBS[name].STEPS)
    assert_expected(found, JOBS[name]) if JOBS[name].EXPECT else None
    assert (found is None) == (JOBS[name].EXPECT is None)


def test_a_random_op_that_cannot_be_rerun_is_measured_in_fp32():
    found = diagnosis_of(filled(60_000), Apply(lambda x: torch.normal(x, 20_000.0)), batch=torch.ones(8, 4))
    assert (found.module, found.cause, found.fp32_fixes) == ("1", "overflow", True) and found.magnitude > 65_504


def attend(x, masked=True):
    mask = torch.ones(x.shape[-2], x.shape[-2], dtype=torch.bool).tril() if masked else None
    return F.scaled_dot_product_attention(x, x, x, mask)


def test_attentions_padded_logsumexp_is_no_damage():
    model, batch = nn.Sequential(nn.Linear(8, 8), Apply(attend)), torch.randn(2, 2, 13, 8)
    with cuda_kernels():
        inspector = Inspector(model, [batch], lambda model, x: model(x).float().mean(), init_scale=8)
        assert inspector.run(1) is None and all(math.isfinite(row.max_abs) for row in inspector.headroom())
        assert diagnosis_of(model, batch=batch, loss=lambda y: (y * 0).sqrt().sum()).op == "sqrt"


@pytest.mark.parametrize("masked", [False, True])
def test_attentions_backward_is_rerun_without_fp64_and_with_its_strides(masked):
    layers, batch = [nn.Linear(8, 8), Apply(lambda x: attend(4 * x, masked))], torch.randn(2, 2, 13, 8)
    with cuda_kernels():
        found = diagnosis_of(
            *layers, batch=batch, loss=lambda y: 6e4 * y.float().sum(), scaler="deepspeed", init_scale=1
        )
    assert (found.phase, found.cause) == ("backward", "overflow") and "attention" in found.op


@pytest.mark.parametrize("masking", ["bias", "causal", "none"])
def test_attention_in_fp32_equals_torchs(masking, monkeypatch):
    monkeypatch.setattr("ampinspect.trace.calls._MOST_WEIGHTS", 100)
    query, key, value = (torch.randn(2, *shape, requires_grad=True) for shape in [(4, 5, 8), (4, 7, 8), (4, 7, 3)])
    bias = torch.randn(2, 1, 5, 7).index_fill(2, torch.tensor([1]), -math.inf) if masking == "bias" else None
    output = F.scaled_dot_product_attention(query, key, value, bias, is_causal=masking == "causal", scale=0.3)
    output.backward(gradient := torch.randn_like(output))
    given = dict(query=query, key=key, value=value, attn_bias=bias, is_causal=masking == "causal", scale=0.3)
    with torch.no_grad():
        ours = wide_attention("scaled_dot_product_cudnn_attention", given)
        ours += wide_attention("scaled_dot_product_cudnn_attention_backward", given | dict(grad_out=gradient))
    torch.testing.assert_close(ours, [output, query.grad, key.grad, value.grad])


def test_cudnns_write_to_the_running_statistics_is_traced():
    with cuda_kernels():
        found = diagnosis_of(nn.BatchNorm1d(2), batch=torch.tensor([[3e38, 0], [-3e38, 1]]), precision="fp32")
    assert (found.module, found.phase, found.op) == ("0", "forward", "cudnn_batch_norm")


def raw(tensor):
    return np.frombuffer((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), np.float16)


class Squared(torch.autograd.Function):
    """Writes as a Triton kernel does: past the dispatcher."""

    @staticmethod
    def forward(ctx, x, in_place, backward_gain):
        out, ctx.gain = x.clone() if in_place else torch.empty_like(x), backward_gain
        with np.errstate(all="ignore"):
            raw(out)[:] = raw(x) ** 2
        return out

    @staticmethod
    def backward(ctx, gradient):
        out = torch.empty_like(gradient := gradient.contiguous())
        with np.errstate(all="ignore"):
            raw(out)[:] = raw(gradient) * ctx.gain
        return out, None, None


def fused(in_place=False, gain=1.0):
    return Apply(lambda x: Squared.apply(x, in_place, gain) if x.dtype == torch.float16 else x * x)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_custom_kernel_is_named_and_measured_in_fp32(in_place):
    found = diagnosis_of(filled(300), fused(in_place), nn.Linear(4, 4), batch=torch.ones(2, 4))
    assert (found.module, found.op, found.cause, found.magnitude) == ("1", "custom kernel", "overflow", 90_000)


def test_a_custom_kernel_that_passes_an_infinity_on_is_not_blamed():
    found = diagnosis_of(filled(300), Apply(lambda x: x * x), fused(), batch=torch.ones(2, 4))
    assert (found.module, found.op, found.cause) == ("1", "mul", "overflow")


def test_a_custom_kernels_nan_gets_no_cause():
    found = diagnosis_of(filled(1), fused(gain=math.nan), batch=torch.ones(2, 4))
    assert (found.module, found.phase, found.cause) == ("1", "backward", None) and "custom kernel" in str(found)


def test_memory_that_a_product_ignores_is_not_blamed():
    def scores(x):
        return torch.baddbmm(torch.full_like(x, math.nan), x, x, beta=0)

    found = diagnosis_of(filled(300), Apply(scores), batch=torch.ones(2, 4, 4))
    assert (found.op, found.cause) == ("baddbmm", "overflow")


class Refusing(TorchDispatchMode):
    def __init__(self, refuses, error):
        super().__init__()
        self.refuses, self.error = refuses, error

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and self.refuses(result):
            raise self.error
        return result


def test_nothing_needs_fp64():
    with Refusing(lambda tensor: tensor.dtype == torch.float64, TypeError("MPS has no float64")):
        assert Inspector(**overflowing_job()).run(3).cause == "overflow"
        with ampinspect.watch((job := healthy_job())["model"], job["optimizer"]) as watcher:
            train(job, steps=3, scaled=False)
    assert len(watcher.history) == 3


class Cramped(nn.Module):
    """Runs out of memory when `when()` says so."""

    def __init__(self, inner, when, error=torch.OutOfMemoryError):
        super().__init__()
        self.weight, self.bias, self.when, self.error = inner.weight, inner.bias, when, error

    def forward(self, x):
        if self.when():
            raise self.error("CUDA error: out of memory")
        return F.linear(x, self.weight, self.bias)


def in_fp32():
    return not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError, MemoryError])
def test_no_memory_for_fp32_is_said_and_is_no_verdict(error):
    job = overflowing_job()
    job["model"][0] = Cramped(job["model"][0], in_fp32, error)
    found = (inspector := Inspector(**job)).run(3)
    assert (found.cause, found.fp32_fixes) == ("overflow", None) and "not enough memory" in str(found)
    assert "not enough memory to try 0" in (fix := inspector.suggest_fix(2)).advice and "None of" not in fix.advice


def test_without_memory_for_fp32_an_op_is_not_called_undefined():
    found = diagnosis_of(Cramped(filled(0), in_fp32), Apply(lambda x: x / x), batch=torch.ones(2, 4))
    assert (found.cause, found.op) == (None, "div") and "Free some memory" in found.advice


def test_no_memory_for_the_trace_is_said():
    job = overflowing_job()
    job["model"][0] = Cramped(job["model"][0], torch._C._len_torch_dispatch_stack)
    found = Inspector(**job).run(3)
    assert (found.step, found.cause) == (2, None) and "not enough memory to trace" in str(found)


def test_watch_does_not_take_a_lack_of_memory_for_back_off(caplog):
    job = healthy_job()
    job["model"][0] = Cramped(job["model"][0], ampinspect.replay.step.stepping)
    job["model"][0].weight.register_hook(lambda gradient: gradient * math.inf)
    with ampinspect.watch(job["model"], job["optimizer"]) as watcher:
        train(job, steps=6)
    assert caplog.text.count("may be more than back-off") == 1 and watcher.diagnosis is None
    assert "out of memory" in str(watcher) and "without a failure" not in str(watcher)


class Quantised(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.compute_dtype = torch.float16

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return F.linear(*(t.to(self.compute_dtype) for t in (x, self.weight, self.bias))).to(x.dtype)


@pytest.mark.parametrize("precision", ["fp16-mixed", "bf16-mixed", "fp32"])
def test_a_layer_with_its_own_compute_dtype(precision):
    nn.init.constant_((layer := Quantised()).weight, 100)
    found = diagnosis_of(layer, batch=torch.full((2, 4), 300.0), precision=precision)
    assert (found.cause, found.fp32_fixes) == ("overflow", True) and "compute_dtype" in found.advice
    assert layer.compute_dtype == torch.float16


@pytest.mark.parametrize("matmul", ["highest", "high", "medium"])
def test_the_fp32_replay_has_no_tf32_and_its_switches_stay_readable(matmul):
    def switches():
        with torch.backends.cudnn.flags(enabled=False):  # it reads an older switch, which raises if a newer one differs
            pass
        return (
            torch.get_float32_matmul_precision(),
            torch.backends.cuda.matmul.allow_tf32,
            torch.backends.cudnn.allow_tf32,
        )

    job, seen = overflowing_job(), set()
    job["model"].register_forward_pre_hook(lambda *_: seen.add((in_fp32(), switches())))
    torch.set_float32_matmul_precision(matmul)
    try:
        before = switches()
        assert Inspector(**job).run(3).fp32_fixes
        assert seen == {(False, before), (True, ("highest", False, False))} and switches() == before
    finally:
        torch.set_float32_matmul_precision("highest")


INDEXING = {
    "index": lambda x, i: x[:, i],
    "after a mask": lambda x, i: x[None][torch.tensor([True]), :, i[:1]],
    "put": lambda x, i: x.index_put((i,), x[0]),
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(1, i[None]),
    "select": lambda x, i: x.index_select(-1, i),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "target": lambda x, i: F.cross_entropy(x, torch.cat([i, torch.tensor([-100])])),
}


@pytest.mark.parametrize("name", INDEXING)
def test_a_bad_index_never_reaches_a_kernel(name):
    job = Job(nn.Linear(3, 3), lambda model, i: INDEXING[name](model.weight, i).sum())
    assert attempt(job, [good := torch.tensor([2, 0])], probe=IndexGuard()).loss == attempt(job, [good]).loss
    with pytest.raises(IndexError, match=r"^an index is out of range$"):
        attempt(job, [torch.tensor([3, 0])], probe=IndexGuard())
