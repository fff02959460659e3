"""The figures in docs/logs.md. Run it as `PYTHONPATH=tests/support python benchmarks/logs.py [--full] [--times N]`.

Each log is generated at two sizes, and read in a fresh process. The time is that process's CPU time, which other work
on the machine disturbs less than it does the clock. A scaled figure is the time for the larger log, and the rest of the
way at the rate between the two.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from long_logs import TEXT_FORMATS, events, training

# Runs one way in, and then says what that cost.
READER = """
import resource, sys, time
import ampinspect, ampinspect.cli
path, way = sys.argv[1:]
if way == "python":
    print(ampinspect.read_log(path))
else:
    ampinspect.cli.main(["log", "-" if way == "pipe" else path])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.process_time(), peak)
"""
WAYS = {"python": "`read_log`", "command": "`ampinspect log PATH`", "pipe": "`ampinspect log -`"}
FORMATS = {**TEXT_FORMATS, "TensorBoard events": events}
TARGETS = {"fairseq": (1000, 60), "CSV": (100, 10)}  # the full size in MB, and its seconds


class Cost(NamedTuple):
    megabytes: float
    seconds: float
    peak: float  # MB


def grow(path, blocks, megabytes):
    with path.open("ab") as file:
        while file.tell() < megabytes * 1e6:
            for block in itertools.islice(blocks, 100):
                file.write(block.encode() if isinstance(block, str) else block)


def measure(path, way):
    with path.open("rb") as file:
        command = [sys.executable, "-c", READER, path, way]
        output = subprocess.run(command, stdin=file, check=True, capture_output=True, text=True).stdout
    assert output.startswith(("Normal back-off", "No failure")), output
    seconds, peak = map(float, output.split()[-2:])
    return Cost(path.stat().st_size / 1e6, seconds, peak / 1e6)


def costs(name, sizes, ways):
    """For each way in, the cost of one log at each of these sizes."""
    blocks = map(FORMATS[name], training())
    found = {way: [] for way in ways}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.log")
        for megabytes in sizes:
            grow(path, blocks, megabytes)
            for way in ways:
                found[way].append(measure(path, way))
    return found


def scaled(small, large, megabytes):
    rate = (large.seconds - small.seconds) / (large.megabytes - small.megabytes)
    return large.seconds + rate * (megabytes - large.megabytes)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def both(small, large):
    """The cells for a log at two sizes."""
    return (
        f"{small.megabytes:,.0f}, {large.megabytes:,.0f}",
        f"{small.seconds:.2f}, {large.seconds:.2f}",
        f"{small.peak:.0f}, {large.peak:.0f}",
    )


def targets(full, times):
    row("Log", "Read by", "Sizes (MB)", "CPU time (s)", "Peak memory (MB)", "At full size (s)", "Target (s)")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name, (megabytes, target) in TARGETS.items():
        sizes = [megabytes / 10, megabytes] if full else [4 * times, 40 * times]
        for way, (small, large) in costs(name, sizes, WAYS).items():
            figure = f"{large.seconds:.1f}, measured" if full else f"{scaled(small, large, megabytes):.1f}, scaled"
            row(f"{name}, {megabytes:,} MB", WAYS[way], *both(small, large), figure, str(target))


def formats(times):
    row("Log", "Sizes (MB)", "CPU time (s)", "Peak memory (MB)", "Seconds for 1 GB, scaled")
    print("|---|--:|--:|--:|--:|")
    for name in FORMATS:
        small, large = costs(name, [2 * times, 8 * times], ["python"])["python"]
        row(name, *both(small, large), f"{scaled(small, large, 1000):.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--full", action="store_true", help="read 1 GB of text and 100 MB of table, in place of scaling"
    )
    parser.add_argument("--times", type=int, default=1, metavar="N", help="make the other logs N times as large")
    options = parser.parse_args()
    targets(options.full, options.times)
    print()
    formats(options.times)
