"""What observing costs, beside a bare step and beside other tools."""

import functools
import itertools
import multiprocessing
import statistics
import warnings

import torch
import transformers
from common import DEVICE, MACHINE, bare_step, seconds
from transformers.debug_utils import DebugUnderflowOverflow

import ampinspect
from ampinspect import Inspector
from ampinspect.health.monitor import SURVEY_EVERY
from ampinspect.numerics.autocast import cuda_numerics
from ampinspect.patch.rules import Patch

SIZES = {"wide": (4, 384, (8, 128), 50), "deep": (24, 64, (2, 32), 100)}  # layers, width, batch, steps timed
WARM_UP = 3


def gpt2(layers, width, shape):
    torch.manual_seed(0)
    words = dict(vocab_size=2048, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=4, **words))
    model, tokens = model.to(DEVICE), torch.randint(2048, shape, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    return dict(model=model, batches=[tokens], loss_fn=lambda model, x: model(x, labels=x).loss, optimizer=optimizer)


def bf16_step(job):
    return functools.partial(bare_step, job, torch.bfloat16)


def mean_seconds(contenders, steps, brief):
    """The contenders take turns, so that each meets the same machine. The `brief` ones run every fifth round."""
    times = {name: [] for name in contenders}
    for turn in range(-WARM_UP, steps):
        for name, work in contenders.items():
            if name not in brief or turn % 5 == 4:
                spent = seconds(work)
                times[name] += [spent] * (turn >= 0)
    return {name: statistics.mean(spent) for name, spent in times.items()}


def peak_bytes(work):
    """The most that a step allocates on top of what is already there."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - start
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@functools.cache
def step_in_this_process(size, watched):
    transformers.logging.set_verbosity_error()
    job = gpt2(*size)
    if watched:
        ampinspect.watch(job["model"], job["optimizer"], max_captures=0)
    return bf16_step(job)


def measured(measure, size, watched):
    with cuda_numerics(DEVICE, torch.bfloat16):
        return measure(step_in_this_process(size, watched))


def watching(size, steps):
    """A watcher intercepts calls in its whole process, so the bare step takes its turns in another."""
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(1) as bare, spawn.Pool(1) as watched:

        def both(measure):
            return [pool.apply(measured, (measure, size, pool is watched)) for pool in (bare, watched)]

        times = [sum(spent) for spent in zip(*[both(seconds) for _ in range(WARM_UP + steps)][WARM_UP:], strict=True)]
        peaks = both(peak_bytes)
    print(f"  watch: {times[1] / times[0]:.3f}x, peak memory {peaks[1] / peaks[0]:.3f}x")


def observing(size, steps):
    bare, patched, debugged, anomalous = (gpt2(*size) for _ in range(4))
    inspector = Inspector(**gpt2(*size), precision="bf16-mixed")
    Patch.of({"transformer.h.0.mlp.c_proj": ""}).install(patched["model"])
    DebugUnderflowOverflow(debugged["model"])

    def detect_anomaly():
        with torch.autograd.set_detect_anomaly(True):
            bare_step(anomalous, torch.bfloat16)

    contenders = {
        "bare": bf16_step(bare),
        "Inspector.step": inspector.step,
        "one module in fp32": bf16_step(patched),
        "DebugUnderflowOverflow": bf16_step(debugged),
        "detect_anomaly": detect_anomaly,
    }
    with cuda_numerics(DEVICE, torch.bfloat16):
        times = mean_seconds(contenders, steps, brief=list(contenders)[2:])
        times["Inspector.step"] += seconds(inspector.headroom) / SURVEY_EVERY
        peaks = {name: peak_bytes(contenders[name]) for name in ("bare", "Inspector.step")}
    print(f"  bare bf16 step: {times['bare'] * 1e3:.0f} ms, peak {peaks['bare'] / 2**20:.0f} MiB")
    for name in list(times)[1:]:
        memory = f", peak memory {peaks[name] / peaks['bare']:.3f}x" if name in peaks else ""
        print(f"  {name}: {times[name] / times['bare']:.2f}x{memory}")
    return times["bare"]


def in_fp16(size, steps):
    bare, half, job = gpt2(*size), gpt2(*size), gpt2(*size)
    inspector = Inspector(**job, init_scale=256)

    def bare_fp16():
        with cuda_numerics(DEVICE):
            bare_step(half, torch.float16)

    contenders = {"fp32": lambda: bare_step(bare), "fp16": bare_fp16, "ours": inspector.step}
    times = mean_seconds(contenders, steps, brief=["fp16"])
    print(f"  Inspector.step in fp16: {times['ours'] / times['fp32']:.2f}x a bare fp32 step")
    block = job["model"].transformer.h[size[0] // 2].mlp
    block.c_fc.weight.data *= 100
    block.c_proj.weight.data *= 2e5
    spent = statistics.mean(seconds(lambda: inspector.run(1)) for _ in range(2))
    assert inspector.diagnosis.cause == "overflow"
    print(f"  a failed step and its diagnosis: {spent / times['fp16']:.1f} bare fp16 steps")


def with_torchlens(size):
    """It goes last, because it wraps torch's functions for the whole process. It traces forward only."""
    import torchlens

    job = gpt2(*size)
    tokens = job["batches"][0]

    def trace():
        with torch.autocast(DEVICE.type, torch.bfloat16):
            torchlens.trace(job["model"], tokens)

    with cuda_numerics(DEVICE, torch.bfloat16), warnings.catch_warnings(action="ignore"):
        return statistics.mean([seconds(trace) for _ in range(4)][1:])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print(f"torch {torch.__version__} on {MACHINE}")
    bare = {}
    for name, (*size, steps) in reversed(SIZES.items()):
        print(name)
        bare[name] = observing(size, steps)
        watching(tuple(size), 2 * steps)
        in_fp16(size, 50)
    for name, (*size, _) in SIZES.items():
        print(f"torchlens, {name}, one traced forward pass: {with_torchlens(size) / bare[name]:.1f}x")
