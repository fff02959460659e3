"""Lower layers never import higher ones, and the core needs no notebook packages."""

import ast
import subprocess
import sys

from helpers import ROOT, TESTS

import ampinspect

LAYERS = [
    *("errors", "text", "disk", "torch_internals", "kernel", "progress", "numerics", "precision", "observe"),
    *("training", "diagnose", "fix", "files", "logs", "recording", "watching", "integrations", "session", "ui"),
    *("log_report", "inspector", "magics", "demo", "cli"),
]


def test_imports_only_go_down():
    upward = []
    for path in (ROOT / "ampinspect").rglob("[!_]*.py"):
        parts = path.relative_to(ROOT / "ampinspect").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts) and node.module:
                imported = node.module.partition(".")[0]
                upward += [(path.name, imported)] * (LAYERS.index(imported) > LAYERS.index(parts[0]))
    assert upward == []


def test_diagnosing_and_fixing_need_no_notebook_packages(tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["ipywidgets", "matplotlib", "torchviz", "graphviz", "IPython", "nbdev", "fastcore"]))
import ampinspect
assert "torch" not in sys.modules
sys.path.append({str(TESTS / "cases")!r})
from frozen_variance_underflow import build
inspector = ampinspect.Inspector(**build())
print(inspector.run(5), inspector.headroom(), inspector)
inspector.keep_fp32(*inspector.suggest_fix(2).modules)
ampinspect.apply(build()["model"], inspector.export("p.json"))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "backbone.4" in result.stdout


def test_the_public_names():
    assert [getattr(ampinspect, name).__name__ for name in ampinspect.__all__] == ampinspect.__all__
