"""The one command for anybody with a GPU, as far as it can be tried without one."""

import os
import subprocess
import sys

import pretend_gpu
import pytest
from helpers import ROOT, need

# What a machine with only torch, transformers, pytest and hypothesis lacks.
ABSENT = ["chardet", "graphviz", "IPython", "ipywidgets", "matplotlib", "torchviz", "xopen"]


def gpu_check(tmp_path, *arguments):
    for name in ABSENT:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    environment = os.environ | dict(PYTHONPATH=str(tmp_path), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    command = [sys.executable, ROOT / "scripts/gpu_check.py", *arguments]
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_it_runs_on_pretend_gpus_with_few_packages_and_says_that_they_are_none(tmp_path):
    need(not pretend_gpu.obstacle(), pretend_gpu.obstacle())
    result = gpu_check(tmp_path, "--pretend", "--short")
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(text in result.stdout for text in ["no GPU run", "6 of 6 agree", "Inspector.step: ", "frozen: "])


def test_it_never_takes_the_cpu_unasked(tmp_path):
    result = gpu_check(tmp_path)
    assert result.returncode == 2 and "no CUDA GPU" in result.stderr
