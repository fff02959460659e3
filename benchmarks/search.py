"""What a diagnosis and a fix cost on flan-t5-small, in seconds and in its fp32 steps."""

import argparse
import statistics
from pathlib import Path

import plain_loop
import torch
import transformers
from common import DEVICE, MACHINE, bare_step, seconds

from ampinspect import Inspector

flan_t5_small = plain_loop.load(Path(__file__).parent.parent / "tests/real/flan_t5_small.py")


def fp32_step():
    job = flan_t5_small.build()
    job["model"].to(DEVICE)
    job["batches"] = [{name: tensor.to(DEVICE) for name, tensor in job["batches"][0].items()}]
    return statistics.median([seconds(lambda: bare_step(job)) for _ in range(7)][2:])


def report(name, work, unit):
    results = []
    taken = seconds(lambda: results.append(work()))
    print(f"  {name}: {taken:.1f} s, or {taken / unit:.0f} steps", flush=True)
    return results[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--verify", type=int, nargs="+", default=[8], help="a search for each of these numbers of steps"
    )
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    unit = fp32_step()
    print(f"flan-t5-small on {MACHINE}: an fp32 step takes {unit:.2f} s")
    torch.manual_seed(0)
    inspector = Inspector(**flan_t5_small.build(), device=DEVICE)
    diagnosis = report("run to the diagnosis", lambda: inspector.run(1), unit)
    assert diagnosis.cause == "overflow"
    for steps in options.verify:
        fix = report(f"suggest_fix({steps})", lambda steps=steps: inspector.suggest_fix(steps), unit)
        assert fix.modules and fix.verified_steps == steps
