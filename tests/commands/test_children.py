"""A job of several processes has one diagnosis, one last line and one exit status."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

OUT = Path("ampinspect-out")
LAUNCHER = (sys.executable, "-m", "ampinspect", "run")
TRAINER = """
import multiprocessing, os, signal, subprocess, sys, torch

def train(bad_step=None, checks=False, rank=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 1))
    model[0].weight.data *= 1000
    if rank is not None:
        torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(4):
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(8, 4) * (1000 if step == bad_step else 1)).float().square().mean()
        assert loss.isfinite() or not checks, "the loss is NaN"
        model.zero_grad()
        loss.backward()

def on_rank(rank, checks):
    train(2 if rank == 1 else None, checks, rank)
    torch.distributed.destroy_process_group()

def in_a_child(method, *arguments, task=train):
    child = multiprocessing.get_context(method).Process(target=task, args=arguments)
    child.start()
    return child
"""
FOUND = ("[ampinspect] Step 2: fp16 overflow in 0 ", "[ampinspect] Step 2: fp16 overflow in module 0 ")


@pytest.fixture(autouse=True)
def project(in_a_new_folder, monkeypatch):
    Path("trainer.py").write_text(TRAINER)
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def launched(code, *arguments):
    """The finished job, and its last line. `arguments` go before train.py."""
    Path("train.py").write_text(f"from trainer import *\nif __name__ == '__main__':\n    {code}\n")
    done = subprocess.run([*LAUNCHER, *arguments, "train.py"], capture_output=True, text=True, timeout=300)
    assert "a fault of its own" not in done.stderr, done.stderr
    assert done.stderr.count("The report is") <= 1, done.stderr
    return done, done.stderr.splitlines()[-1]


def diagnosis(folder=OUT):
    found = json.loads((folder / "diagnosis.json").read_text())
    assert (folder / "report.html").exists() and not list(folder.glob("*.bak*"))
    return found["step"], found["rank"], found["module"]


def torchrun():
    return ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={os.environ['MASTER_PORT']}"]


@pytest.mark.parametrize(
    "code",
    [
        "in_a_child('fork', 2, True).join()",
        pytest.param("train(); in_a_child('fork', 2)", marks=pytest.mark.long),
        pytest.param("in_a_child('forkserver', 2).join()", marks=pytest.mark.slow),
        pytest.param("os.wait() if os.fork() else (train(2), os._exit(0))", marks=pytest.mark.long),
        pytest.param("os.wait() if os.fork() else train(2)", marks=pytest.mark.slow),
    ],
)
def test_a_forked_child_is_diagnosed(code):
    done, last = launched(code)
    assert last.startswith(FOUND) and "A fix" in last and done.returncode == 0, done.stderr
    assert diagnosis() == (2, 0, "0")


@pytest.mark.long
def test_the_options_reach_a_child_in_another_folder():
    Path("elsewhere").mkdir()
    Path("elsewhere/trainer.py").write_text(TRAINER)
    code = "subprocess.run([sys.executable, '-c', 'import trainer; trainer.train(2)'], cwd='elsewhere')"
    done, last = launched(code, "--out", "found", "--on-failure", "raise", "--trace", "--steps", "1:3")
    assert last.startswith(FOUND) and done.returncode == 1 and diagnosis(Path("found")) == (2, 0, "0"), done.stderr


@pytest.mark.long
def test_a_spawned_rank_raises_and_the_other_is_killed():
    done, last = launched("torch.multiprocessing.spawn(on_rank, [True], nprocs=2)")
    assert last.startswith(FOUND) and done.returncode == 1 and diagnosis() == (2, 1, "0"), done.stderr


@pytest.mark.parametrize(
    "inner", [pytest.param((), marks=pytest.mark.slow), pytest.param(LAUNCHER[1:], marks=pytest.mark.long)]
)
def test_torchrun_also_with_a_launcher_on_each_rank(inner):
    done, last = launched("on_rank(int(os.environ['RANK']), True)", "--trace", *torchrun(), *inner)
    assert last.startswith(FOUND) and done.returncode == 1 and diagnosis() == (2, 1, "0"), done.stderr
    assert done.stderr.count("[ampinspect]") == 2, done.stderr


OTHER_RANK = "subprocess.Popen([sys.executable, '-c', 'import trainer; trainer.train(2, True, 1)'])"


@pytest.mark.long
def test_a_launcher_that_is_a_rank_is_killed_for_another_ranks_failure():
    code = f"other = {OTHER_RANK}\n    try: train(rank=0)\n    finally: other.wait(); os.kill(os.getpid(), 9)"
    done, last = launched(code, "--trace")
    assert last.startswith(FOUND) and done.returncode == -9 and diagnosis() == (2, 1, "0"), done.stderr


@pytest.mark.slow
def test_accelerate_launch():
    done, last = launched("train(2)", "accelerate", "launch", "--cpu", "--num_processes=1")
    assert last.startswith(FOUND) and done.returncode == 0, done.stderr


LIGHTNING = """
import lightning, torch

