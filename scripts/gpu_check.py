"""Check ampinspect on this machine's GPU: the tests in tests/gpu, the cases and the benchmarks, in one table.

    python scripts/gpu_check.py

It needs torch, transformers, pytest and hypothesis, no network and no install. With `--pretend` it runs on the tests'
pretend GPUs. That checks this script, and says nothing about a GPU.
"""

import argparse
import importlib.util
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
SEARCHED = [str(ROOT), str(ROOT / "tests/support")]
FIELDS = ("cause", "phase", "module", "line", "fp32_fixes")
NOT_RUN = "not run: out of time"


def run(arguments, deadline):
    """Whether a Python command passed, and what it printed."""
    path = os.pathsep.join([*SEARCHED, *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | dict(PYTHONPATH=path, BENCH_DEVICE="cuda", HF_HUB_OFFLINE="1")
    try:
        done = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=environment, timeout=max(deadline - time.monotonic(), 0),
            capture_output=True, text=True,
        )  # fmt: skip
    except subprocess.TimeoutExpired as expired:
        return False, f"{(expired.stdout or b'').decode()}\n{NOT_RUN}"
    return done.returncode == 0, done.stdout + done.stderr[-3000:] * bool(done.returncode)


def answer(name, device):
    """A case's diagnosis in short."""
    from helpers import JOBS, inspect_case

    with inspect_case(name, device=device) as inspector:
        found = inspector.run(JOBS[name].STEPS)
    return " ".join(str(getattr(found, field)) for field in FIELDS) if found else "healthy"


def compare_cases(most, deadline):
    """Print a row for each case. Returns whether all agree."""
    from helpers import JOBS

    names, agreed = list(JOBS)[:most], 0
    print(f"{'case':32} {'agrees':7} {', '.join(FIELDS)}")
    for name in names:
        on_cpu, here = "", NOT_RUN
        try:
            if time.monotonic() < deadline:
                on_cpu, here = answer(name, "cpu"), answer(name, "cuda")
        except Exception as error:
            here = f"raised {error!r:.200}"
        agreed += here == on_cpu
        detail = "" if on_cpu in ("", here) else f"; on the CPU: {on_cpu}"
        print(f"{name:32} {'yes' if here == on_cpu else 'NO':7} {here}{detail}", flush=True)
    print(f"{agreed} of {len(names)} agree with the CPU.")
    return agreed == len(names)


def pytest_command(short):
    command = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-W", "default", "--disable-warnings"]
    command += ["-p", "no:benchmark"]  # if it is installed, it complains in each worker
    if importlib.util.find_spec("xdist") and not short:
        command += ["--numprocesses", str(min(os.cpu_count(), 8))]
    return [*command, "-m", "not slow and not download", "tests/gpu/test_basics.py" if short else "tests/gpu"]


def benchmarks(short):
    """The arguments of each. Times mean nothing on a pretend GPU, so there they only have to run."""
    if short or not torch.version.cuda:
        return {"steps": ["--tools", "ours", "--steps", "2", "--sizes", "deep"], "memory": ["--layers", "2"]}
    return {"steps": ["--tools", "ours", "--steps", "50"], "memory": []}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pretend", action="store_true", help="use pretend GPUs, in a CPU build of torch")
    parser.add_argument("--short", action="store_true", help="a few tests and cases, and a few steps of a benchmark")
    parser.add_argument("--minutes", type=float, default=9.5, help="whatever does not fit in this time is left out")
    options = parser.parse_args()
    sys.path[:0] = SEARCHED
    if options.pretend:
        import pretend_gpu

        if obstacle := pretend_gpu.obstacle():
            parser.exit(2, f"{obstacle}.\n")
        pretend_gpu.install()
        os.environ.update(pretend_gpu.environment())
    if not torch.cuda.is_available():
        parser.exit(2, "torch finds no CUDA GPU here. To try the script without one, pass --pretend.\n")
    deadline, passed = time.monotonic() + 60 * options.minutes, {}
    caveat = "" if torch.version.cuda else " This is no GPU run."
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}.{caveat}", flush=True)
    logging.getLogger("ampinspect").setLevel(logging.ERROR)

    passed["tests"], output = run(pytest_command(options.short), deadline)
    print(f"\n{output.strip()}\n", flush=True)
    passed["cases"] = compare_cases(6 if options.short else None, deadline)
    for name, arguments in benchmarks(options.short).items():
        passed[f"{name} benchmark"], output = run([f"benchmarks/{name}.py", *arguments], deadline)
        print(f"\n{output.strip()}", flush=True)
    print("", *(f"{part:18} {'passed' if ok else 'FAILED'}" for part, ok in passed.items()), sep="\n")
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
