import logging
import os
import sys

import pytest
import torch
from helpers import global_state, need
from hypothesis import settings

from ampinspect.torch_internals import has_compiled_anything

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("quick")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure(config):
    """Only the tests in gpu/ see a GPU, so that the others give the same numbers on any machine."""
    config.addinivalue_line("markers", "long: runs in `make test-long`, and so in CI, instead of `make test`")
    if not all("tests/gpu" in str(config.invocation_params.dir / path) for path in config.args):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers finish together."""
    longest = [
        "test_browser",
        "test_docs",
        "test_published_models",
        "test_dashboard_consistency",
        "test_cli",
        "test_launcher",
    ]
    items.sort(key=lambda item: longest.index(item.path.stem) if item.path.stem in longest else len(longest))


def pytest_runtest_setup(item):
    if item.get_closest_marker("browser"):
        from lab import CHROMIUM

        need(CHROMIUM, "needs Chromium on PATH")
    if marker := item.get_closest_marker("download"):
        from huggingface_hub import hf_hub_download

        for name in marker.args:
            try:
                hf_hub_download(name, "config.json")
            except Exception as error:
                need(False, f"cannot download {name}: {error}")


@pytest.fixture(autouse=True)
def seeded_and_tidy():
    """Every test starts from seed 0, and must leave torch as it found it."""
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile switches that off for good
    before = global_state()
    yield
    assert global_state() == before
    if has_compiled_anything():  # ampinspect measures less from then on, which would hide faults from later tests
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()


@pytest.fixture
def in_a_new_folder(tmp_path, monkeypatch):
    """So that a test can leave `out` at its default."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fresh_accelerate():
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def launcher_leaves_no_trace(monkeypatch):
    """The launcher expects a process of its own."""
    logger = logging.getLogger("ampinspect")
    level = logger.level
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    yield
    logger.setLevel(level)