class Job(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, *_):
        return self.net(torch.randn(2, 4)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=3, barebones=True)
trainer.fit(Job(), torch.utils.data.DataLoader(range(20)))
"""


@pytest.mark.slow
def test_lightnings_own_subprocess_is_waited_for():
    done, last = launched(f"exec({LIGHTNING!r})")
    assert "3 steps without a failure" in last and "All 2 processes" in last, done.stderr


@pytest.mark.long
def test_of_independent_children_the_earliest_step_is_the_jobs():
    done, last = launched("[in_a_child('fork', step).join() for step in (None, 2, 3)]", "--trace")
    assert last.startswith(FOUND) and "Another process failed too. Step 3" in last and diagnosis() == (2, 0, "0")
    assert done.stderr.count("[ampinspect]") == 2, done.stderr


@pytest.mark.parametrize(
    "ending",
    [
        "os.kill(os.getpid(), 9)",
        pytest.param("(signal.signal(15, lambda *_: sys.exit()), signal.raise_signal(15))", marks=pytest.mark.long),
    ],
)
def test_no_word_of_health_if_a_child_was_killed(ending):
    done, last = launched(f"train(); in_a_child('fork', task=lambda: (train(), {ending})).join()")
    assert "no verdict" in last and "without a failure" not in done.stderr and done.returncode == 0


@pytest.mark.long
def test_the_last_line_follows_the_warning_of_what_a_killed_child_has_leaked():
    lock = "multiprocessing.get_context('spawn').Lock()"
    done, last = launched(
        f"{lock}; in_a_child('fork', task=lambda: ({lock}, train(), os.kill(os.getpid(), 9))).join(); sys.exit(3)"
    )
    assert "leaked semaphore" in done.stderr and "no verdict" in last and done.returncode == 3


@pytest.mark.parametrize(
    ("module", "status", "said"),
    [
        pytest.param("0", 0, "without a failure", marks=pytest.mark.long),
        pytest.param("0.weigh", 2, "No module matches", marks=pytest.mark.slow),
    ],
)
def test_the_patch_is_judged_for_the_whole_job(module, status, said):
    Path("p.json").write_text(json.dumps({"version": 1, "modules": [module]}))
    done, _ = launched("in_a_child('fork', 2).join()", "--patch", "p.json", "python")
    assert done.returncode == status and said in done.stderr, done.stderr


LOADS = """
from trainer import *

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        torch.nn.Linear(1, 1)(torch.tensor([torch.nan]))
        return any(name.startswith("ampinspect") for name in sys.modules)

if __name__ == "__main__":
    for method in ("fork", "spawn"):
        print(*torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=method))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(abs, range(4))
    train()
"""


@pytest.mark.long
def test_workers_are_left_alone():
    Path("loads.py").write_text(LOADS)
    done = subprocess.run([*LAUNCHER, "loads.py"], capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["tensor([True])", "tensor([False])"]  # a fork has its parent's modules
    (line,) = done.stderr.splitlines()
    assert "Watched 4 steps without a failure" in line and "processes" not in line
