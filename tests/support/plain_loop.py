"""Train a case in plain PyTorch, with no ampinspect: the independent judge of a failure and of its fix.

    python plain_loop.py CASE.py ...     # checks that each case behaves as its EXPECT says

On a CPU, autocast runs with CUDA's op lists, read from the header that the torch wheel ships. That is enough for
these cases, not a full model of CUDA: ampinspect's own, in nbs/numerics, goes further.
"""

import contextlib
import importlib.util
import inspect
import itertools
import re
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

AUTOCAST_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
LOWER = "AT_FORALL_LOWER_PRECISION_FP"
MIN_SCALE = 1e-4


def load(path):
    """Import a case file and return its module."""
    spec = importlib.util.spec_from_file_location(f"case_{Path(path).stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _cuda_ops(macro):
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    body = header.split(f"#define {macro}(_)")[1].split("\n\n")[0]
    return [f"{op}.{overload}" if overload else op for op, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", body)]


def _ops_with_kernel(key):
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return {name.removeprefix("aten::") for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}


def _casting_kernel(name, pick_dtype):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def kernel(*args, **kwargs):
        def eligible(t):
            return isinstance(t, torch.Tensor) and t.is_floating_point() and t.dtype != torch.float64

        dtype = pick_dtype([t.dtype for t in tree_leaves((args, kwargs)) if eligible(t)])
        with torch._C._ExcludeDispatchKeyGuard(AUTOCAST_CPU):
            args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(dtype) if eligible(t) else t, (args, kwargs))
            return op(*args, **kwargs)

    return kernel


@contextlib.contextmanager
def cuda_op_lists():
    """Make CPU autocast cast the ops on CUDA's lists as CUDA does."""
    policies = {
        LOWER: lambda _: torch.get_autocast_dtype("cpu"),
        "AT_FORALL_FP32": lambda _: torch.float32,
        "AT_FORALL_FP32_SET_OPT_DTYPE": lambda _: torch.float32,
        "AT_FORALL_PROMOTE": lambda seen: torch.float32 if torch.float32 in seen else torch.get_autocast_dtype("cpu"),
    }
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        on_cpu, on_cuda = _ops_with_kernel("AutocastCPU"), _ops_with_kernel("AutocastCUDA")
        for name in on_cpu - on_cuda:
            library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
        for macro, pick_dtype in policies.items():
            for name in _cuda_ops(macro):
                if macro != LOWER or name not in on_cpu:  # the built-in kernels keep autocast's weight cache
                    library.impl(name, _casting_kernel(name, pick_dtype), "AutocastCPU")
        yield


@dataclass
class Outcome:
    losses: list = field(default_factory=list)
    scales: list = field(default_factory=list)
    skipped: list = field(default_factory=list)
    failure: str | None = None
    failed_step: int | None = None


def _finite(tensors):
    return all(t.isfinite().all() for t in tensors if t is not None and t.is_floating_point())


def _losses(loss_fn, model, batch, autocast):
    """Yield a step's losses. A generator's code runs under autocast, the caller's backward does not."""
    with autocast():
        result = loss_fn(model, batch)
    if not inspect.isgenerator(result):
        yield result
        return
    while True:
        with autocast():
            loss = next(result, None)
        if loss is None:
            return
        yield loss


def train(case, precision=None, patch=None, steps=None, around=None, keep_going=False, device="cpu", catch=True):
    """Train `case` until it fails, or with `keep_going` to the end. With `catch`, what it `RAISES` is a failure too.

    `patch(model)` runs on the fresh model, before any cast to half.
    `around(model, optimizer, scaler)` gives a context manager that is held open around the loop.
    """
    outcome = Outcome()
    try:
        _train(case, outcome, precision, patch, steps, around, keep_going, device)
    except Exception as error:
        if not catch or type(error).__name__ != getattr(case, "RAISES", None):
            raise
        outcome.failure, outcome.failed_step = f"raised {case.RAISES}", len(outcome.losses)
    return outcome


def _master_copies(optimizer):
    """Point the optimizer at copies of its weights, and return each weight's copy."""
    masters = {}
    for group in optimizer.param_groups:
        masters |= {p: p.detach().clone().requires_grad_() for p in group["params"]}
        group["params"] = [masters[p] for p in group["params"]]
    return masters


def _update(optimizer, scaler, masters):
    for param, master in masters.items():
        master.grad = None if param.grad is None else param.grad.float()
    scaler.step(optimizer)
    scaler.update()
    with torch.no_grad():
        for param, master in masters.items():
            param.copy_(master)


def _failure(loss, model, masks, scaler):
    if not _finite([torch.tensor(loss)]):
        return "loss is not finite"
    if not _finite(t for name, t in model.state_dict().items() if name not in masks):
        return "a weight or buffer is not finite"
    if scaler.get_scale() < MIN_SCALE:
        return "loss scale collapsed"
    return None


def _train(case, outcome, precision, patch, steps, around, keep_going, device):
    torch.manual_seed(0)
    job = case.build()
    model, optimizer = job["model"].to(device), job["optimizer"]
    precision = precision or job["precision"]
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}[precision[:4]]
    mixed = precision.endswith("mixed")
    scaled = precision in ("fp16-mixed", "fp16-master")
    masters = _master_copies(optimizer) if precision.endswith("master") else {}
    if patch:
        patch(model)
    masks = {name for name, buffer in model.named_buffers() if not _finite([buffer])}
    if not mixed:
        model.to(dtype)
    scaler = torch.amp.GradScaler(device, init_scale=job.get("init_scale", 65536.0), enabled=scaled)
    batches = itertools.islice(itertools.cycle(job["batches"]), steps or case.STEPS)
    op_lists = cuda_op_lists() if device == "cpu" else contextlib.nullcontext()
    with op_lists, around(model, optimizer, scaler) if around else contextlib.nullcontext():
        for step, batch in enumerate(batches):
            batch = tree_map_only(torch.Tensor, lambda t: t.to(device), batch)
            if not mixed:
                batch = tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, batch)
            model.zero_grad()
            optimizer.zero_grad()
            total = 0.0
            scale = scaler.get_scale()
            for loss in _losses(job["loss_fn"], model, batch, lambda: torch.autocast(device, dtype, enabled=mixed)):
                scaler.scale(loss.float()).backward()
                total += loss.item()
            _update(optimizer, scaler, masters)
            outcome.losses.append(total)
            outcome.scales.append(scale)
            outcome.skipped.append(scaler.get_scale() < scale)
            outcome.failure = _failure(total, model, masks, scaler)
            if outcome.failure:
                outcome.failed_step = step
                if not keep_going:
                    break


def check(path):
    """Return whether the case at `path` behaves as its EXPECT says, and print what happened."""
    case = load(path)
    low, full = train(case), train(case, "fp32")
    if case.EXPECT is None or hasattr(case, "DAMAGE"):
        holds = not low.failure and not full.failure
    else:
        holds = bool(low.failure) and (not full.failure) == case.EXPECT["fp32_fixes"]
    print(
        f"{'ok ' if holds else 'BAD'} {Path(path).stem}: {low.failure or 'healthy'} (step {low.failed_step}, "
        f"{sum(low.skipped)} skipped); in fp32: {full.failure or 'healthy'}"
    )
    return holds


if __name__ == "__main__":
    results = [check(path) for path in sys.argv[1:]]
    sys.exit(not all(results))
