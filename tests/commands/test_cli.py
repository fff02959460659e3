import json
import shutil
import subprocess
import sys
import sysconfig

import pytest
from helpers import ROOT, TESTS

from ampinspect.cli import main


@pytest.mark.parametrize(
    ("name", "status", "written", "printed"),
    [
        ("t5_ffn_overflow", 1, {"report.html", "precision.json"}, "Step 13: fp16 overflow in blocks.2.ffn.down"),
        ("dice_sum_overflow", 1, {"report.html", "fix.diff"}, "probabilities.float() * masks.float()"),
        ("../wild/box_order_assert", 1, {"report.html", "precision.json"}, "It ends in an exception"),
        ("silent_clip_in_batch", 1, {"report.html"}, "No precision setting will help"),
        ("healthy_clamped_overflow", 1, {"report.html"}, "swallows the infinity"),
    ],
)
def test_check(name, status, written, printed, tmp_path, capsys):
    assert main(["check", str(TESTS / f"cases/{name}.py"), "--out", str(tmp_path / "out")]) == status
    assert {path.name for path in (tmp_path / "out").iterdir()} == written
    assert printed in capsys.readouterr().out
    assert printed in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_check_fails_a_job_whose_updates_are_lost(tmp_path):
    assert main(["check", str(TESTS / "silent/norm_gains_never_move.py"), "--steps", "20", "--out", str(tmp_path)]) == 1


def test_steps_limits_the_run_and_the_report_lands_here(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["check", str(TESTS / "cases/t5_ffn_overflow.py"), "--steps", "13"]) == 0
    assert "Healthy through step 12" in capsys.readouterr().out and (tmp_path / "report.html").exists()


JOB = "import torch\ndef build(): return dict(model=torch.nn.Linear(1, 1), batches=[torch.ones(1)], {})"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "No such file"),
        ("x = 1", "has no build()"),
        ("def build(:", "SyntaxError"),
        ("import sys; sys.exit(1)", "could not run"),
        ("def build(): return [1]", "must return a dict"),
        (JOB.format("precison='fp16'"), "Did you mean 'precision'"),
        (JOB.format("precision='fp1'"), "Unknown precision"),
        (JOB.format("loss_fn=lambda model, x: 1 / 0"), "ZeroDivisionError"),
    ],
)
def test_a_job_that_cannot_run_exits_with_2(source, message, tmp_path, capsys):
    if source:
        (tmp_path / "job.py").write_text(source)
    assert main(["check", str(tmp_path / "job.py"), "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_a_job_whose_batches_run_out_is_healthy_as_far_as_it_went(tmp_path, capsys):
    job = JOB.replace("[torch.ones(1)]", "iter([torch.ones(1)] * 3)").format("loss_fn=lambda m, x: m(x), init_scale=1")
    (tmp_path / "job.py").write_text(job)
    assert main(["check", str(tmp_path / "job.py"), "--out", str(tmp_path)]) == 0
    assert "ran out after 3 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "status", "printed"),
    [
        ("fairseq_fp16_simple.log", 0, "Normal back-off"),
        ("fairseq_fp16_min_scale.log", 1, "Sudden collapse after step 45"),
        ("fairseq_old_simple.log", 1, "Slow decline"),
        ("trainer_state.json", 1, "NaN loss from step 31"),
        ("manifest.json", 2, "format is unknown"),
        ("missing.log", 2, "No such file"),
    ],
)
def test_log(name, status, printed, capsys):
    assert main(["log", str(TESTS / "data/logs" / name)]) == status
    assert printed in capsys.readouterr()[status == 2]


def test_log_draws_a_plot(tmp_path, capsys):
    command = ["log", str(TESTS / "data/logs/apex_2ranks.log"), "--plot"]
    assert main([*command, str(tmp_path / "new/scale.png")]) == 0
    assert (tmp_path / "new/scale.png").read_bytes().startswith(b"\x89PNG")
    assert main([*command, str(tmp_path / "new/scale.png/inside.png")]) == 2
    assert "Cannot write" in capsys.readouterr().err


def test_log_reads_a_pipe_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "ampinspect", "log", "-"]
    result = subprocess.run(command, input=(TESTS / "data/logs/megatron.log").read_bytes(), capture_output=True)
    assert result.returncode == 1 and b"NaN loss from step 170" in result.stdout
    assert b"torch" not in result.stderr and b"matplotlib" not in result.stderr


@pytest.mark.packaging
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_outside_the_checkout(source, tmp_path):
    def run(*command, check=True):
        return subprocess.run(command, cwd=tmp_path, check=check, capture_output=True, text=True)

    copy, python = tmp_path / "copy", tmp_path / "venv/bin/python"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "*-out"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", copy)  # by way of the sdist
        (package,) = copy.glob("dist/*.whl")
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-mt"],
        ):
            run("git", "-C", copy, *arguments)
        package = f"git+{copy.as_uri()}"

    # The new environment borrows torch and the rest from ours. A plain path entry does not bring the editable install.
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(
        python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", package
    )
    shutil.rmtree(copy)
    assert str(site) in run(python, "-c", "import ampinspect; print(ampinspect.__file__)").stdout

    demo = run(tmp_path / "venv/bin/ampinspect", "demo")
    assert "fp16 overflow in moe.router (forward, exp)" in demo.stdout and demo.stderr == ""
    assert run(tmp_path / "venv/bin/ampinspect", "check", "ampinspect-out/moe_job.py", check=False).returncode == 1
    assert list(json.loads((tmp_path / "precision.json").read_text())["modules"]) == ["moe.router"]
    assert "moe.router" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_check_keeps_a_backup_of_another_config(tmp_path):
    (tmp_path / "precision.json").write_text(mine := '{"version": 1, "modules": ["head"]}')
    assert main(["check", str(TESTS / "cases/frozen_variance_underflow.py"), "--out", str(tmp_path)]) == 1
    assert (tmp_path / "precision.json.bak").read_text() == mine != (tmp_path / "precision.json").read_text()
