"""How time and memory grow at ten times the modules, the calls in a step and the steps, and what importing costs.

Each figure is from a process of its own: its CPU time, and what its peak resident memory has gained, since the imports.
Growth in proportion gives at most 10x.
"""

import argparse
import contextlib
import json
import resource
import subprocess
import sys
import tempfile
import time

import torch
from common import bare_step, stack

SIZES = {  # blocks of four modules, model calls in a step, and steps
    "modules": [(75, 1, 5), (750, 1, 5)],
    "calls": [(1, 100, 2), (1, 1000, 2)],
    "steps": [(1, 1, 200), (1, 1, 2000)],
}
LAUNCHERS = {"launcher": [], "launcher --trace": ["--trace"]}
WAYS = ["Inspector", "watch", *LAUNCHERS]


def job_of(blocks, calls):
    def loss_fn(model, x):
        return torch.stack([model(x).mean() for _ in range(calls)]).mean()

    return stack(blocks) | dict(loss_fn=loss_fn)


def train(way, job, steps):
    import ampinspect

    if way == "Inspector":
        ampinspect.Inspector(**job, init_scale=1).run(steps)
        return
    # Asked to raise, a watcher never records less, so this is the growth of the whole record.
    watcher = ampinspect.watch(job["model"], job["optimizer"], on_failure="raise") if way == "watch" else None
    with watcher or contextlib.nullcontext():
        for _ in range(steps):
            bare_step(job)


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure_here(way, kind):
    """The smaller size comes first, so the peak after each is that size's own."""
    train(way, job_of(1, 1), 2)  # for the imports
    memory = peak_mib()
    figures = []
    for blocks, calls, steps in SIZES[kind]:
        job = job_of(blocks, calls)
        start = time.process_time()
        train(way, job, steps)
        figures.append((time.process_time() - start, peak_mib() - memory))
    print(json.dumps(figures))


def report(way, kind):
    launcher = ["-m", "ampinspect", "run", *LAUNCHERS[way]] if way in LAUNCHERS else []
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, __file__, "--here", way, kind]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    (seconds, mib), (more_seconds, more_mib) = json.loads(output)
    times = f"{seconds:.2f} s to {more_seconds:.2f} s, {more_seconds / seconds:.1f}x"
    print(f"  {way}: {times}; {mib:.0f} MiB to {more_mib:.0f} MiB", flush=True)


def importing(names):
    script = f"import time, torch; t = time.perf_counter(); import ampinspect; {names}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--here", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        measure_here(*options.here)
    else:
        for names in ("pass", "ampinspect.watch", "ampinspect.Inspector"):
            print(f"import ampinspect; {names}: {importing(names):.3f} s on top of torch")
        for kind, sizes in SIZES.items():
            print(" and ".join(f"{4 * b + 1:,} modules x {c:,} calls x {s:,} steps" for b, c, s in sizes))
            for way in options.ways:
                report(way, kind)
