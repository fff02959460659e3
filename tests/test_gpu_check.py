"""The one command for anybody with a GPU, as far as it can be tried without one."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT

# What a machine with only torch, transformers and pytest lacks.
ABSENT = ["chardet", "graphviz", "hypothesis", "IPython", "ipywidgets", "matplotlib", "psutil", "torchviz", "xopen"]


def gpu_check(tmp_path, *arguments):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    environment = os.environ | dict(PYTHONPATH=str(tmp_path), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    command = [sys.executable, ROOT / "scripts/gpu_check.py", *arguments]
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_it_runs_on_a_cpu_with_few_packages_and_says_that_this_is_no_gpu(tmp_path):
    result = gpu_check(tmp_path, "--device", "cpu", "--short")
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(text in result.stdout for text in ["no GPU run", "6 of 6 agree", "Inspector.step: ", "frozen: "])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_it_never_takes_the_cpu_unasked(tmp_path):
    result = gpu_check(tmp_path)
    assert result.returncode == 2 and "no CUDA GPU" in result.stderr
