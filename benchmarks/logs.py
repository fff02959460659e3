"""The figures in docs/logs.md. Run it as `python benchmarks/logs.py [MEGABYTES ...]`.

Each log is written to a temporary folder, read once in a fresh process, and deleted. The time is that process's CPU
time, which other work on the machine disturbs less than it does the clock.
"""

import io
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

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


def table():
    """Blocks of a CSV file, in each of which the loss scale falls once."""
    for start in itertools.count(0, 1000):
        rows = (f"{start + n},{4 + n / 997},{1 + n / 991},{64 if n == 500 else 128},0.0005\n" for n in range(1000))
        yield "step,train_loss,aux_loss,loss_scale,lr\n" * (not start) + "".join(rows)


def events():
    """Blocks of an event file with the same scales."""
    for start in itertools.count(0, 1000):
        writer = RecordWriter(block := io.BytesIO())
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for n, tag in itertools.product(range(1000), ["train/loss", "amp/loss_scale"]):
            value = {"tag": tag, "simple_value": 64 if n == 500 else 128}
            writer.write(Event(step=start + n, summary={"value": [value]}).SerializeToString())
        yield block.getvalue()


KINDS = {
    "fairseq log": lambda: training("\n"),
    "the same on one line": lambda: training(" "),
    "one line of other text": lambda: itertools.repeat("0.125 tensor " * 20_000 + OVERFLOW + " "),
    "CSV table": table,
    "TensorBoard events": events,
}
DENSE = ("CSV table", "TensorBoard events")  # these hold far more records, so they get a tenth of each size


def measure(blocks, megabytes):
    with tempfile.TemporaryDirectory() as folder:
        path, written = Path(folder, "train.log"), 0
        with path.open("wb") as file:
            while file.tell() < megabytes * 1e6:
                file.write(block.encode() if isinstance(block := next(blocks), str) else block)
                written += 1
        output = subprocess.run([sys.executable, "-c", READER, path], check=True, capture_output=True, text=True).stdout
    seconds, peak, overflows = map(float, output.split())
    assert overflows == written, f"read {overflows} of {written} overflows"
    return seconds, peak / 1e6


if __name__ == "__main__":
    print("| Log | Size (MB) | CPU time (s) | s per GB | Peak memory (MB) |\n|---|--:|--:|--:|--:|")
    for kind, blocks in KINDS.items():
        for size in map(int, sys.argv[1:] or [10, 100, 1000]):
            megabytes = max(1, size // 10) if kind in DENSE else size
            seconds, peak = measure(blocks(), megabytes)
            print(
                f"| {kind} | {megabytes:,} | {seconds:.1f} | {1000 * seconds / megabytes:.0f} | {peak:.0f} |",
                flush=True,
            )
