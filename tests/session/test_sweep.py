import copy
import math

import pytest
import torch
from helpers import CASES, assert_same, healthy_job, inspect_case, overflowing_job, state_of
from torch import nn

import ampinspect
from ampinspect import Inspector


def train_and_save(name, every, folder, steps=150, seed=0):
    """Train a case, with a checkpoint every so many steps. Returns its diagnosis and the paths by step."""
    torch.manual_seed(seed)
    job, paths = CASES[name].build(), {}
    with Inspector(**job) as inspector:
        for step in range(0, steps, every):
            paths[step] = folder / f"checkpoint_{step}.pt"
            torch.save({"model": job["model"].state_dict(), "step": step}, paths[step])
            if inspector.run(every):
                break
        return inspector.diagnosis, paths


@pytest.mark.parametrize("every", [3, 5, 9])
def test_early_checkpoints_forecast_the_real_overflow(every, tmp_path):
    real, paths = train_and_save("wav2vec_conv_drift", every, tmp_path)
    early = [path for step, path in paths.items() if step <= 2 * real.step / 3]
    result = inspect_case("wav2vec_conv_drift").sweep(early[::-1])
    assert (result.last_healthy, result.first_failing) == (early[-1], None)
    assert result.forecast.module == real.module == "front_end.convs.3"
    assert result.forecast.earliest <= real.step <= (result.forecast.latest or math.inf)
    assert result.forecast.step == pytest.approx(real.step, rel=0.35)
    assert f"near step {result.forecast.step}" in str(result)


def test_a_drift_inside_a_module_is_seen(tmp_path):
    real, _ = train_and_save("attention_logit_creep", 6, tmp_path)
    result = inspect_case("attention_logit_creep").sweep(tmp_path)
    assert result.forecast.module == real.module and result.forecast.step == pytest.approx(real.step, rel=0.35)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.EXPECT is None])
def test_a_healthy_run_gets_no_forecast(name, tmp_path):
    _, paths = train_and_save(name, 8, tmp_path, steps=48)
    result = inspect_case(name).sweep(tmp_path, batches=1)
    assert (result.last_healthy, result.first_failing, result.forecast) == (paths[40], None, None)


def louder(gain):
    weights = healthy_job()["model"].state_dict()
    return weights | {"4.weight": weights["4.weight"] * gain}


def test_a_dead_runs_folder(tmp_path):
    files = {"checkpoint_best.pt": (20, 10), "checkpoint1.pt": (100, 100), "crash.pt": (150, 1e6), "a.pt": (9, 1)}
    for name, (step, gain) in files.items():
        torch.save({"model": louder(gain), "optimizer_history": [{"num_updates": step}]}, tmp_path / name)
    torch.save({"model": louder(torch.nan), "step": 200}, tmp_path / "nan.pt")
    torch.save({"model": nn.Linear(1, 1).state_dict(), "step": 3}, tmp_path / "other.pt")
    torch.save(louder(1), tmp_path / "average.pt")
    (tmp_path / "checkpoint_last.pt").write_bytes((tmp_path / "crash.pt").read_bytes()[:900])
    (tmp_path / "train.log").touch()

    result = Inspector(**healthy_job()).sweep(tmp_path)
    assert [(row.step, row.healthy) for row in result.rows] == [(9, 1), (20, 1), (100, 1), (150, 0), (200, 0)]
    assert (result.last_healthy, result.first_failing) == (tmp_path / "checkpoint1.pt", tmp_path / "crash.pt")
    assert (result.diagnosis.step, result.diagnosis.cause, result.diagnosis.module) == (150, "overflow", "4")
    assert result.rows[3].bits["4"] < 0 < result.rows[2].bits["4"]
    assert sorted(result.skipped) == ["average.pt", "checkpoint_last.pt", "other.pt"]
    assert str(result).startswith("The last healthy checkpoint is checkpoint1.pt (step 100).")
    assert "cut short" in str(result) and "does not fit" in str(result)
    assert {"last healthy", "checkpoint fails"} <= {text.get_text() for text in result.plot().legends[0].texts}


def test_steps_come_from_names_or_else_the_order_stays(tmp_path):
    for step in (900, 1000, 80):
        torch.save(louder(1), tmp_path / f"fp16_step{step}_loss0.5.pt")
    inspector = Inspector(**healthy_job())
    result = inspector.sweep(str(tmp_path / "*.pt"), batches=1)
    assert [row.step for row in result.rows] == [80, 900, 1000] and "numbers in the files' names" in str(result)

    given = [louder(1e6), louder(1), louder(1e6)]
    result = inspector.sweep(iter(given))
    assert result.first_failing is given[0] and result.last_healthy is given[1] and result.forecast is None
    assert "comes and goes" in str(result) and "<img" in result._repr_html_()


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master", "bf16-true"])
def test_the_inspector_is_left_as_it_was(precision):
    histories = []
    for sweeps in (False, True):
        inspector = Inspector(**(job := healthy_job()), precision=precision)
        inspector.keep_fp32("0")
        inspector.run(2)
        checkpoints, before = [copy.deepcopy(job["model"].state_dict())] * 2, state_of(job)
        checkpoints[1] = checkpoints[0] | {"4.bias": torch.full((3,), torch.nan)}
        if sweeps:
            assert inspector.sweep(checkpoints).first_failing is checkpoints[1]
        assert_same(state_of(job), before)
        assert (inspector.diagnosis, inspector.fp32_modules) == (None, ["0"])
        inspector.run(3)
        histories.append(inspector.history)
    assert histories[0] == histories[1]


def test_the_failed_batch_and_the_fp32_set_are_used():
    job = overflowing_job()
    checkpoints, inspector = [copy.deepcopy(job["model"].state_dict())], Inspector(**job)
    assert inspector.sweep(checkpoints, batches=1).first_failing is None
    diagnosis = inspector.run(5)
    assert inspector.sweep(checkpoints, batches=1).last_healthy is None and inspector.diagnosis is diagnosis
    inspector.keep_fp32("0")
    assert inspector.sweep(checkpoints, batches=1).first_failing is None


def test_a_swallowed_overflow_is_healthy_but_named():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Tanh())
    inspector = Inspector(model, [torch.full((1, 1), 4.0)], lambda model, x: model(x).sum())
    result = inspector.sweep([{"0.weight": torch.tensor([[40_000.0]])}])
    assert result.first_failing is None and "0 already overflows in checkpoints[0]" in str(result)


def test_names_stay_text(tmp_path):
    model = nn.ModuleDict({"_<b>$x^$": nn.Linear(1, 1)})
    torch.save(model.state_dict(), tmp_path / "<i>&1.pt")
    result = Inspector(model, iter([torch.ones(1)]), lambda model, x: model["_<b>$x^$"](x)).sweep(tmp_path)
    page = result._repr_html_()
    assert "&lt;i&gt;&amp;1.pt" in page and "<i>" not in page and "_<b>" not in page and "one batch" in page


def test_mistakes(tmp_path):
    inspector = Inspector(**healthy_job())
    for checkpoints, message in [
        ([], "list is empty"),
        (tmp_path, "no checkpoint at"),
        ([tmp_path / "typo.pt"], "No such file"),
        (louder(1), "not a OrderedDict"),
        ([7], "must be a state dict"),
        ([nn.Linear(1, 1).state_dict()], "None of the checkpoints can be used.*does not fit"),
    ]:
        with pytest.raises(ampinspect.Error, match=message):
            inspector.sweep(checkpoints)
    with pytest.raises(ampinspect.Error, match="batches must be a whole number"):
        inspector.sweep([louder(1)], batches=0)
