"""The core needs no notebook packages. The layers themselves are checked by import-linter, in `make lint`."""

import subprocess
import sys

from helpers import TESTS

import ampinspect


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
