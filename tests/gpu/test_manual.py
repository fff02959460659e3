"""The manual's commands and snippets, and the tutorials, on a machine with a GPU."""

import re
import sys

import pytest
from gpu_loops import child_environment
from manual_blocks import PAGES, anchor_of, arguments_of, blocks_of
from manual_examples import Names
from tutorials import TUTORIALS, executed

from ampinspect import cli

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("one_gpu")]
SNIPPETS = [block for block in blocks_of("python", PAGES) if block.page.name != "frameworks.md"]


@pytest.mark.parametrize("block", list(blocks_of("console", PAGES)), ids=str)
def test_a_command_gives_the_quoted_finding(block, launcher_leaves_no_trace, fresh_accelerate, capsys):
    quoted = block.source.splitlines()[1:]
    assert cli.main(arguments_of(block)) != cli.COULD_NOT_RUN
    first_line = next(line for line in quoted if line != "...")
    parts = re.split(r"\[ampinspect\]|\(.*?\)|\.\.\.| [\d.,]+", first_line)  # the numbers and the kernel may differ
    finding = max(parts, key=len)
    assert len(finding) > 10 and finding in "".join(capsys.readouterr())


@pytest.mark.parametrize("block", SNIPPETS, ids=str)
def test_a_snippet_runs(block, fresh_accelerate, monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    try:
        exec(block.compiled(), Names(block.page.name, anchor_of(block.heading)))
    finally:
        for name in ("fix", "case_losses"):
            sys.modules.pop(name, None)
    assert capsys.readouterr().out or not block.output


@pytest.mark.slow
@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_runs(path, monkeypatch):
    for name, value in child_environment().items():
        monkeypatch.setenv(name, value)
    assert sum(bool(cell.get("outputs")) for cell in executed(path).cells) >= 3
