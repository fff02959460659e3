"""Keeps some modules in fp32, under autocast or in a half model. Written by ampinspect; needs only torch.

Call `apply(model)` before training. The training loop stays as it is.
"""

import contextlib
import copy
import dataclasses
import inspect
import itertools
import re
import sys
import torch
from collections import deque
from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Mapping
from torch import nn
from torch._functorch import config as compiler_config
from torch.overrides import TorchFunctionMode
from types import FrameType
from types import FunctionType
from types import MemberDescriptorType
from typing import Any
from typing import TypeVar

# Each module, and why it is here.
FP32_MODULES = {
    '0': 'Step 2: fp16 overflow in 0 (forward, addmm)',
    '3': 'chosen by hand',
}


def apply(model):
    """Patch a model, or a dict of models, and return it."""
    apply_patch(model, FP32_MODULES)
    return model


# The rest is the code behind `ampinspect.apply`.
Models = nn.Module | Mapping[str, nn.Module]


class Error(Exception):
    """The base of every error that ampinspect raises."""


class UsageError(Error, ValueError):
    """An argument or a call that cannot work."""


def refuse_replicas() -> None:
    """A replica shares its original's `__dict__` entries, so its `forward` would run the original on the wrong GPU."""
    raise UsageError("nn.DataParallel's replicas cannot carry the fp32 patch. Use DistributedDataParallel.")


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether this is the wrapper that `torch.compile` returns."""
    return "_orig_mod" in module._modules


Function = TypeVar("Function", bound=Callable[..., Any])


COMPILES_FP32_REGIONS = hasattr(compiler_config, "backward_pass_autocast")


def uncompiled_where_unsafe(function: Function) -> Function:
    """Exclude a function from `torch.compile` in releases that would run an fp32 region's backward under autocast."""
    return function if COMPILES_FP32_REGIONS else torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """The module's live table of buffers."""
    return module._buffers


SEQUENCES = (list, tuple, set, deque)


def parts_of(thing: Any) -> dict[Any, Any]:
    """A new dict of a value's items or attributes, by key, position or name."""
    if isinstance(thing, dict):
        return dict(thing.items())
    if isinstance(thing, SEQUENCES):
        return dict(enumerate(thing))
    state = object.__getstate__(thing) if hasattr(type(thing), "__slots__") else None
    return dict(getattr(thing, "__dict__", {})) | (state[1] if isinstance(state, tuple) else {})


def set_parts(thing: Any, parts: dict[Any, Any]) -> None:
    """Make a mutable value hold exactly these parts."""
    if isinstance(thing, SEQUENCES) and not isinstance(thing, tuple):
        thing.clear()
        (thing.update if isinstance(thing, set) else thing.extend)(parts.values())
        return
    table = thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})
    table.clear()
    for key, part in parts.items():
        if table is not thing and isinstance(getattr(type(thing), key, None), MemberDescriptorType):
            object.__setattr__(thing, key, part)  # a slot, perhaps of a frozen dataclass
        else:
            table[key] = part


def with_parts(thing: Any, parts: dict[Any, Any]) -> Any:
    """A value of the same class that holds these parts."""
    if isinstance(thing, tuple) or type(thing) is list:
        return getattr(thing, "_make", type(thing))(parts.values())
    if type(thing) is dict:
        return dict(parts)
    set_parts(made := copy.copy(thing), parts)
    return made


_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def cast_floats(value: Any, dtype: torch.dtype, copies: list[tuple[Any, Any, Any]] | None = None) -> Any:
    """`value` with its half and fp32 tensors in `dtype`.

    With `copies`, a container is copied only if it changes, and `(original, copy, parts)` is appended to the list.
    """
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.dtype in _CASTABLE and value.dtype != dtype else value
    if not (isinstance(value, list | tuple | dict) or (dataclasses.is_dataclass(value) and not callable(value))):
        return value
    old = parts_of(value)
    new = {key: cast_floats(part, dtype, copies) for key, part in old.items()}
    if copies is not None and all(new[key] is old[key] for key in old):
        return value
    made = with_parts(value, new)
    if copies is not None and not isinstance(value, tuple):
        copies.append((value, made, new))
    return made


