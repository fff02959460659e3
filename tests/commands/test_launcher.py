"""`ampinspect run` and `ampinspect report`, in real processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SUPPORT, TESTS

from ampinspect.cli import main

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
LAUNCHER, OUT = ("-m", "ampinspect", "run"), Path("ampinspect-out")


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


@pytest.mark.long
def test_from_a_failure_to_a_patched_run_and_a_report(capsys):
    script = [TESTS / "train_case.py", TESTS / "cases/moe_gate_exp_overflow.py"]
    plain, launched = python(*script), python(*LAUNCHER, *script)
    assert (launched.stdout, launched.returncode) == (plain.stdout, 0) and "not finite" in plain.stdout
    (capture,) = OUT.glob("capture-*")
    files = {"diagnosis.json", "findings.json", "report.html", "precision.json", "repro.py", capture.name}
    assert {path.name for path in OUT.iterdir()} == files
    assert "shrinking_headroom" in [one["kind"] for one in json.loads((OUT / "findings.json").read_text())]
    found = json.loads((OUT / "diagnosis.json").read_text())
    assert (found["module"], found["cause"], found["op"]) == ("encoder.moe.gate", "overflow", "exp")
    assert "Verified fix" in (OUT / "report.html").read_text(encoding="utf-8") and "--patch" in launched.stderr

    patched = python(*LAUNCHER, "--patch", OUT / "precision.json", *script)
    assert patched.stdout.endswith("] None\n") and "Applied" in patched.stderr and "without a failure" in patched.stderr

    assert main(["report", str(capture), "--out", "sent.html"]) == 0
    assert "fp16 overflow in encoder.moe.gate" in capsys.readouterr().out
    assert "fp16 overflow in encoder.moe.gate" in Path("sent.html").read_text(encoding="utf-8")
    assert main(["report", str(capture), "--out", str(capture)]) == main(["report", "sent.html"]) == 2


IN_A_THREAD = """
import concurrent.futures, sys, threading, time
sys.path.append(sys.argv[1])
import plain_loop

def train():
    time.sleep(1)
    plain_loop.train(plain_loop.load(sys.argv[1] + "/../cases/t5_ffn_overflow.py"))

idle = concurrent.futures.ThreadPoolExecutor(1)
idle.submit(int)
threading.Thread(target=train).start()
"""


@pytest.mark.long
def test_it_waits_for_the_scripts_threads_as_python_does():
    Path("train.py").write_text(IN_A_THREAD)
    done = python(*LAUNCHER, "--on-failure", "raise", "train.py", SUPPORT, timeout=200)
    assert done.returncode == 1 and "fp16 overflow in blocks.2.ffn.down" in done.stderr


SHOWS_ITSELF = """
import atexit, pickle, sys, sibling
class Own: pass
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))).__name__))
print(__name__, __file__, sys.argv, sys.path[0], "torch" in sys.modules, sys.stdin.read())
"""


@pytest.mark.parametrize("ending", ["", "sys.exit(7)", "sys.exit('no data')", "1 / 0", "def"])
def test_the_script_cannot_tell(ending):
    Path("code").mkdir()
    Path("code/sibling.py").touch()
    Path("code/train.py").write_text(SHOWS_ITSELF + ending)
    command = ["code/train.py", "--out", "x", "-m", "--", "-h", "a b"]
    plain, launched = (python(*first, *command, input="piped") for first in ((), LAUNCHER))
    assert (launched.stdout, launched.returncode) == (plain.stdout, plain.returncode) and not OUT.exists()
    assert "".join(line for line in launched.stderr.splitlines(True) if "[ampinspect]" not in line) == plain.stderr


def test_a_module_and_a_command_on_the_path():
    Path("train.py").write_text("#!/usr/bin/env python\nimport sys\nprint(__name__, sys.argv[1:])")
    assert python(*LAUNCHER, "-m", "train", "--out", "--", "1").stdout == "__main__ ['--out', '--', '1']\n"
    Path("bin").mkdir()
    Path("train.py").rename("bin/my-train").chmod(0o755)
    assert python(*LAUNCHER, "my-train", "1", env=os.environ | {"PATH": "bin"}).stdout == "__main__ ['1']\n"


DIES = """
import logging, os, sys
os.environ["OMP_NUM_THREADS"] = "1"
logging.basicConfig(stream=sys.stdout, level=logging.INFO)
import safetensors.torch  # which imports torch when it is half loaded itself
import torch
os.chdir("..")
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 2))
torch.nn.init.constant_(model[0].weight, 300)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
print(torch.get_num_threads())
with torch.autocast("cpu", torch.float16):
    loss = model(torch.full((2, 4), 300.0)).float().mean()
