"""The figures in docs/logs.md. Run it as `python benchmarks/logs.py [MEGABYTES ...]`.

Each log is written to a temporary folder, read once in a fresh process, and deleted. The time is that process's CPU
time, which other work on the machine disturbs less than it does the clock.
"""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

READER = """
import resource, sys, time
import ampinspect
log = ampinspect.read_log(sys.argv[1])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.process_time(), peak, log.overflow_events)
"""
PREFIX = "2024-05-01 12:00:00 | INFO | "
OVERFLOW = PREFIX + "fairseq.trainer | NOTE: gradient overflow detected, ignoring gradient, setting loss scale to: 64.0"


def training(separator):
    """Blocks of a fairseq log in which every line counts, each with one overflow."""
    for start in itertools.count(0, 1000):
        lines = [
            f"{PREFIX}train_inner | epoch 001: {step:6} / 9999999 loss={4 + step % 97 / 100:.3f}, nll_loss=3.5, "
            f"ppl=11.3, wps=51234.5, ups=1.9, wpb=27000, bsz=900, num_updates={step}, lr=0.0005, gnorm=0.61, "
            "loss_scale=128, train_wall=52, wall=1234"
            for step in range(start + 1, start + 1001)
        ]
        yield separator.join([*lines, OVERFLOW, ""])


KINDS = {
    "fairseq log": lambda: training("\n"),
    "the same on one line": lambda: training(" "),
    "one line of other text": lambda: itertools.repeat("0.125 tensor " * 20_000 + OVERFLOW + " "),
}


def measure(blocks, megabytes):
    with tempfile.TemporaryDirectory() as folder:
        path, written = Path(folder, "train.log"), 0
        with path.open("w") as file:
            while file.tell() < megabytes * 1e6:
                file.write(next(blocks))
                written += 1
        output = subprocess.run([sys.executable, "-c", READER, path], check=True, capture_output=True, text=True).stdout
    seconds, peak, overflows = map(float, output.split())
    assert overflows == written, f"read {overflows} of {written} overflows"
    return seconds, peak / 1e6


if __name__ == "__main__":
    print("| Log | Size (MB) | CPU time (s) | s per GB | Peak memory (MB) |\n|---|--:|--:|--:|--:|")
    for kind, blocks in KINDS.items():
        for megabytes in map(int, sys.argv[1:] or [10, 100, 1000]):
            seconds, peak = measure(blocks(), megabytes)
            print(
                f"| {kind} | {megabytes:,} | {seconds:.1f} | {1000 * seconds / megabytes:.0f} | {peak:.0f} |",
                flush=True,
            )
