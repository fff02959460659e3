"""The source notebooks are a book: indexed, with small saved outputs that hold nothing of one machine."""

import json
import re

import pytest
from helpers import ROOT

BOOK = ROOT / "nbs"
NOTEBOOKS = sorted(path for path in BOOK.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
CHAPTERS = [path for path in NOTEBOOKS if path.parent.name != "tutorials"]


def outputs_of(path):
    return [output for cell in json.loads(path.read_bytes())["cells"] for output in cell.get("outputs", ())]


def test_the_index_links_every_notebook():
    linked = set(re.findall(r"\]\(([\w/]+\.ipynb)\)", (BOOK / "index.ipynb").read_text(encoding="utf-8")))
    assert linked | {"index.ipynb"} == {path.relative_to(BOOK).as_posix() for path in NOTEBOOKS}


def test_the_index_opens_in_plain_torch_and_names_a_short_book():
    cells = json.loads((BOOK / "index.ipynb").read_bytes())["cells"]
    book = next(cell for cell in cells if cell["id"] == "book")
    opening = [cell for cell in cells[: cells.index(book)] if cell["cell_type"] == "code"]
    code = "\n".join("".join(cell["source"]) for cell in opening)
    assert "ampinspect" not in code and 50 <= len(list(filter(None, code.splitlines()))) <= 70
    assert 12 <= "".join(book["source"]).count(".ipynb)") <= 18


def test_most_chapters_show_an_output_and_ten_a_picture():
    outputs = list(map(outputs_of, CHAPTERS))
    assert sum(map(bool, outputs)) > len(CHAPTERS) / 2
    assert sum(any("image/png" in one.get("data", ()) for one in own) for own in outputs) >= 10


@pytest.mark.parametrize(
    "unwanted", [r"/(tmp|home|root|work|Users)/", r"\b0x[0-9a-f]{6}", r'"output_type": "error"', r'"name": "stderr"']
)
def test_no_output_holds_a_path_an_address_or_an_error(unwanted):
    def text_of(path):
        return re.sub(r'"image/png": "[^"]*"', "", json.dumps(outputs_of(path)))

    assert [path.name for path in CHAPTERS if re.search(unwanted, text_of(path))] == []


def test_chapters_are_small():
    assert [path.name for path in CHAPTERS if path.stat().st_size > 150_000] == []
