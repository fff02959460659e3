"""These tests need CUDA, and a process of their own: `pytest tests/gpu`. Without a GPU they run on pretend ones."""

import importlib.util
import os

import pretend_gpu
import pytest
import torch

# A machine with a GPU may have little installed.
NEEDS = {"test_trainers_in_fp16.py": ["accelerate", "lightning", "peft"], "test_manual.py": ["ipywidgets", "nbclient"]}
collect_ignore = [name for name, packages in NEEDS.items() if not all(map(importlib.util.find_spec, packages))]


def pytest_configure(config):
    is_alone = all("tests/gpu" in str(config.invocation_params.dir / path) for path in config.args)
    if is_alone and not torch.cuda.is_available() and not pretend_gpu.obstacle():
        pretend_gpu.install()


def pytest_runtest_setup(item):
    if not torch.cuda.is_available():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(pretend_gpu.obstacle() or "run `pytest tests/gpu` by itself")
    if item.get_closest_marker("real_gpu") and not torch.version.cuda:
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("pretend_gpu") and not pretend_gpu.counters:
        pytest.skip("needs the pretend GPUs")
    if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture
def one_gpu(monkeypatch):
    """A trainer would spread the job over all that there are."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


@pytest.fixture(autouse=True)
def seeded_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    if pretend_gpu.counters:
        pretend_gpu.revive()
