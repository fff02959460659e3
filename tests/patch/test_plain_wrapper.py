"""Under autocast: the run-time without its mode, and the short snippet."""

import copy
import json
import pickle
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch
from helpers import Apply, assert_same, overflowing_job
from patched_models import KEPT, Net, run
from torch import nn
from usual_loop import train

import ampinspect
from ampinspect import Inspector
from ampinspect.cli import main
from ampinspect.patch.runtime import MixedDtypes, apply_patch
from ampinspect.patch.snippets import short_snippet
from ampinspect.torch_internals import function_mode_active

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


class Branches(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.loud, self.quiet, self.norm = nn.Linear(2, 2, bias=False), nn.Linear(2, 2), nn.LayerNorm(2)
        self.loud.weight.data = 1000 * torch.eye(2)
        self.combine, self.modes = combine, []

    def forward(self, x, use_loud=True):
        self.modes.append(function_mode_active(MixedDtypes))
        return self.norm(self.combine(self.quiet(x), self.loud(x)) if use_loud else self.quiet(x))


X = torch.tensor([[100.0, -100.0]])


def calls(model, *options):
    with torch.autocast("cpu", torch.float16):
        return all(model(X, one).isfinite().all() for one in options)


def patched(combine):
    apply_patch(model := Branches(combine), {"loud": ""})
    return model


def test_the_mode_goes_once_every_kept_module_has_run_without_it():
    model = patched(torch.add)
    assert calls(model, False, False, True, True) and calls(model.eval(), True, True)
    assert model.modes == [True, True, True, False, True, False]


@pytest.mark.parametrize("combine", [torch.Tensor.add_, lambda half, wide: torch.lerp(half, wide, 0.9)])
def test_the_mode_stays_where_a_rule_is_needed(combine):
    model = patched(combine)
    assert calls(model, False, True, True, True) and all(model.modes)


def test_a_later_branch_that_raises_gets_the_rules():
    model = patched(torch.add)
    assert calls(model, True, True)
    model.combine = lambda half, wide: torch.lerp(half, wide, 0.9)
    assert calls(model, True, True) and model.modes == [True, False, False, True, True]


@pytest.mark.parametrize("searched", [True, False])
@pytest.mark.parametrize(("combine", "is_short"), [(torch.add, True), (torch.Tensor.add_, False)])
def test_the_snippet_is_short_where_that_is_enough(combine, is_short, searched, capsys):
    inspector = Inspector(Branches(combine), [X], lambda model, x: model(x)[0, 0], init_scale=1)
    inspector.keep_fp32(*(inspector.suggest_fix(2).modules if searched else ["loud"]))
    snippet = inspector.export("fix.py")
    assert (len(snippet.read_text().splitlines()) < 40) == is_short
    assert calls(runpy.run_path(snippet)["apply"](Branches(combine)), True)
    assert main(["snippet", str(inspector.export("precision.json"))]) == 0
    assert capsys.readouterr().out == snippet.read_text()


def test_the_command_has_the_long_form_too_and_refuses_a_glob(capsys):
    Path("p.json").write_text(json.dumps({"version": 1, "precision": "bf16-mixed", "modules": ["0"]}))
    assert main(["snippet", "p.json", "--general"]) == 0 and "class PatchedForward" in capsys.readouterr().out
    Path("p.json").write_text(json.dumps({"version": 1, "modules": ["*.wo"]}))
    assert main(["snippet", "p.json"]) == 2 and "exact names" in capsys.readouterr().err


@pytest.fixture
def short(monkeypatch):
    def apply(model, *names):
        module = types.ModuleType("short_fix")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(short_snippet(dict.fromkeys(names, "")), vars(module))
        return module.apply(model)

    return apply


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_short_snippets_patch_and_its_own_weights(duplicate, short):
    model = short(Branches(torch.add), "loud")
    copied = duplicate(model)
    model.loud.weight.data.fill_(torch.nan)
    assert calls(copied, True)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_short_snippet_computes_what_the_config_does(reentrant, short):
    apply_patch(expected := Net(reentrant=reentrant), {"blocks.0": "", KEPT: ""})
    assert_same(run(short(Net(reentrant=reentrant), "blocks.0", KEPT), half=False), run(expected, half=False))


@pytest.mark.filterwarnings("ignore")
def test_the_short_snippet_keeps_compiled_gradients_in_fp32(short):
    model = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 4), nn.LayerNorm(4))
    nn.init.constant_(model[0].weight, 1000)
    with torch.autocast("cpu", torch.float16):
        loss = torch.compile(short(model, "0", "1"), backend="aot_eager")(torch.tensor([[1000.0]]))[0, 0]
    loss.backward()
    assert model[1].weight.grad.isfinite().all()


def test_the_short_snippet_takes_a_dict_of_models_and_tuples_of_inputs(short):
    models = short({"critic": nn.DataParallel(nn.Sequential(Apply(lambda pair: pair[0] * pair[1])))}, "critic.0")
    assert models["critic"].module((X.half() * 10, X.half()))[0, 0] == 100_000


def test_a_model_with_the_short_snippet_is_diagnosed_on_a_copy(short):
    job = overflowing_job()
    short(job["model"], "2")
    watcher = train(job, ampinspect.watch)[0]
    gradients = [weight.grad.clone() for weight in job["model"].parameters()]
    assert (watcher.diagnosis.module, watcher.diagnosis.fp32_fixes) == ("0", True)
    with watcher.inspect() as inspector:
        assert inspector.suggest_fix().modules == ("0",)
    assert_same([weight.grad for weight in job["model"].parameters()], gradients)
