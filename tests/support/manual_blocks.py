"""The fenced blocks of the README and the docs."""

import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")
HEADING = re.compile(r"(?m)^#{1,6} +(.+?) *$")


def markdown_of(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".ipynb":
        return text
    return "\n\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")


def anchor_of(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", re.sub(r"\]\([^)]*\)", "", heading).lower()).replace(" ", "-")


class Block(NamedTuple):
    """A fenced block. `output` is the `text` block right after it, if there is one."""

    page: Path
    heading: str
    line: int
    source: str
    output: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    def compiled(self):
        return compile("\n" * self.line + self.source, str(self.page), "exec")


def blocks_of(language, pages):
    for page in pages:
        text = markdown_of(page)
        for found in FENCED.finditer(text):
            if found[1] == language:
                before, after = text[: found.start()], FENCED.match(text, found.end() + 2)
                heading = HEADING.findall("# Top\n" + FENCED.sub("", before))[-1]
                output = after[2] if after and after[1] == "text" else ""
                yield Block(page, heading, before.count("\n") + 1, found[2], output)


def arguments_of(block):
    """Those of the `ampinspect` command in a console block, with its files found from any folder."""
    words = shlex.split(block.source.partition("\n")[0])[2:]
    return [str(ROOT / word) if word.startswith("tests/") else word for word in words]
