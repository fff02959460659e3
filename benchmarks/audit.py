"""What an audited step of distilgpt2 costs, in time and in memory. Each way of running has a process of its own."""

import contextlib
import multiprocessing
import resource
import statistics
import sys
import time
from pathlib import Path

import plain_loop
import torch
from common import DEVICE, MACHINE, bare_step, seconds

import ampinspect

distilgpt2 = plain_loop.load(Path(__file__).parents[1] / "tests/real/distilgpt2.py")
STEPS = 5
WAYS = ["bare fp32", "bare bf16", "watch(trace=True)", "watch(audit=True)", "Inspector.audit()"]


def timed(work):
    """On a CPU, the time of this process alone, so that other work on the machine counts less."""
    start = time.process_time()
    elapsed = seconds(work)
    return elapsed if DEVICE.type == "cuda" else time.process_time() - start


def peak_bytes():
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated(DEVICE)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(way):
    torch.manual_seed(0)
    job = distilgpt2.build()
    job["model"].to(DEVICE)
    job["batches"] = [torch.cat(job["batches"]).repeat(1, 4)[:4].to(DEVICE)]
    if way == "Inspector.audit()":
        with ampinspect.Inspector(**job) as inspector:
            return timed(lambda: inspector.audit(STEPS)) / STEPS, peak_bytes()
    dtype = None if way == "bare fp32" else torch.bfloat16
    is_watched = way.startswith("watch")
    with ampinspect.watch(trace=True, audit="audit" in way) if is_watched else contextlib.nullcontext():
        times = [timed(lambda: bare_step(job, dtype)) for _ in range(STEPS)]
    return statistics.median(times[1:]), peak_bytes()


if __name__ == "__main__":
    print(f"distilgpt2 on {MACHINE}, with a batch of 4 x 64")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        figures = dict(zip(WAYS, pool.map(measure, WAYS, chunksize=1), strict=True))
    for way, (step, peak) in figures.items():
        in_fp32, in_bf16 = (step / figures[bare][0] for bare in WAYS[:2])
        print(f"  {way:18} {step:5.2f} s, {in_fp32:4.1f} fp32 steps, {in_bf16:4.1f} bf16 steps, {peak / 2**30:.1f} GiB")
