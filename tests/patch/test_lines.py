"""`ampinspect.fp32()`, live toggles of a statement, and the exported edit."""

import ast
import codecs
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import overflowing_job
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampinspect
from ampinspect import Inspector
from ampinspect.fix.candidates import CallStacks
from ampinspect.patch.rules import Patch
from ampinspect.patch.statements import statement_at
from ampinspect.replay.job import Job
from ampinspect.replay.replays import Replay
from ampinspect.replay.state import TrainingState

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
COMPUTATIONS = {
    "product": lambda x: x @ x.T,
    "list": lambda x: torch.cat([x, x]).sum(0),
    "keyword": lambda x: torch.mul(input=x, other=x),
    "view first": lambda x: x[:, :2].flatten().square(),
    "like another": lambda x: (x * x).to(x.dtype).type_as(x),
    "new tensor": lambda x: x.new_full((1,), 1e6) + torch.zeros_like(x),
    "mask": lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min),
    "update": lambda x: x.mul_(x),
    "norm": lambda x: F.layer_norm(x, (4,), x[0], x[1]),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", COMPUTATIONS)
def test_a_block_computes_what_fp32_does(name, dtype):
    x = (300 * torch.randn(3, 4)).to(dtype)
    expected = COMPUTATIONS[name](x.float())
    with torch.autocast("cpu", dtype), ampinspect.fp32():
        found = COMPUTATIONS[name](x)
    assert found.dtype == torch.float32 and found.equal(expected) and x.dtype == dtype


def test_a_block_writes_to_the_tensors_that_it_is_given():
    table, norm, x = torch.zeros(3, 2).half(), nn.BatchNorm1d(2).half(), torch.ones(2, 2).half()
    with ampinspect.fp32():
        table[0] = x[0] * 2
        table.view(-1)[2:4].add_(3)
        table[2] += x[0]
        torch.neg(x, out=x)
        norm(x)
        assert (x * 2).half().element_size() == 2
    assert table[:, 0].tolist() == [2, 3, 1] and norm.running_mean[0].item() == pytest.approx(-0.1, abs=1e-3)


def test_a_mask_value_that_is_written_in_place_fits_the_tensor():
    x = torch.tensor([1.0, 2.0, 3.0, 4.0]).half()
    with ampinspect.fp32():
        x.masked_fill_(x == 1, torch.finfo(x.dtype).min).masked_fill_(x == 2, value=-torch.inf)
        x[2] = -1e9
    assert x.tolist() == [-65504, -torch.inf, -65504, 4]


@pytest.mark.parametrize("make", [nn.Linear, nn.LSTM, nn.GRUCell])
def test_a_half_module_in_a_block_runs_in_fp32_and_gets_its_gradients(make):
    module, x = make(4, 4).half(), torch.randn(2, 4).half().requires_grad_()
    with ampinspect.fp32():
        y = module(x)[0]
        (slope,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
        y.sum().backward()
    assert y.equal(module.float()(x.float())[0]) and slope.equal(x.grad)
    assert all(weight.grad is not None for weight in module.parameters())


def test_a_block_can_be_watched_and_compiled():
    def area(p):
        with ampinspect.fp32():
            return p.expand(200_000, 1).sum()

    model = nn.Linear(1, 1).half()
    with ampinspect.watch(model) as watcher:
        area(model(torch.ones(1).half()).exp()).log().backward()
    assert watcher.diagnosis is None and torch.compile(area, backend="eager")(torch.ones(1).half()) == 200_000


SOURCE = '''\
"""Losses: é."""
from __future__ import annotations
import torch


def area(p):
    total = (
        p.expand(200_000, 1) * len("""
    """) / 5  # a comment
    ).sum()
    if p is None: return 0
    return total.log()


def loss_fn(model, x):
    p = model(x).sigmoid()
    return area(p)
'''


def inspector_on(source, name="losses.py", **options):
    (path := Path(name).resolve()).parent.mkdir(exist_ok=True)
    path.write_bytes(source if isinstance(source, bytes) else source.encode())
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].bias.data.fill_(2)
    loss_fn = runpy.run_path(str(path))["loss_fn"]
    return Inspector(model, [torch.zeros(1, 1)], loss_fn, **dict(precision="fp16-true") | options)