assert loss.isfinite() or sys.argv[1:], "the loss is NaN"
loss.backward()
print("went on")
"""


@pytest.mark.parametrize(("arguments", "error"), [([], "AssertionError"), (["on"], "TrainingFailure")])
@pytest.mark.long
def test_a_script_that_dies_leaves_its_diagnosis_where_it_started(arguments, error):
    Path("train.py").write_text(DIES)
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    done = python(*LAUNCHER, "--out", "found", "--on-failure", "raise", "train.py", *arguments, env=environment)
    assert (done.stdout, done.returncode) == ("1\n", 1) and error in done.stderr
    assert json.loads(Path("found/diagnosis.json").read_text())["module"] == "0"
    assert list(json.loads(Path("found/precision.json").read_text())["modules"]) == ["0"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "Give the script"),
        (["absent.py"], "no script absent.py"),
        (["--patch", "p.json", "-m", "x"], "no config p.json"),
    ],
)
def test_a_command_that_cannot_run(arguments, said, capsys):
    assert main(["run", *arguments]) == 2 and said in capsys.readouterr().err


def test_a_patch_for_another_model_is_never_silent():
    Path("train.py").write_text(DIES)
    Path("p.json").write_text('{"version": 1, "modules": ["gate"]}')
    done = python(*LAUNCHER, "--patch", "p.json", "train.py", "on")
    assert "went on" in done.stdout and "No module matches 'gate'" in done.stderr.splitlines()[-2]
    assert done.returncode == 2


ON_RANKS = """
import sys, torch
torch.distributed.init_process_group("gloo")
rank, layers = torch.distributed.get_rank(), [torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 1)]
layers[0].weight.data *= 1000
model, lost = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers)), 0
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
for step in range(8):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.randn(8, 4) * (1000 if rank == int(sys.argv[1]) and step > 3 else 1)).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    lost += not loss.isfinite()
sys.stdout.write(f"{rank}:{lost} ")
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("guilty", [pytest.param(0, marks=pytest.mark.long), 1])
def test_under_torchrun_the_guilty_rank_writes_and_all_heal(guilty):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    Path("train.py").write_text(ON_RANKS)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = python(*torchrun, *LAUNCHER, "--on-failure", "heal", "train.py", guilty, env=environment, timeout=300)
    assert (done.returncode, sorted(done.stdout.split())) == (0, [f"{rank}:{rank == guilty:d}" for rank in (0, 1)]), (
        done.stderr
    )
    assert json.loads((OUT / "diagnosis.json").read_text())["rank"] == guilty and done.stderr.count("has healed") == 1
    assert "Verified fix" in (OUT / "report.html").read_text(encoding="utf-8") and not list(OUT.glob("*.bak*"))


FAILS_TWICE = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 1))
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", init_scale=8)
for size in (1.0, 1e6, 1.0, torch.nan):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.full((2, 2), size)).float().square().mean()
    scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
"""


@pytest.mark.long
def test_the_last_line_does_not_call_a_run_healed_that_failed_again():
    Path("train.py").write_text(FAILS_TWICE)
    last = python(*LAUNCHER, "--on-failure", "heal", "train.py").stderr.splitlines()[-1]
    assert "Step 1 was healed, but step 3 failed after that." in last


def test_a_module_is_still_main_in_its_exit_handlers():
    Path("job.py").write_text(
        "import atexit, pickle, sys\n"
        "class Own: pass\n"
        "atexit.register(lambda: print(len(pickle.dumps(Own())), sys.argv, __spec__.name))\n"
    )
    plain, launched = python("-m", "job", "x"), python(*LAUNCHER, "-m", "job", "x")
    assert launched.stdout == plain.stdout != ""


KILLED_IN_THE_SEARCH = """
import os, sys
sys.path.append(sys.argv[1])
from launched import train
from loops import batch, loud_model
from ampinspect.watching import healing

healing.suggest_fix = lambda *_, **__: os._exit(137)
train(loud_model(), batch(loud=True))
"""


def test_a_job_that_is_killed_in_the_search_leaves_its_diagnosis():
    Path("job.py").write_text(KILLED_IN_THE_SEARCH)
    done = python(*LAUNCHER, "job.py", SUPPORT)
    assert done.returncode == 137 and "Step 0: fp16 overflow in 1" in done.stderr
    assert json.loads((OUT / "diagnosis.json").read_text())["module"] == "1" and list(OUT.glob("capture-*"))


LATE_COMPILER = """
import os, sys, torch
print("torch._dynamo" in sys.modules)
os.environ["TORCHDYNAMO_VERBOSE"] = "1"
sys.path.append(sys.argv[1])
from launched import train
from loops import batch, loud_model

torch.manual_seed(0)
train(torch.compile(loud_model(), backend="eager", fullgraph=True), batch(), batch(loud=True))
print(torch._dynamo.config.verbose)
"""


@pytest.mark.long
def test_the_script_is_the_first_to_import_the_compiler():
    Path("job.py").write_text(LATE_COMPILER)
    done = python(*LAUNCHER, "job.py", SUPPORT)
    assert done.stdout.split() == ["False", "True"] and "Step 1: fp16 overflow in 1" in done.stderr
