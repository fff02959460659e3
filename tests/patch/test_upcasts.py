"""Edits in plain torch: what they change, and that they train as they were verified to."""

import contextlib
import importlib
import linecache
import runpy
import subprocess
import sys
from pathlib import Path

import plain_loop
import pytest
import torch
from helpers import JOBS
from torch import nn

import ampinspect
from ampinspect import Inspector
from ampinspect.patch.edits import edited_cells
from ampinspect.patch.statements import statement_at
from ampinspect.patch.upcasts import Reach, edit_of
from ampinspect.session.exporting import Export

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
KINDS = {"x": "half", "é": "half", "b['m']": "half", "xs": "halves", "i": "tensor", "F.relu": "torch", "len": "python"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("y = -x ** 2", "y = -x.float() ** 2"),
        ('y = "é" and é * b["m"]', 'y = "é" and é.float() * b["m"].float()'),
        ("y = x[:, 0] / x.shape[0] / len(x) / x.size(1)", "y = x[:, 0].float() / x.shape[0] / len(x) / x.size(1)"),
        ("y = i if x is None else x + i", "y = i if x is None else x.float() + i"),
        ("y = sum(x.square() for _ in i)", "y = sum(x.float().square() for _ in i)"),
        ("y = F.relu(input=x).to(x.device)", "y = F.relu(input=x.float()).to(x.device)"),
        ("y = x.view(-1).add_(é)", "y = x.view(-1).add_(é.float())"),
        ("y = F.relu(x, inplace=True) * é", "y = F.relu(x, inplace=True) * é.float()"),
        ("y = x[0][i] + 1", "y = x[0].float()[i] + 1"),
        ("y += x.float() * é", "y += x.float() * é.float()"),
        ("y = helper(x, x * 2), x", "y = helper(x, x.float() * 2), x"),
        ("assert x.sum() > 0, f'{x}'", "assert x.float().sum() > 0, f'{x}'"),
    ],
)
def test_only_what_is_computed_with_is_upcast(before, after):
    Path("line.py").write_text(before + "\n")
    linecache.clearcache()
    assert edit_of(statement_at("line.py", 1), KINDS, Reach.DTYPES).lines == (after,)


def test_a_call_for_its_effect_gets_the_tensor_itself():
    Path("effect.py").write_text("normalise(x)\n")
    assert edit_of(statement_at("effect.py", 1), KINDS, Reach.ARGUMENTS) is None


LOOP = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)).half()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
for step in range(3):
    batch = {{"x": torch.randn(2, 4).half(), "size": torch.full((2, 4), 400.0).half()}}
    eps = 1e-3
    y = model(batch["x"])
    {lines}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        ('loss = (eps + (y + batch["size"]) ** 2).log().mean()', '(eps + (y.float() + batch["size"].float()) ** 2)'),
        ("parts = [y + 400, y - 400]\n    loss = torch.stack(parts).square().log().mean()", "part.float() for part in"),
        ("z = y + 400\n    z = z * z / (z * z).max()\n    loss = model(z).float().mean()", ").to(z.dtype)"),
        ("z = y + 400\n    loss = model(z * z / (z * z).max()).float().mean()", "model((z.float() * z.float() /"),
    ],
)
def test_a_line_of_a_watched_loop_outside_any_function(lines, wanted):
    path = Path("train.py").resolve()
    path.write_text(LOOP.format(lines=lines))
    with ampinspect.watch() as watcher:
        model = runpy.run_path(str(path))["model"]
    assert watcher.diagnosis.fp32_fixes
    inspector = Inspector.from_capture(watcher.capture, model)
    assert inspector.suggest_fix().lines
    subprocess.run(["git", "apply", inspector.export("fix.diff")], check=True)
    assert wanted in path.read_text() and "ampinspect" not in path.read_text()
    assert runpy.run_path(str(path))["loss"].isfinite()


@pytest.mark.parametrize("name", ["freelb_norm_underflow", "timestep_rounds_up"])
def test_the_edit_that_a_watcher_offers_trains(name):
    if name == "timestep_rounds_up" and torch.__version__ < "2.6":
        pytest.skip("the plain loop's mse_loss has no bf16 kernel on this CPU build")
    path = Path("job.py").resolve()
    path.write_text(Path(JOBS[name].__file__).read_text())
    with ampinspect.watch() as watcher:
        plain_loop.train(plain_loop.load(path), around=lambda *_: watcher)
    with watcher.inspect() as inspector:
        fix = inspector.suggest_fix()
        assert bool(fix.lines) == (name == "freelb_norm_underflow")  # the other's recording ends before its model
        if fix.lines:
            subprocess.run(["git", "apply", inspector.export("fix.diff")], check=True)
            assert plain_loop.train(plain_loop.load(path)).failure is None


def test_looking_at_operands_runs_no_property():
    class Batch:
        reads = 0

        @property
        def size(self):
            Batch.reads += 1
            return torch.ones(1)

    model, batch = nn.Linear(1, 1), Batch()
    with ampinspect.watch(model):
        loss = (model(torch.ones(1)) * batch.size).sum()
        loss.backward()
    assert Batch.reads == 1


LOSS = "def loss_fn(model, x):\n    p = model(x)\n{}    return (p + 400).square().sum()\n"


def inspector_for(loss_fn):
    return Inspector(nn.Sequential(nn.Linear(1, 1)), [torch.zeros(1, 1)], loss_fn, precision="fp16-true")


def test_a_reloaded_file_is_quoted_and_edited_as_it_now_runs(monkeypatch):
    path = Path("reloaded_loss.py")
    path.write_text(LOSS.format(""))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module = importlib.import_module(path.stem)
    monkeypatch.delitem(sys.modules, path.stem)
    assert "square()" in str(inspector_for(module.loss_fn).run(1))

    path.write_text(LOSS.format("    innocent = 1\n"))
    assert "square()" in str(inspector_for(module.loss_fn).run(1))  # edited, but not reloaded

    inspector = inspector_for(runpy.run_path(module.__file__)["loss_fn"])
    assert "square()" in str(inspector.run(1)) and inspector.suggest_fix(1).lines == (f"{path.resolve()}:4",)
    subprocess.run(["git", "apply", inspector.export("fix.diff")], check=True)


def test_the_printed_command_works_from_a_subfolder():
    path = Path("my losses.py").resolve()
    path.write_text(LOSS.format(""))
    Path("note books").mkdir()
    inspector = inspector_for(runpy.run_path(str(path))["loss_fn"])
    fix = inspector.suggest_fix(1)
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).chdir("note books")
        command = Export(inspector.export("fix.diff"), fix._patch).use.partition("run: ")[2]
        subprocess.run(command, shell=True, check=True)
    assert "p.float()" in path.read_text()


def test_an_edited_cell_keeps_its_magics(monkeypatch):
    cell = "get_ipython().run_line_magic('time', 'f(\"a\")')\nget_ipython().system('ls -l')\n" + LOSS.format("")
    name = "<ipython-input-1-abc>"
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
    [edited] = edited_cells([statement_at(name, 5)])
    assert '%time f("a")\n!ls -l\n' in edited and "get_ipython" not in edited
