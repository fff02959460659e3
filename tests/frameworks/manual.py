"""Run the code in docs/frameworks.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "frameworks.md"


def run(heading, names=None):
    """Run the Python under a heading, and return its variables."""
    text = PAGE.read_text(encoding="utf-8")
    block = re.search(rf"(?ms)^#+ {re.escape(heading)}\n(?:(?!^#).)*?^```python\n(.*?)^```", text)
    names = {"__name__": "__main__"} | (names or {})
    exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(PAGE), "exec"), names)
    return names