def function_mode_active(kind: type) -> bool:
    """Whether a `TorchFunctionMode` of this class has been entered."""
    return any(isinstance(mode, kind) for mode in torch.overrides._get_current_function_mode_stack())


WRITES = {name for name in dir(torch.Tensor) if name[-1] == "_" != name[0]} - {"copy_"} | {"__setitem__"}


_UPDATES = {"add_", "sub_", "mul_", "div_"}


HALF_DTYPES = (torch.float16, torch.bfloat16)


def in_place(func: Callable[..., Any], args: Any, kwargs: Any, mixed: bool) -> Any:
    target, *rest = args
    if mixed and func.__name__ not in _UPDATES:
        rest, kwargs = cast_floats((rest, kwargs), target.dtype)
    elif mixed and target.dtype in HALF_DTYPES and not isinstance(target, torch.nn.Parameter):
        target = target.float()
        target.half_original = args[0]
    result = func(target, *rest, **kwargs)
    if hasattr(target, "half_original"):
        target.half_original.copy_(target)
    return result


def autocast_device() -> str | None:
    """The kind of device for which autocast is on."""
    return next((device for device in ("cuda", "xpu", "mps", "cpu") if torch.is_autocast_enabled(device)), None)


def dropped_arguments(function: Any, args: Any, kwargs: Any, handler: FrameType) -> dict[str, Any]:
    """The arguments that a torch Python function did not pass on to the mode, such as `weight` of `l1_loss`."""
    code, caller = function.__code__, handler.f_back and handler.f_back.f_back
    names = code.co_varnames[len(args) : code.co_argcount + code.co_kwonlyargcount]
    if not (caller and caller.f_code is code):
        return {}
    return {name: caller.f_locals[name] for name in names if name not in kwargs}


NORMS = {"layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm"}


