import sys
from pathlib import Path

import manual
import pytest
import torch
from launching import LAUNCHER, diagnosis, python
from onmt import train_single
from onmt.bin import train
from opennmt_job import CULPRIT, LAST, plant_an_overflow, write_config

from ampinspect.checkpoints.reading import read_checkpoint
from ampinspect.numerics.autocast import cuda_numerics


@pytest.fixture(autouse=True)
def six_steps(project, monkeypatch):
    """Without a GPU OpenNMT's fp16 means fp32, so it gets the CPU's autocast and scaler in place of CUDA's."""
    monkeypatch.setattr(torch.cuda.amp, "autocast", lambda enabled=True: torch.autocast("cpu", torch.half, enabled))
    monkeypatch.setattr(torch.cuda.amp, "GradScaler", lambda: torch.amp.GradScaler("cpu", 128.0))
    monkeypatch.setattr(train_single, "build_model", train_single.build_model)  # the manual's script replaces it
    monkeypatch.setattr(sys, "argv", ["onmt_train", "-config", "config.yaml", "-train_steps", "6"])
    write_config()
    with cuda_numerics(torch.device("cpu")):
        train.main()


def updates_by_step_12():
    return torch.load("checkpoints/model_step_12.pt")["optim"]["optimizer"]["state"][0]["step"]


def test_a_healthy_checkpoint_resumes():
    names = manual.run("Inspecting an OpenNMT-py run")
    inspector, saved = names["inspector"], torch.load(LAST)
    assert inspector.restored == ("weights", "optimizer state", "step")
    assert names["model"].generator.weight.equal(saved["generator"]["weight"])
    assert inspector.run(15) is None and inspector.history[0].step == 6
    assert not all(record.skipped for record in inspector.history)


def plant():
    plant_an_overflow()
    sys.argv[-1:] = ["12", "-train_from", LAST]


def test_an_overflow_is_found_and_opennmt_trains_on_with_the_fix():
    plant()
    with cuda_numerics(torch.device("cpu")):
        train.main()
    assert updates_by_step_12() == 6 and "only 6 updates" in str(read_checkpoint("checkpoints/model_step_12.pt"))

    names = manual.run("Finding the fix", manual.run("Inspecting an OpenNMT-py run"))
    found, sweep = names["diagnosis"], names["sweep"]
    assert (found.step, found.cause, found.fp32_fixes) == (6, "overflow", True)
    assert found.module == CULPRIT and "onmt" in Path(found.file).parts
    assert (sweep.last_healthy.name, sweep.first_failing.name) == ("model_step_4.pt", "model_step_6.pt")

    with cuda_numerics(torch.device("cpu")):
        manual.run("Training on with OpenNMT-py")
    assert updates_by_step_12() == 12


def test_onmt_train_under_the_launcher():
    plant()
    launched = python(*LAUNCHER, *sys.argv, shims="opennmt")
    assert diagnosis(launched) == (CULPRIT, "overflow") and launched.returncode == 0 and updates_by_step_12() == 6
    patched = python(*LAUNCHER, "--patch", "ampinspect-out/precision.json", *sys.argv, shims="opennmt")
    assert "without a failure" in patched.stderr and updates_by_step_12() > 6, patched.stderr[-5000:]
