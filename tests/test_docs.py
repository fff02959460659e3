"""The tutorials run, and so does the README's code. Links lead somewhere."""

import re
import subprocess
import sys

import nbformat
import pytest
from helpers import ROOT
from tutorials import TUTORIALS, executed

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_DOWNLOAD = pytest.mark.download("google/flan-t5-small")


@pytest.mark.tutorial
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.stem, marks=[NEEDS_DOWNLOAD] * ("flan-t5" in path.read_text())) for path in TUTORIALS],
)
def test_a_tutorial_runs_and_was_saved_with_its_outputs(path):
    def with_outputs(notebook):
        return {cell.id for cell in notebook.cells if cell.get("outputs")}

    saved = nbformat.read(path, as_version=4)
    assert len(with_outputs(saved)) >= 3 and with_outputs(saved) <= with_outputs(executed(path))
    assert "widgets" not in saved.metadata and not re.search(r"/(tmp|home|root|work)/", path.read_text())


def test_the_readmes_code_runs(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.S)
    result = subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "fp16 overflow in" in result.stdout and (tmp_path / "precision.json").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
