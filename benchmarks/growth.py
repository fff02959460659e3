"""How time and memory grow with the length of a run and with the number of modules, and what importing costs."""

import statistics
import subprocess
import sys
import tempfile

import psutil
from common import bare_step, seconds, stack, stepped_stack

import ampinspect


def long_run(name, ten_thousand_steps):
    for done in range(10_000, 100_001, 10_000):
        spent, memory = seconds(ten_thousand_steps), psutil.Process().memory_info().rss
        if done in (10_000, 20_000, 100_000):
            print(f"{name}, up to step {done:,}: {spent / 10:.2f} ms a step, {memory / 2**20:.0f} MiB resident")


def importing(names):
    script = f"import time, torch; t = time.perf_counter(); import ampinspect; {names}; print(time.perf_counter() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3))


if __name__ == "__main__":
    for names in ("pass", "ampinspect.watch", "ampinspect.Inspector"):
        print(f"import ampinspect; {names}: {importing(names):.3f} s on top of torch")
    for blocks in (75, 250, 750):
        inspector = stepped_stack(blocks)
        each = statistics.mean(seconds(inspector.step) for _ in range(20))
        print(
            f"{4 * blocks + 1:,} modules: {each * 1e3:.0f} ms a step, {each * 1e6 / (4 * blocks + 1):.0f} us a module"
        )
    inspector, job = stepped_stack(1), stack(1)
    long_run("Inspector", lambda: inspector.run(10_000))
    with tempfile.TemporaryDirectory() as out, ampinspect.watch(job["model"], job["optimizer"], out=out):
        long_run("watch", lambda: [bare_step(job) for _ in range(10_000)])
