"""These tests need CUDA, and a process of their own: `pytest tests/gpu`. Without a GPU they run on pretend ones."""

import os

import pretend_gpu
import pytest
import torch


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


@pytest.fixture(autouse=True)
def seeded_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    if pretend_gpu.counters:
        pretend_gpu.revive()
