"""Kernels that even the pretend GPUs lack, imitated on a CPU from torch's source."""

import contextlib
import math
from unittest import mock

import torch
import torch.nn.functional as F

aten = torch.ops.aten


@contextlib.contextmanager
def cpu_kernels(**kernels):
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CPU")
        yield


@contextlib.contextmanager
def cudnn_batch_norm():
    """Its momentum has another name, and its schema hides the writes to the running statistics."""
    usual = F.batch_norm

    def forward(*arguments):
        return *aten.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)

    def backward(x, gradient, *statistics_and_eps):
        *statistics, eps, _ = statistics_and_eps
        return aten.native_batch_norm_backward(gradient, x, *statistics, True, eps, [True] * 3)

    def batch_norm(x, mean, var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
        if not training or weight is None or weight.dtype != torch.float32:
            return usual(x, mean, var, weight, bias, training, momentum, eps)
        return torch.cudnn_batch_norm(x, weight, bias, mean, var, True, momentum, eps)[0]

    kernels = cpu_kernels(cudnn_batch_norm=forward, cudnn_batch_norm_backward=backward)
    with kernels, mock.patch.object(F, "batch_norm", batch_norm):
        yield


def _as_cutlass_takes_them(*tensors, mask):
    if tensors[0].dtype == torch.float64:
        raise RuntimeError("there is no fp64 kernel")
    if mask is not None and mask.stride(-2) % 8:
        raise RuntimeError("the mask's rows are not aligned")
    return [tensor.float() for tensor in tensors], None if mask is None else mask.float()


def _attention(query, key, value, mask, _, dropout=0.0, causal=False, *, scale=None):
    wide, mask = _as_cutlass_takes_them(query, key, value, mask=mask)
    out, sums = aten._scaled_dot_product_flash_attention_for_cpu(*wide, 0.0, causal, attn_mask=mask, scale=scale)
    padded = F.pad(sums, (0, -sums.shape[-1] % 32), value=math.inf)
    return out.to(query.dtype), padded, torch.tensor(0), torch.tensor(0)


def _attention_backward(gradient, query, key, value, mask, out, sums, *rest, scale=None):
    wide, mask = _as_cutlass_takes_them(gradient, query, key, value, out, mask=mask)
    sums, causal = sums[..., : query.shape[-2]].contiguous(), any(rest[4:])
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return *(one.to(query.dtype) for one in backward(*wide, sums, 0.0, causal, attn_mask=mask, scale=scale)), None


@contextlib.contextmanager
def efficient_attention():
    """A T4's kernel: it has no fp64, pads its logsumexp with inf, and wants each row of its mask aligned."""
    usual = F.scaled_dot_product_attention

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **more):
        if query.ndim != 4 or dropout_p or any(more.values()) or (attn_mask is not None and attn_mask.requires_grad):
            return usual(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **more)
        dtype, mask = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype, attn_mask
        if mask is not None:
            mask, keys = torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask, mask.shape[-1]
            mask = F.pad(mask.to(dtype), (0, -keys % 8))[..., :keys].expand(*query.shape[:-1], keys)
        narrow = [tensor.to(dtype) for tensor in (query, key, value)]
        return aten._scaled_dot_product_efficient_attention(*narrow, mask, True, 0.0, is_causal, scale=scale)[0]

    name = "_scaled_dot_product_efficient_attention"
    kernels = cpu_kernels(**{name: _attention, f"{name}_backward": _attention_backward})
    with kernels, mock.patch.object(F, "scaled_dot_product_attention", attention):
        yield


@contextlib.contextmanager
def cuda_kernels():
    """Both of the above."""
    with cudnn_batch_norm(), efficient_attention():
        yield