@pytest.mark.parametrize("typed", ["losses.py:7", "src/losses.py:9", "./src/losses.py:10", "{}/src/losses.py: 8"])
def test_a_statement_is_toggled_by_any_of_its_lines(typed):
    inspector, tracing = inspector_on(SOURCE, "src/losses.py"), sys.gettrace()
    assert inspector.run(1).line == 10
    inspector.keep_fp32(line := typed.format(Path.cwd()))
    assert inspector.fp32_lines == [f"{Path.cwd()}/src/losses.py:7"] and inspector.fp32_modules == []
    assert not inspector.replay().failed and "1 line in fp32" in repr(inspector) and sys.gettrace() is tracing
    inspector.release(line)
    assert inspector.fp32_lines == [] and inspector.replay().failed


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("nowhere.py:3", "no source file"),
        ("losses.py:99", "has 17 lines"),
        ("losses.py:0", "no line 0"),
        ("losses.py:3", "inside a def"),
        ("losses.py:6", "inside a def"),
        ("losses.py:11", "no other statement on its line"),
        ("__init__.py:1", "Give more of the path|cannot be kept"),
    ],
)
def test_a_line_that_cannot_be_kept(typed, message):
    inspector = inspector_on(SOURCE)
    with pytest.raises(ampinspect.Error, match=message):
        inspector.keep_fp32("0", typed)
    assert inspector.fp32_lines == inspector.fp32_modules == []


SAVED_AS = {
    "plain": SOURCE.encode(),
    "CRLF": SOURCE.replace("\n", "\r\n").encode(),
    "BOM": codecs.BOM_UTF8 + SOURCE.encode(),
    "BOM and no import": codecs.BOM_UTF8 + SOURCE[SOURCE.index("def ") :].encode(),
    "latin-1": f"# coding: latin-1\n{SOURCE}".encode("latin-1"),
    "tabs": SOURCE.replace("    ", "\t").encode(),
    "two spaces": SOURCE.replace("    ", "  ").encode(),
    "no last newline": SOURCE.partition("\n\n\ndef loss_fn")[0]
    .replace("def area(p)", "def loss_fn(m, x):\n    p = m(x)\n    return area(p)\ndef area(p)")
    .encode(),
    "form feed": SOURCE.replace("\n\n\n", "\n\f\n").encode(),
    "imports us": f"import ampinspect\n{SOURCE[SOURCE.index('def ') :]}".encode(),
}


@pytest.mark.parametrize("saved", SAVED_AS)
def test_the_edit_applies_and_gives_the_verified_loss(saved):
    subprocess.run(["git", "init", "-q", ".."], check=True)  # so the current folder is not the repository's top
    inspector, path = inspector_on(SAVED_AS[saved], "my code/é.py"), Path("my code/é.py")
    fix = inspector.suggest_fix(2)
    inspector.keep_fp32(*fix.lines)
    subprocess.run(["git", "apply", inspector.export("fix.diff")], check=True, capture_output=True)
    edited = path.read_bytes()
    assert edited == SAVED_AS[saved].replace(b"p.expand", b"p.float().expand")
    with pytest.raises(ampinspect.Error, match="has changed since"):
        inspector.export("again.diff")
    assert inspector_on(edited, "edited.py").step().loss == fix.loss


@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_block_fits_the_files_own_layout(saved):
    source = SAVED_AS[saved].replace(b"p.expand(200_000, 1)", b"(p * 200) @ (p * 2000)")
    inspector = inspector_on(source, precision="fp16-mixed", init_scale=1)
    fix = inspector.suggest_fix(2)
    subprocess.run(["git", "apply", inspector.export("fix.diff")], check=True, capture_output=True)
    edited = Path("losses.py").read_bytes()
    assert edited.count(b"import torch") == edited.count(b"with torch.autocast(p.device.type, enabled=False):") == 1
    assert ast.get_docstring(ast.parse(edited)) == ast.get_docstring(ast.parse(source))
    assert (b"\r" in edited) == (b"\n" not in edited.replace(b"\r\n", b""))
    assert inspector_on(edited, "edited.py", precision="fp16-mixed", init_scale=1).step().loss == fix.loss


def test_neighbours_share_a_block():
    source = "def loss_fn(model, x):\n    p = model(x)\n    a = p @ p\n    b = p @ a\n    return b.sum()\n"
    inspector = inspector_on(source, precision="fp16-mixed")
    inspector.keep_fp32("losses.py:3", "losses.py:4")
    assert inspector.export("fix.diff").read_text().count("torch.autocast") == 1


