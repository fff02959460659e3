"""Run a real trainer in a process of its own, with or without the launcher."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
LAUNCHER = ("-m", "ampinspect", "run")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def python(*arguments, shims=""):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(HERE / "shims"), str(HERE), str(HERE.parents[1])]),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "SHIMS": shims,
    }
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True, timeout=600
    )
    assert "a fault of its own" not in done.stderr and "Could not write" not in done.stderr, done.stderr
    return done


def last_line(done):
    """The launcher's, which ends the job's standard error and is its only one."""
    assert done.stderr.count("The report is") <= 1, done.stderr[-8000:]
    return done.stderr.splitlines()[-1]


def source_line():
    """The line of code that a launched run has named."""
    found = json.loads(Path("ampinspect-out/diagnosis.json").read_text())
    folders = [Path.cwd(), *map(Path, sys.path), *Path(__file__).parent.glob("**")]  # the path is a relative one
    path = next(folder / found["file"] for folder in folders if (folder / found["file"]).is_file())
    return path.read_text().splitlines()[found["line"] - 1]


def diagnosis(done):
    """The module and the cause that a launched run has left."""
    assert Path("ampinspect-out/report.html").exists(), done.stdout[-3000:] + done.stderr[-5000:]
    found = json.loads(Path("ampinspect-out/diagnosis.json").read_text())
    return found["module"], found["cause"]