def widened_norm(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    wide_args, wide_kwargs = cast_floats((args, kwargs), torch.float32)
    result = func(*wide_args, **wide_kwargs)
    if func.__name__ in ("batch_norm", "instance_norm"):
        for old, new in zip([*args[1:], *kwargs.values()], [*wide_args[1:], *wide_kwargs.values()], strict=True):
            if isinstance(old, torch.Tensor) and not old.requires_grad:
                old.data.copy_(new)
    return result


_CONVOLUTIONS = {f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in (1, 2, 3)} | {"conv_tbc"}


_WEIGHT_OPS = {"linear", "addmm", "bilinear", "multi_head_attention_forward", "lstm_cell", "gru_cell"} | _CONVOLUTIONS


_PRODUCTS = {"matmul", "mm", "bmm", "baddbmm", "einsum", "scaled_dot_product_attention", "prelu", "huber_loss"}


def op_tensors(arguments: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among an op's arguments, repeats included. They nest one level at most."""
    flat = (item for value in arguments for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in flat if isinstance(item, torch.Tensor)]


class MixedDtypes(TorchFunctionMode):
    """Reconciles the arguments of ops that get both fp32 and half tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not torch.compiler.is_compiling() and type(func) is FunctionType:
            kwargs = kwargs | dropped_arguments(func, args, kwargs, sys._getframe())
        dtypes = {t.dtype for t in op_tensors([*args, *kwargs.values()])} if len(args) + len(kwargs) > 1 else set()
        half = next((dtype for dtype in HALF_DTYPES if dtype in dtypes), None) if torch.float32 in dtypes else None
        if name in WRITES and args and args[0].is_floating_point():
            return in_place(func, args, kwargs, mixed=half is not None)
        if half is None:
            return func(*args, **kwargs)
        if not autocast_device():
            if name in NORMS and args and args[0].dtype == torch.float32:
                return widened_norm(func, args, kwargs)
            if name in _WEIGHT_OPS or name in _PRODUCTS:
                args, kwargs = cast_floats((args, kwargs), half if name in _WEIGHT_OPS else torch.float32)
                return func(*args, **kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "out" in kwargs or "type" not in str(error).lower():
                raise
        args, kwargs = cast_floats((args, kwargs), torch.float32)
        return func(*args, **kwargs)


def is_fsdp1(module: torch.nn.Module) -> bool:
    """Whether this is torch's `FullyShardedDataParallel` wrapper."""
    return "_fsdp_wrapped_module" in module._modules and "_handle" in vars(module)


def stop_fsdp_narrowing_inputs(model: torch.nn.Module) -> None:
    """FSDP may cast the inputs of each sharded block to its parameters' dtype. Stop it where that is fp16."""
    for module in list(model.modules())[1:]:
        if is_fsdp1(module) and (policy := vars(module)["mixed_precision"]).param_dtype == torch.float16:
            vars(module)["mixed_precision"] = dataclasses.replace(policy, cast_forward_inputs=False)
        state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None  # type: ignore[operator]
        if state is not None and state._mp_policy.param_dtype == torch.float16:
            state._mp_policy = dataclasses.replace(state._mp_policy, cast_forward_inputs=False)


def _is_half(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in HALF_DTYPES


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The module's live table of parameters. Unlike `setattr`, it accepts a plain tensor."""
    return module._parameters


def flat_views(module: torch.nn.Module) -> list[str] | None:
    """During a call under FSDP1, the attributes that hold the module's weights. `None` if FSDP1 does not manage it."""
    if "_is_fsdp_managed_module" not in vars(module):
        return None
    return [name for name, one in vars(module).items() if isinstance(one, torch.Tensor) and hasattr(one._base, "_fqns")]


def _half_parameters(module: nn.Module) -> list[tuple[dict[str, Any], str, torch.Tensor]]:
    """The half parameters that are present now. FSDP1 and ZeRO 3 gather a child's in its call, which widens them."""
    found, parts = [], [module]
    for part in parts:  # breadth first: the loop appends to `parts`
        if not is_fsdp1(part):
            own = own_parameters(part)
            found += [(own, name, p) for name, p in own.items() if part is module or not hasattr(p, "ds_id")]
            found += [(vars(part), name, vars(part)[name]) for name in flat_views(part) or ()]
            parts += list(part.children())  # torch 2.11 cannot compile this with a generator
    return [(table, name, weight) for table, name, weight in found if _is_half(weight) and name != "_flat_param"]


def _call_widened(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    copies: list[tuple[Any, Any, Any]] = []
    wide_kwargs = {key: cast_floats(value, torch.float32, copies) for key, value in kwargs.items()}
    result = forward(*cast_floats(args, torch.float32, copies), **wide_kwargs)
    for original, widened, given in copies:  # copy the module's writes back to the original containers
        old, now = parts_of(original), parts_of(widened)
        untouched = [key for key in now if key in given and now[key] is given[key]]
        if not len(untouched) == len(now) == len(given):
            set_parts(original, now | {key: old[key] for key in untouched})
    return result


def own_children(module: torch.nn.Module) -> dict[str, Any]:
    """The module's live table of submodules."""
    return module._modules


def _wide_copy(module: nn.Module) -> nn.Module:
    wide = object.__new__(type(module))
    vars(wide).update({name: value for name, value in vars(module).items() if name != "forward"})
    vars(wide)["_parameters"] = {name: cast_floats(p, torch.float32) for name, p in own_parameters(module).items()}
    vars(wide)["_modules"] = {name: m if m is None else _wide_copy(m) for name, m in own_children(module).items()}
    return wide


class PatchedForward:
    """Replaces one module's `forward`. It is an object, not a closure, so the model can be copied and pickled."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.__wrapped__: Callable[..., Any] = module.forward  # under this name, `inspect.signature` follows it
        self.chained = "forward" in vars(module)
        self.in_fp32 = False
        self.retired = False
        self.first_call = True
        self.buffer_dtypes: dict[str, torch.dtype] = {}  # what each widened buffer would be without the patch

    @uncompiled_where_unsafe
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = self._in_fp32 if self.in_fp32 else self.__wrapped__
        if self.retired:
            return run(*args, **kwargs)
        in_zero_3 = isinstance(self.module, nn.Linear) and hasattr(own_parameters(self.module).get("weight"), "ds_id")
        if (in_zero_3 or isinstance(self.module, nn.RNNBase)) and not (self.in_fp32 or autocast_device()):
            # An RNN checks dtypes before it calls any op, and ZeRO 3's linear has a backward of its own.
            args, kwargs = cast_floats((args, kwargs), next(self.module.parameters()).dtype)
        if function_mode_active(MixedDtypes) or not self._may_mix([*args, *kwargs.values()]):
            return run(*args, **kwargs)
        if self.first_call and not torch.compiler.is_compiling():
            self.first_call = False
            stop_fsdp_narrowing_inputs(self.module)  # not earlier, since sharding may come after the patch
        with MixedDtypes():
            return run(*args, **kwargs)

    @property
    def __code__(self) -> Any:
        """`torch.export` reads this of every `forward`."""
        return self.__wrapped__.__code__

    def __getstate__(self) -> dict[str, Any]:
        # Pickle finds a bound method again by name, and under that name it would find this object.
        return vars(self) if self.chained else vars(self) | {"__wrapped__": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self.chained:
            self.__wrapped__ = inspect.getattr_static(type(self.module), "forward").__get__(self.module)

    def _may_mix(self, inputs: list[Any]) -> bool:
        if autocast_device() or "_is_fsdp_managed_module" in vars(self.module):
            return True
        return any(map(_is_half, [*inputs, next(self.module.parameters(), None)]))

    def _in_fp32(self, /, *args: Any, **kwargs: Any) -> Any:
        self.widen_buffers()
        device, swapped = autocast_device(), _half_parameters(self.module)
        with torch.autocast(device, enabled=False) if device else contextlib.nullcontext():
            if swapped and torch.compiler.is_compiling() and not self.chained:
                return _call_widened(_wide_copy(self.module).forward, args, kwargs)
            try:
                for table, name, parameter in swapped:
                    table[name] = parameter.float()
                return _call_widened(self.__wrapped__, args, kwargs)
            finally:
                for table, name, parameter in swapped:
                    table[name] = parameter

    def widen_buffers(self) -> None:
        buffers = own_buffers(self.module)
        for name in [name for name, buffer in buffers.items() if _is_half(buffer)]:
            self.buffer_dtypes[name], buffers[name] = buffers[name].dtype, buffers[name].float()

    def convert(self, change: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """Replaces `Module._apply`, the method behind `.half()` and `.to()`, so that fp32 buffers stay fp32."""
        buffers, before = own_buffers(self.module), dict(own_buffers(self.module))
        result = type(self.module)._apply(self.module, change, *args, **kwargs)
        for name, old in before.items():
            if old is not None and old.dtype == torch.float32:
                self.buffer_dtypes[name] = change(old.new_empty(0, dtype=self.buffer_dtypes.get(name))).dtype
                if _is_half(buffers[name]):
                    buffers[name] = old.to(buffers[name].device)
        return result


def keep_in_fp32(model: nn.Module, reasons: Mapping[nn.Module, str]) -> None:
    """Add these modules of the model to those that run in fp32. If one cannot be patched, nothing changes."""
    inside = {part for module in reasons for part in module.modules()}
    for name, module in model.named_modules() if inside else ():
        if module in inside and isinstance(module, torch.jit.ScriptModule):
            raise UsageError(f"{name!r} is TorchScript, which cannot be patched. Use the module as it was unscripted.")
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            refuse_replicas()
    for module in model.modules() if inside else ():
        attributes = vars(module)
        attributes.update({"_fp32_reason": reasons[module]} if module in reasons else {})
        if isinstance(module, torch.jit.ScriptModule) or is_compiled(module):
            continue  # scripted code cannot be patched, and a compiled wrapper only calls the module inside it
        if "_fp32_patch" not in attributes:
            patch = PatchedForward(module)
            attributes.update(forward=patch, _fp32_patch=patch, _replicate_for_data_parallel=refuse_replicas)
        if module in inside:
            patch = attributes["_fp32_patch"]
            patch.in_fp32, attributes["_apply"] = True, patch.convert
            patch.widen_buffers()


class ModelDict(nn.Module):
    """The root of a dict of models. Unlike `nn.ModuleDict` it takes any key, such as "train" or "values"."""


def root_of(model: Models) -> nn.Module:
    """The model itself, or a root over a dict of them."""
    if isinstance(model, nn.Module):
        return model
    if not (isinstance(model, Mapping) and model):
        raise UsageError(f"model must be a torch.nn.Module, not a {type(model).__name__}. For several, pass a dict.")
    for key, part in model.items():
        if not (isinstance(key, str) and key and "." not in key and isinstance(part, nn.Module)):
            entry = f"{key!r}: {type(part).__name__}"
            raise UsageError(f"A dict of models needs names without dots, each for a torch.nn.Module. It has {entry}.")
    own_children(root := ModelDict()).update(model)
    return root


def compile_backward_as_eager_does() -> None:
    """By default the compiler runs backward under forward's autocast, which narrows an fp32 region's gradients."""
    if COMPILES_FP32_REGIONS and compiler_config.backward_pass_autocast == "same_as_forward":
        compiler_config.backward_pass_autocast = "off"


def is_engine(module: object) -> bool:
    """Whether this is what `deepspeed.initialize` returns."""
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__)


_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers for compiling, checkpointing or data parallelism."""
    children = dict(module.named_children())
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or is_engine(module):
        return unwrapped(children["module"])
    return next((unwrapped(children[name]) for name in _WRAPPED if name in children), module)


def plain_modules(model: nn.Module) -> dict[str, nn.Module]:
    """`named_modules()` as it would be without any wrapper."""
    found: dict[int, tuple[str, nn.Module]] = {}
    waiting = [("", unwrapped(model))]
    while waiting:
        name, module = waiting.pop()
        if id(module) not in found:
            found[id(module)] = name, module
            waiting += reversed([(f"{name}.{key}".lstrip("."), unwrapped(m)) for key, m in module.named_children()])
    return dict(found.values())


def bare_name(name: str, keep_module: bool = False) -> str:
    """A name without the parts that wrappers add. With `keep_module`, the ambiguous `module.` prefix stays."""
    bare = ".".join(part for part in name.split(".") if part not in _WRAPPED)
    return bare if keep_module else re.sub(r"^(module(\.|$))+", "", bare)


def without_peft(name: str) -> list[str]:
    """What a module of a PEFT model may be called in its base model. An adapter counts as the layer that it adapts."""
    inner = r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.|$)|\.lora_[^.]+(\..*)?$"
    return [
        re.sub(inner, "", re.sub(rf"(^|(?<=\.)){root}", "", name)) for root in (r"base_model\.model\.", r"base_model\.")
    ]


def find_module(model: nn.Module, name: str) -> nn.Module | None:
    """The module with this plain name or, failing that, with this name under other wrappers or adapters."""
    modules = dict(model.named_modules(remove_duplicate=False)) | plain_modules(model)
    while name not in modules and name != bare_name(name):
        name = re.sub(r"^module(\.|$)", "", name) if name == (shorter := bare_name(name, True)) else shorter
    alike = (module for other, module in modules.items() if bare_name(other) == name)
    adapted = (
        m for other, m in modules.items() if name in without_peft(bare_name(other)) or other in without_peft(name)
    )
    return modules[name] if name in modules else next(itertools.chain(alike, adapted), None)


def apply_patch(model: Models, reasons: Mapping[str, str]) -> None:
    """Keep the modules with these plain names in fp32, in a model or a dict of models."""
    root, found = root_of(model), {}
    for name, reason in reasons.items():
        if (module := find_module(root, name)) is None:
            raise UsageError(f"The model has no module {name!r}, so nothing was patched.")
        found[module] = reason
    keep_in_fp32(root, found)
    if found:
        compile_backward_as_eager_does()
