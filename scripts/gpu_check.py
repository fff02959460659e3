"""Check ampinspect on this machine's GPU: the `gpu` tests, the cases and the benchmarks, in one table.

    python scripts/gpu_check.py

It needs torch, transformers and pytest, no network and no install. With `--device cpu`, stand-ins take the place of
CUDA's kernels. That checks this script, and says nothing about a GPU.
"""

import argparse
import contextlib
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
SEARCHED = [str(ROOT), str(ROOT / "tests")]
FIELDS = ("cause", "phase", "module", "line", "fp32_fixes")
NOT_RUN = "not run: out of time"


def run(arguments, device, deadline):
    """Whether a Python command passed, and what it printed."""
    path = os.pathsep.join([*SEARCHED, *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | dict(PYTHONPATH=path, BENCH_DEVICE=str(device), HF_HUB_OFFLINE="1")
    try:
        done = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=environment, timeout=max(deadline - time.monotonic(), 0),
            capture_output=True, text=True,
        )  # fmt: skip
    except subprocess.TimeoutExpired as expired:
        return False, f"{(expired.stdout or b'').decode()}\n{NOT_RUN}"
    return done.returncode == 0, done.stdout + done.stderr[-3000:] * bool(done.returncode)


def answer(name, device, around=contextlib.nullcontext):
    """A case's diagnosis in short."""
    from helpers import JOBS, inspect_case

    inspector = inspect_case(name, device=device)
    with inspector, around():
        found = inspector.run(JOBS[name].STEPS)
    return " ".join(str(getattr(found, field)) for field in FIELDS) if found else "healthy"


def answer_on(name, device):
    from cuda_stand_ins import cuda_kernels

    if device.type == "cpu":
        return answer(name, device, cuda_kernels)
    return answer(name, device)


def compare_cases(device, most, deadline):
    """Print a row for each case. Returns whether all agree."""
    from helpers import JOBS

    names, agreed = list(JOBS)[:most], 0
    print(f"{'case':32} {'agrees':7} {', '.join(FIELDS)}")
    for name in names:
        try:
            on_cpu, here = (
                (answer(name, "cpu"), answer_on(name, device)) if time.monotonic() < deadline else ("", NOT_RUN)
            )
        except Exception as error:
            on_cpu, here = "", f"raised {error!r:.200}"
        agreed += here == on_cpu
        detail = f"; on the CPU: {on_cpu}" * (on_cpu not in ("", here))
        print(f"{name:32} {'yes' if here == on_cpu else 'NO':7} {here}{detail}", flush=True)
    print(f"{agreed} of {len(names)} agree with the CPU.")
    return agreed == len(names)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--short", action="store_true", help="a few cases, and a few steps of a benchmark")
    parser.add_argument("--minutes", type=float, default=9.5, help="whatever does not fit in this time is left out")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.exit(2, "torch finds no CUDA GPU here. To try the script without one, pass --device cpu.\n")
    device, deadline = torch.device(options.device), time.monotonic() + 60 * options.minutes
    on_gpu, passed = device.type == "cuda", {}
    machine = torch.cuda.get_device_name() if on_gpu else "a CPU with stand-ins for CUDA's kernels. This is no GPU run"
    print(f"torch {torch.__version__} on {machine}.", flush=True)
    sys.path[:0] = SEARCHED
    logging.getLogger("ampinspect").setLevel(logging.ERROR)

    chosen = "gpu" if on_gpu else "not gpu"
    tests = ["-m", "pytest", "-q", "--tb=short", "--noconftest", "-p", "no:cacheprovider", "-m", chosen]
    passed["tests"], output = run([*tests, "-W", "default", "tests/test_gpu.py"], device, deadline)
    print(f"\n{output.strip()}\n", flush=True)
    passed["cases"] = compare_cases(device, 6 if options.short else None, deadline)
    speed = ["--steps", "2", "--sizes", "deep"] if options.short else ["--steps", "50"]
    benchmarks = {"steps": ["--tools", "ours", *speed], "memory": ["--layers", "2" if options.short else "128"]}
    for name, arguments in benchmarks.items():
        passed[f"{name} benchmark"], output = run([f"benchmarks/{name}.py", *arguments], device, deadline)
        print(f"\n{output.strip()}", flush=True)
    print("", *(f"{part:18} {'passed' if ok else 'FAILED'}" for part, ok in passed.items()), sep="\n")
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
