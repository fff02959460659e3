"""An IPython shell with the magics loaded."""

import sys

import pytest
from helpers import overflowing_job
from IPython.terminal.interactiveshell import TerminalInteractiveShell
from traitlets.config import Config


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr("ampinspect.inspector._RECENT", [])
    monkeypatch.chdir(tmp_path)
    shell = TerminalInteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), simple_prompt=True)
    shell.user_ns.update(overflowing_job())
    shell.run_line_magic("load_ext", "ampinspect")
    yield shell
    TerminalInteractiveShell.clear_instance()
