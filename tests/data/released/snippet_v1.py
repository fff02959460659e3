"""Keeps some modules in fp32, under autocast or in a half model. Written by ampinspect; needs only torch.

Call `apply(model)` before `.half()`, DDP, FSDP or torch.compile. The training loop stays as it is.
With FSDP2 in fp16, give the blocks `MixedPrecisionPolicy(cast_forward_inputs=False)`. A kept module gets a copy of
any list or dict argument that holds half tensors, so its writes to one are lost; `ampinspect.apply` has no such limit.
"""

import functools
from typing import Any

import torch
import torch._functorch.config

# Each module, and why it is here.
FP32_MODULES = {
    '0': 'Step 2: fp16 overflow in 0 (forward, addmm)',
    '3': 'chosen by hand',
}


def apply(model: torch.nn.Module) -> torch.nn.Module:
    """Patch the model and return it."""
    return keep_in_fp32(model, list(FP32_MODULES))

HALF = (torch.float16, torch.bfloat16)
WEIGHT_OPS = {"linear", "addmm", "bilinear", "multi_head_attention_forward", "conv1d", "conv2d", "conv3d", "conv_tbc"}
WEIGHT_OPS |= {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "lstm_cell", "gru_cell"}
COMPILES_FP32 = hasattr(torch._functorch.config, "backward_pass_autocast")  # an older compiler narrows the backward
NORMS = {"layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm"}
WRITES = {name for name in dir(torch.Tensor) if name[-1] == "_" != name[0]} - {"copy_"} | {"__setitem__"}


def cast(value: Any, dtype: torch.dtype) -> Any:
    """Cast the float tensors in nested lists, tuples and dicts. A container is only copied if one of them changes."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.dtype in (*HALF, torch.float32) else value
    if not isinstance(value, list | tuple | dict) or dtypes(value) <= {dtype}:
        return value
    if isinstance(value, dict):
        return type(value)(**{key: cast(item, dtype) for key, item in value.items()})
    return getattr(value, "_make", type(value))(cast(item, dtype) for item in value)


def dtypes(value: Any) -> set[torch.dtype]:
    if isinstance(value, torch.Tensor):
        return {value.dtype} if value.is_floating_point() else set()
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return {dtype for item in items for dtype in dtypes(item)}


def autocast_device() -> str | None:
    return next((device for device in ("cuda", "xpu", "mps", "cpu") if torch.is_autocast_enabled(device)), None)


class MixedDtypes(torch.overrides.TorchFunctionMode):
    """Where an fp32 result meets a half tensor, layers with weights narrow it and everything else widens."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        found = dtypes((args, kwargs)) if len(args) + len(kwargs) > 1 else set()
        half = next((dtype for dtype in HALF if dtype in found and torch.float32 in found), None)
        if half and name in ("add_", "sub_", "mul_", "div_") and type(args[0]) is torch.Tensor:
            args[0].copy_(result := func(args[0].to(torch.float32, copy=True), *args[1:], **kwargs))
            return result  # `half += fp32` must not stay half
        if half and name in WRITES:
            args, kwargs = cast((args, kwargs), args[0].dtype)
        elif half and name in WEIGHT_OPS and not autocast_device():
            args, kwargs = cast((args, kwargs), half)
        elif half and not (name in NORMS and args[0].dtype == torch.float32):
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if "type" not in str(error).lower():
                    raise
            args, kwargs = cast((args, kwargs), torch.float32)
        elif half:
            wide, wide_kwargs = cast((args, kwargs), torch.float32)
            result = func(*wide, **wide_kwargs)
            for old, new in zip([*args[1:], *kwargs.values()], [*wide[1:], *wide_kwargs.values()], strict=True):
                if name in ("batch_norm", "instance_norm") and old is not new and not old.requires_grad:
                    old.data.copy_(new)  # the running statistics
            return result
        return func(*args, **kwargs)


def uncompiled_where_unsafe(function: Any) -> Any:
    return function if COMPILES_FP32 else torch.compiler.disable(function)


@uncompiled_where_unsafe
def forward_mixed(module: torch.nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(module, torch.nn.RNNBase) and not autocast_device():  # it checks dtypes before it calls any op
        args, kwargs = cast((args, kwargs), next(module.parameters()).dtype)
    if any(isinstance(mode, MixedDtypes) for mode in torch.overrides._get_current_function_mode_stack()):
        return forward(*args, **kwargs)
    with MixedDtypes():
        return forward(*args, **kwargs)


@uncompiled_where_unsafe
def forward_fp32(module: torch.nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Autocast off, inputs and parameters widened for this call, and the output left in fp32."""
    weights = [(part, name, p) for part in module.modules() for name, p in part._parameters.items()]
    try:
        for part, name, parameter in weights:
            part._parameters[name] = cast(parameter, torch.float32)
        with torch.autocast(autocast_device() or "cpu", enabled=False):
            return forward_mixed(module, forward, *cast(args, torch.float32), **cast(kwargs, torch.float32))
    finally:
        for part, name, parameter in weights:
            part._parameters[name] = parameter


def convert_keeping_buffers(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What `.half()` and `.to()` call. It leaves float buffers in fp32."""
    kept = {name: buffer for name, buffer in module.named_buffers(recurse=False) if buffer.is_floating_point()}
    type(module)._apply(module, *args, **kwargs)
    for name, buffer in kept.items():
        module._buffers[name] = cast(buffer, torch.float32).to(getattr(module, name).device)
    return module


def keep_in_fp32(model: torch.nn.Module, names: list[str]) -> torch.nn.Module:
    if COMPILES_FP32:
        torch._functorch.config.backward_pass_autocast = "off"  # or torch.compile would narrow the fp32 backward
    kept = {part for name in names for part in model.get_submodule(name).modules()}
    for module in model.modules():
        if type(module).forward is torch.nn.Module.forward or vars(module).get("_fp32_snippet", -1) >= (module in kept):
            continue  # a plain container, or patched already
        forward = functools.partial(forward_fp32 if module in kept else forward_mixed, module, module.forward)
        functools.update_wrapper(forward, module.forward, updated=())
        vars(module).update(forward=forward, _fp32_snippet=module in kept)
        if module in kept:
            vars(module)["_apply"] = functools.partial(convert_keeping_buffers, module)
            module._apply(lambda tensor: tensor)
    return model