def test_a_line_with_no_plain_edit_is_exported_in_our_block():
    source = "def loss_fn(model, x):\n    y = model(x + 1e4)\n    return y.float().log().sum()\n"
    inspector = inspector_on(source)
    inspector._session.job.model[0].weight.data.fill_(100)
    inspector.keep_fp32("losses.py:2")
    assert inspector.step().loss == pytest.approx(13.8, abs=0.1)
    assert "+    with ampinspect.fp32():" in inspector.export("fix.diff").read_text()


def test_no_file_is_lost(caplog):
    inspector = inspector_on(SOURCE)
    with pytest.raises(ampinspect.Error, match="No line is kept"):
        inspector.export("fix.diff")
    inspector.keep_fp32("losses.py:16", "losses.py:17")
    with pytest.raises(ampinspect.Error, match="Only lines are kept"):
        inspector.export("precision.json")
    Path("fix.diff").write_text("my own")
    inspector.keep_fp32("0")
    assert "+    p = model(x).float().sigmoid()" in inspector.export("fix.diff").read_text()
    assert Path("fix.diff.bak").read_text() == "my own" and "export precision.json too" in caplog.text


def test_an_installed_package_is_never_edited():
    inspector = inspector_on(SOURCE, "site-packages/losses.py")
    assert inspector.suggest_fix(1).lines == ()
    inspector.keep_fp32("site-packages/losses.py:7")
    assert inspector.run(1) is None
    with pytest.raises(ampinspect.Error, match="installed package"):
        inspector.export("fix.diff")
    assert not Path("fix.diff").exists()


@pytest.mark.parametrize("call", ["model(x)", "model[0](x)", "model.forward(x)"])
def test_a_statement_that_runs_the_whole_model_is_no_fix(call):
    inspector = inspector_on(f"def loss_fn(model, x):\n    return {call}.expand(200_000, 1).sum().log()\n")
    fix = inspector.suggest_fix(1)
    assert (fix.modules, fix.lines, fix.verified_steps) == ((), (), 0) and "whole model" in fix.advice


def test_a_module_comes_before_a_line():
    fix = Inspector(**overflowing_job()).suggest_fix(4)
    assert (fix.modules, fix.lines) == (("0",), ())


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 1)

    def pool(self, x):
        total = x.expand(200_000, 1).sum(0, keepdim=True)
        return total.log().to(x.dtype)

    def forward(self, x):
        return self.head(checkpoint(self.pool, x.requires_grad_(), use_reentrant=False))


def test_a_line_of_the_roots_own_forward_under_a_checkpoint():
    inspector = Inspector(Pooled(), [torch.ones(1, 1)], lambda model, x: model(x).sum(), precision="fp16-true")
    assert inspector.run(1).module == ""
    fix = inspector.suggest_fix(2)
    assert fix.modules == () and len(fix.lines) == 1 and "x.expand" in str(fix)
    assert not inspector.compare(2)["fp16-true, patched"][-1].failed and inspector.fp32_lines == []


def test_a_kept_statement_that_raises_closes_its_block():
    inspector = inspector_on("""\
def loss_fn(model, x):
    try:
        y = {}[0]
    except KeyError:
        y = model(x)
    return y * 6e4
""")
    inspector.keep_fp32("losses.py:3")
    assert inspector.run(1).cause == "overflow"


def test_a_kept_statement_that_never_runs_is_reported(caplog):
    inspector = inspector_on(SOURCE)
    Path("copy.py").write_text(SOURCE)
    inspector.keep_fp32("copy.py:7")
    assert inspector.run(1) and "no step has run it" in caplog.text


def test_source_stays_text_in_html():
    inspector = inspector_on(
        SOURCE.replace("    total = (", "    total = p.expand(200_000, 1).sum()  # <script>\n    (")
    )
    assert "&lt;script" in (html := inspector.suggest_fix(1)._repr_html_()) and "<script" not in html


def test_a_line_that_runs_everything_but_an_embedding_is_no_fix():
    def loss_fn(model, tokens):
        embedded = model["embed"](tokens)
        return model["body"](embedded).float().mean()

    model = nn.ModuleDict(dict(embed=nn.Embedding(4, 4), body=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))))
    job = Job(model, loss_fn)
    stacks = CallStacks(Replay(TrainingState(job), [torch.arange(4)], step=0))
    first = loss_fn.__code__.co_firstlineno
    runs = [stacks.runs_the_model(Patch.of({statement_at(__file__, first + line): ""})) for line in (1, 2)]
    assert runs == [False, True]
