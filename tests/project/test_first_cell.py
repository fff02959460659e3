"""A tutorial's first cell installs ampinspect in a kernel that lacks it, on the notebook packages that Colab ships."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nbformat
import pytest
from helpers import ROOT, need
from tutorials import TUTORIALS

COLAB_STACK = Path(sys.prefix, "colab")
PACKAGED = ["LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "settings.ini", "setup.py"]
SECOND_CELL = """
import ampinspect, IPython, ipywidgets, torch
from importlib.metadata import requires, version
from packaging.requirements import Requirement
for one in map(Requirement, requires("ampinspect")):
    assert one.marker or version(one.name) in one.specifier, f"pip would upgrade {one}"
print(ampinspect.__file__, IPython.__version__, ipywidgets.__version__)
model = torch.nn.Linear(4, 4)
batches = [torch.full((2, 4), 1e5)]
loss_fn = lambda model, batch: model(batch).float().mean()
%amp_inspect model batches loss_fn
%amp_step
"""
RUN_CELLS = """
import sys, nbclient, nbformat
notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sys.argv[1:])))
print(nbclient.execute(notebook, kernel_name="python3", timeout=600))
"""


def first_cell_of(path):
    return next(cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def colab_like(folder):
    """The Python of a new environment that has Colab's notebook packages, and all of ours but ampinspect."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (site,) = folder.glob("lib/*/site-packages")
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "ampinspect" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    (site / "borrowed.pth").write_text(f"{COLAB_STACK}\n{borrowed}\n")
    return folder / "bin/python"


def test_every_tutorial_has_the_same_first_cell():
    assert len(set(map(first_cell_of, TUTORIALS))) == 1


@pytest.mark.packaging
@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_first_cell_installs_ampinspect(source, tmp_path):
    need(COLAB_STACK.is_dir(), "needs Colab's packages: make .venv/.colab")
    content = tmp_path / "content"
    clone = content / "ampinspect"  # beside the notebook, where `import ampinspect` finds it
    shutil.copytree(ROOT / "ampinspect", clone / "ampinspect", ignore=shutil.ignore_patterns("__pycache__"))
    for name in PACKAGED:
        shutil.copy(ROOT / name, clone)
    python = colab_like(tmp_path / "venv")
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # pip reads this 0 as "no isolation". Colab's stack is not whole here, so the second cell checks the requirements.
    offline = dict(PIP_NO_INDEX="1", PIP_NO_BUILD_ISOLATION="0", PIP_NO_DEPS="1")
    environment = kept | offline | dict(IPYTHONDIR=str(tmp_path / "ipython"), JUPYTER_DATA_DIR=str(tmp_path / "data"))
    cell = first_cell_of(TUTORIALS[0])
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", content, ".", cwd=clone, env=environment)
    else:
        run("git", "init", cwd=clone)
        run("git", "add", ".", cwd=clone)
        run("git", "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-mt", cwd=clone)
        cell = cell.replace('GIT_URL = ""', f'GIT_URL = "{clone.as_uri()}"')

    notebook = run(python, "-c", RUN_CELLS, cell, SECOND_CELL, cwd=content, env=environment)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    assert f"{site}/ampinspect/__init__.py 7.34.0 7.7.1" in notebook
    assert "fp16 overflow" in notebook
