"""Which models `--patch` reaches, and when it stops a script."""

import contextlib
import copy
import json
from pathlib import Path

import pytest
import torch
from loops import batch, half, loud_model, square_loss, tools, update
from torch import nn

import ampinspect
from ampinspect.patch.rules import Patch
from ampinspect.patcher import Patcher

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.loud, self.norm, self.head = loud_model()
        self.loud.register_buffer("tiny", torch.tensor([1e-9, 1.0001]))

    def forward(self, x):
        return self.head(self.norm(self.loud(self.first(x))))


@contextlib.contextmanager
def patching(*names):
    Path("p.json").write_text(json.dumps({"version": 1, "modules": names}))
    patcher = Patcher(Path("p.json"), exit_status=2)
    with patcher.patching():
        yield patcher


def is_cured(model, mode=torch.no_grad):
    with mode(), half():
        return model(batch(loud=True)).isfinite().all().item()


def train(model):
    optimizer, scaler = tools(model)
    with half():
        loss = square_loss(model, batch(loud=True))
    update(loss, optimizer, scaler)
    return loss.isfinite().item()


def test_without_a_patch_nothing_here_is_finite():
    assert not is_cured(Net()) and not train(Net())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_validation_comes_before_the_optimizer(mode):
    with patching("loud") as patcher:
        model = Net().half()
        assert is_cured(model, mode) and patcher.problem is None
        assert not model.loud.tiny.is_inference() and train(model.float())


def test_a_script_that_calls_only_parts_of_its_model():
    with patching("loud"):
        model = Net()
        assert is_cured(model.forward)


@pytest.mark.parametrize("copied", [copy.deepcopy, torch.optim.swa_utils.AveragedModel, lambda _: Net()])
def test_an_average_that_was_made_before_the_first_call(copied):
    with patching("loud"):
        model = Net()
        far_away = [[[[[[copied(model)]]]]]]
        assert train(model) and is_cured(far_away[0][0][0][0][0][0])


def test_another_model_with_the_same_names_is_left_alone():
    with patching("1"):
        model = loud_model()
        other = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 1))
        assert train(model)
        with torch.no_grad():
            other(batch())
    assert not Patch.on(other)


def test_names_that_start_with_a_variable():
    with patching("generator.loud") as patcher:
        generator, critic = Net(), nn.Linear(8, 1)
        critic(batch())
        assert is_cured(generator) and patcher.problem is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["wrapper", "in place", "function"])
def test_compiled_code(how):
    with patching("loud") as patcher:
        model = Net()
        if how == "in place":
            model.compile(backend="eager")
            compiled = model
        else:
            compiled = torch.compile(model if how == "wrapper" else lambda x: model(x), backend="eager")
        assert is_cured(compiled) and patcher.problem is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_buffer_that_the_script_casts_is_exact(dtype):
    exact = Net().loud.tiny
    with patching("loud"):
        model = Net().to(dtype)
        average = copy.deepcopy(model)
        loaded = Net().to(dtype)
        loaded.load_state_dict(Net().state_dict() | {"loud.tiny": 3 * exact})
        changed = Net().to(dtype)
        changed.loud.tiny.fill_(2)
        with torch.no_grad():
            average(batch().to(dtype))
    assert model.loud.tiny.equal(exact) and average.loud.tiny.equal(exact) and loaded.loud.tiny.equal(3 * exact)
    assert changed.loud.tiny.tolist() == [2, 2]


@pytest.mark.parametrize("names", [["lowd"], ["loud", "router"]])
def test_a_wrong_name_stops_training_at_its_first_call(names):
    with patching(*names) as patcher:
        model = Net()
        for _ in range(2):  # a script may catch everything
            with pytest.raises(SystemExit, match="2"):
                train(model)
    assert "No module matches" in patcher.problem and not Patch.on(model)


def test_a_wrong_name_in_a_script_that_trains_nothing():
    with patching("lowd") as patcher:
        assert not is_cured(Net())
    assert "Did you mean 'loud'" in patcher.problem


def test_a_config_for_the_second_of_two_models():
    with patching("loud") as patcher:
        train(nn.Sequential(nn.Linear(8, 1)))
        assert patcher.problem
        assert train(Net()) and patcher.problem is None
        train(nn.Sequential(nn.Linear(8, 1)))
        assert patcher.problem is None


def test_under_the_scripts_own_watcher():
    with patching("loud"), ampinspect.watch() as watcher:
        assert train(Net())
    assert "1 step without a failure" in str(watcher)
