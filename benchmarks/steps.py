"""What observing costs, beside a bare fp32 step and beside other tools.

Each contender has a process of its own, since some patch torch for the whole of theirs. They take turns step by step.
"""

import argparse
import contextlib
import functools
import importlib.util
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
from ampinspect.patch.rules import Patch

SIZES = {"deep": (24, 64, (2, 32), 300), "wide": (4, 384, (8, 128), 100)}  # layers, width, batch, steps timed
if torch.version.cuda and DEVICE.type == "cuda":
    SIZES["large"] = (12, 1024, (4, 1024), 50)  # the other two leave a GPU waiting for Python
WARM_UP = 3


def gpt2(layers, width, shape):
    torch.manual_seed(0)
    words = dict(vocab_size=2048, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=4, **words))
    model, tokens = model.to(DEVICE), torch.randint(2048, shape, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    return dict(model=model, batches=[tokens], loss_fn=lambda model, x: model(x, labels=x).loss, optimizer=optimizer)


def bare(job, dtype=None):
    return functools.partial(bare_step, job, dtype)


def watched(job, dtype=None):
    ampinspect.watch(job["model"], job["optimizer"], max_captures=0)
    return bare(job, dtype)


def traced(job):
    ampinspect.watch(job["model"], job["optimizer"], max_captures=0, trace=True)
    return bare(job)


def inspected(job, precision="fp32"):
    return Inspector(**job, precision=precision, init_scale=256, device=DEVICE).step


def patched(job):
    Patch.of({"transformer.h.0.mlp.c_proj": ""}).install(job["model"])
    return bare(job)


def debugged(job):
    DebugUnderflowOverflow(job["model"])
    return bare(job)


def anomalous(job):
    torch.autograd.set_detect_anomaly(True)
    return bare(job)


def lensed(job):
    import torchlens

    warnings.simplefilter("ignore")
    return lambda: torchlens.trace(job["model"], job["batches"][0])


def failing(job):
    block = job["model"].transformer.h[len(job["model"].transformer.h) // 2].mlp
    block.c_fc.weight.data *= 100
    block.c_proj.weight.data *= 2e5
    inspector = Inspector(**job, init_scale=256, device=DEVICE)

    def diagnose():
        assert inspector.run(1).cause == "overflow"

    return diagnose


OURS = {
    "bare": bare,
    "watch": watched,
    "Inspector.step": inspected,
    "Inspector.step in fp16": functools.partial(inspected, precision="fp16-mixed"),
}
if DEVICE.type == "cuda":  # a CPU's own fp16 kernels would take all the time
    OURS["bare in fp16"] = functools.partial(bare, dtype=torch.float16)
    OURS["watch in fp16"] = functools.partial(watched, dtype=torch.float16)
OTHERS = {
    "watch with trace=True": traced,
    "one module kept in fp32": patched,
    "DebugUnderflowOverflow": debugged,
    "detect_anomaly": anomalous,
    "a failed fp16 step and its diagnosis": failing,
} | ({"torchlens, one forward pass": lensed} if importlib.util.find_spec("torchlens") else {})


def peak_bytes(work):
    """The most that a step allocates on top of what is already there."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - start
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def share_of_surveys(step):
    """The seconds that an inspector's periodic survey adds to a step."""
    return seconds(step.__self__.headroom) / SURVEY_EVERY if hasattr(step, "__self__") else 0


@functools.cache
def step_of(name, size):
    transformers.logging.set_verbosity_error()
    return (OURS | OTHERS)[name](gpt2(*size))


def measured(measure, name, size):
    return measure(step_of(name, size))


def race(names, size, steps):
    """Each contender's mean seconds for a step, and its peak bytes."""
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(multiprocessing.get_context("spawn").Pool(1)) for name in names}

        starting = [pools[name].apply_async(measured, (seconds, name, size)) for name in names if name in OURS]
        for started in starting:  # side by side, since each takes seconds to import
            started.get()

        def ask(measure, name):
            if name.startswith("torchlens"):  # it refuses a child process, so it gets this one
                return measured(measure, name, size)
            return pools[name].apply(measured, (measure, name, size))

        times = {name: [] for name in names}
        for turn in range(WARM_UP + steps):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:  # nobody always follows the same one
                times[name].append(ask(seconds, name))
        means = {name: statistics.mean(times[name][WARM_UP:]) + ask(share_of_surveys, name) for name in names}
        return means, {name: ask(peak_bytes, name) for name in names[:3] if name in OURS}


def report(names, size, steps):
    means, peaks = race(names, size, steps)
    print(f"  a bare fp32 step: {means['bare'] * 1e3:.1f} ms")
    for name in names[1:]:
        memory = f", peak memory {peaks[name] / peaks['bare']:.2f}x" if name in peaks else ""
        print(f"  {name}: {means[name] / means['bare']:.3f}x{memory}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="how many to time")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--tools", nargs="+", choices=["ours", "others"], default=["ours", "others"])
    options = parser.parse_args()
    print(f"torch {torch.__version__} on {MACHINE}")
    for label in options.sizes:
        *size, steps = SIZES[label]
        print(label)
        if "ours" in options.tools:
            report(list(OURS), tuple(size), options.steps or steps)
        if "others" in options.tools:
            report(["bare", *OTHERS], tuple(size), options.steps or 5)
