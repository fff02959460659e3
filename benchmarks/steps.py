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
from collections import deque

import torch
import transformers
from common import DEVICE, MACHINE, bare_step, clock, seconds
from transformers.debug_utils import DebugUnderflowOverflow

import ampinspect
from ampinspect import Inspector
from ampinspect.errors import OutOfBatches
from ampinspect.health.monitor import SURVEY_EVERY
from ampinspect.session.detail import FIRST_STEPS

SIZES = {"deep": (24, 64, (2, 32), 100), "wide": (4, 384, (8, 128), 15)}  # layers, width, batch, steps timed
if torch.version.cuda and DEVICE.type == "cuda":
    SIZES["large"] = (12, 1024, (4, 1024), 50)  # the other two leave a GPU waiting for Python
WARM_UP = 2
SLOW_TURNS = 5  # how many steps are timed of a contender that takes several times as long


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


def inspector_of(job, precision="fp32"):
    return Inspector(**job, precision=precision, init_scale=256, device=DEVICE)


def stepped(job, precision="fp32"):
    return inspector_of(job, precision).step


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


RUN = "Inspector.run"  # it has no step to call, so `long_run` times it
OURS = {
    "bare": bare,
    "watch": watched,
    RUN: None,
    "Inspector.step": stepped,
    "Inspector.step in fp16": functools.partial(stepped, precision="fp16-mixed"),
}
if DEVICE.type == "cuda":  # a CPU's own fp16 kernels would take all the time
    OURS["bare in fp16"] = functools.partial(bare, dtype=torch.float16)
    OURS["watch in fp16"] = functools.partial(watched, dtype=torch.float16)
OTHERS = {
    "watch(trace=True)": traced,
    "a failed fp16 step and its diagnosis": failing,
    "peer: DebugUnderflowOverflow": debugged,
    "peer: detect_anomaly": anomalous,
}
LENS = "peer: torchlens, one forward pass"  # it refuses a child process, so it gets this one
WITH_MEMORY = ("bare", "watch", "Inspector.step")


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


def turns(pipe):
    """Yields when it is this process's turn, and reports the seconds until it is asked for the next."""
    pipe.send("ready")
    while pipe.recv():
        start = clock()
        yield
        pipe.send(clock() - start)


def long_run(job, pipe):
    """One call of `run`, which waits for its turn as it loads each batch. Its first steps are not timed."""
    paced = itertools.chain(range(FIRST_STEPS), turns(pipe))
    tokens = job["batches"][0]
    inspector = inspector_of(job | dict(batches=(tokens for _ in paced)))
    with contextlib.suppress(OutOfBatches):
        inspector.run(10**6)
    return inspector


def contend(name, size, pipe):
    """Take turns, and then send the seconds that periodic surveys add to a step, and a step's peak bytes."""
    transformers.logging.set_verbosity_error()
    job = gpt2(*size)
    if name == RUN:
        pipe.send((seconds(long_run(job, pipe).headroom) / SURVEY_EVERY, None))
        return
    step = (OURS | OTHERS)[name](job)
    for _ in turns(pipe):
        step()
    inspector = getattr(step, "__self__", None)
    surveys = seconds(inspector.headroom) / SURVEY_EVERY if inspector else 0
    pipe.send((surveys, peak_bytes(step) if name in WITH_MEMORY else None))


def start(names, size):
    """A pipe to each contender. On a CPU they are forked from one process that has done the slow imports."""
    context = multiprocessing.get_context("forkserver" if DEVICE.type == "cpu" else "spawn")
    context.set_forkserver_preload(["torch", "transformers.models.gpt2.modeling_gpt2"])
    pipes = {}
    for name in names:
        pipes[name], theirs = context.Pipe()
        context.Process(target=contend, args=(name, size, theirs), daemon=True).start()
        theirs.close()  # so that a contender's death is an error here
    for pipe in pipes.values():
        pipe.recv()
    return pipes


def ask(pipe, goes_on=True):
    pipe.send(goes_on)
    return pipe.recv()


def race(timers, steps):
    """Each contender's seconds, by turn. Those that are not among `OURS` sit most turns out."""
    for name, timer in timers.items():
        for _ in range(WARM_UP if name in OURS else 1):
            timer()
    times = {name: {} for name in timers}
    for turn in range(steps):
        is_for_all = turn % max(steps // SLOW_TURNS, 1) == 0
        names = deque(name for name in timers if is_for_all or name in OURS)
        names.rotate(turn)  # nobody always follows the same one
        for name in names:
            times[name][turn] = timers[name]()
    return times


def report(names, size, steps):
    pipes = start([name for name in names if name != LENS], size)
    timers = {name: functools.partial(ask, pipe) for name, pipe in pipes.items()}
    if LENS in names:
        timers[LENS] = functools.partial(seconds, lensed(gpt2(*size)))
    times = race(timers, steps)
    extras = {name: ask(pipe, goes_on=False) for name, pipe in pipes.items()}
    base = statistics.mean(times["bare"].values())
    print(f"  a bare fp32 step: {base * 1e3:.1f} ms")
    for name in names[1:]:
        surveys, peak = extras.get(name, (0, None))
        ratio = (statistics.mean(times[name].values()) + surveys) / base
        memory = f", peak memory {peak / extras['bare'][1]:.2f}x" if peak else ""
        print(f"  {name}: {ratio:.3f}x over {len(times[name])} steps{memory}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="how many to time")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--tools", nargs="+", choices=["ours", "others"], default=["ours", "others"])
    options = parser.parse_args()
    names = list(OURS) if "ours" in options.tools else ["bare"]
    if "others" in options.tools:
        names += OTHERS
        names += [LENS] if importlib.util.find_spec("torchlens") else []
    print(f"torch {torch.__version__} on {MACHINE}")
    for label in options.sizes:
        *size, steps = SIZES[label]
        print(label)
        report(names, tuple(size), options.steps or steps)
