"""What commits 0a2099a and 767ed03 offered and wrote. Later releases may add to these lists, and never take away."""

import copy
import dataclasses
import inspect
import json
import pickle
import runpy
from importlib import import_module

import plain_loop
import pytest
import torch
from helpers import TESTS, inspect_silent, overflowing_job
from shells import shell  # noqa: F401
from torch import nn
from usual_loop import train

import ampinspect
from ampinspect import Inspector
from ampinspect.cli import main

RELEASED = TESTS / "data/released"

SIGNATURES = {
    "Inspector": "model, batches, loss_fn=None, optimizer=None, *, precision='fp16-mixed', checkpoint=None, "
    "init_scale=None, scaler=None, lr_scheduler=None, clip_norm=None, device=None, rewind=True, accumulate=1",
    "Inspector.from_capture": "path, model, loss_fn=None, *, device=None",
    "Inspector.from_trainer": "trainer, **arguments",
    "Inspector.from_lightning": "module, batches, **arguments",
    "Inspector.evaluate": "self, call",
    "Inspector.audit": "self, steps=20",
    "Inspector.step": "self",
    "Inspector.run": "self, steps",
    "Inspector.replay": "self, step=None",
    "Inspector.reset": "self",
    "Inspector.close": "self",
    "Inspector.headroom": "self",
    "Inspector.scale_window": "self",
    "Inspector.keep_fp32": "self, *patterns",
    "Inspector.release": "self, *patterns",
    "Inspector.suggest_fix": "self, steps=20",
    "Inspector.compare": "self, steps=20",
    "Inspector.sweep": "self, checkpoints, batches=4",
    "Inspector.export": "self, path",
    "Inspector.report": "self, path",
    "Inspector.plot": "self, view='loss_scale'",
    "Diagnosis": "step, cause, phase, module, op=None, file=None, line=None, fp32_fixes=None, rank=0, magnitude=None, "
    "samples=(), advice='', path=(), rounded_at=None, raised=None",
    "Fix": "modules, verified_steps, advice, reasons=None, verified_seeds=0, weight_share=0.0, matmul_share=0.0, "
    "loss=None, fp32_loss=None, bf16_works=None",
    "TrainingFailure": "diagnosis, capture=None",
    "apply": "model, path",
    "read_checkpoint": "path",
    "read_log": "path",
    "fp32": "",
    "watch": "model=None, optimizer=None, scaler=None, *, out='ampinspect-out', on_failure='warn', max_captures=5, "
    "first_step=0, replay=True",
}
ATTRIBUTES = {
    "inspector": "diagnosis fp32_modules fp32_lines history precision restored warnings __enter__ __exit__",
    "diagnosis": "step cause phase module op file line fp32_fixes rank magnitude samples advice path rounded_at "
    "raised to_dict",
    "place": "phase module op file line derivative source location excerpt",
    "fix": "modules reasons verified_steps verified_seeds weight_share matmul_share loss fp32_loss bf16_works "
    "advice lines",
    "audit": "findings probes complete",
    "finding": "kind phase module modules file line error floor surviving message step",
    "probe": "step error floor",
    "history": "to_frame",
    "headroom": "to_frame",
    "record": "step loss scale skipped grad_norm failed",
    "row": "module format max_abs bits grad_max_abs grad_bits grad_underflow weight_max_abs weight_bits from_fp32",
    "window": "low high",
    "warning": "kind module modules step message",
    "comparison": "keys values items get __getitem__ errors",
    "restored": "left_out __contains__",
    "sweep": "rows last_healthy first_failing diagnosis forecast skipped plot",
    "sweep row": "checkpoint name step healthy loss bits tightest",
    "forecast": "module step earliest latest bits bits_lost first_step last_step",
    "checkpoint": "weights step loss_scale",
    "log": "kind verdict overflow_events last_loss_scale last_step first_nan_step reached_minimum plot",
    "watcher": "diagnosis capture history warnings metrics close failures inspect __enter__ __exit__",
    "error": "diagnosis capture",
}
MAGICS = [
    "%amp_inspect model batches loss_fn optimizer precision=fp16 checkpoint=weights init_scale=128 scaler=apex "
    "lr_scheduler=None clip_norm=1 device=cpu rewind=True",
    "%amp_inspect model batches --loss-fn loss_fn --init_scale=128",
    "%amp_step",
    "%amp_step 5",
    "%amp_audit 1",
    "%amp_fix 2",
    "%amp_fix 2 --apply",
    "%amp_fp32 1 3",
    "%amp_fp32 1 --off 3",
    "%amp_fp32",
    "%amp_export precision.json",
    "%%amp_watch replay=False\npass",
    "%%amp_watch model optimizer None out=caught on_failure=raise max_captures=1 first_step=7\npass",
    "%amp_log train.log",
    "%%amp_log\nstep 10 loss 2.5\nstep 20 loss nan",
]
FLAGS = {
    "": "--version demo check log run report",
    "demo": "--out",
    "check": "--steps --out --seed --audit",
    "log": "--plot",
    "run": "--out --patch --on-failure -m",
    "report": "--out",
}
WRITERS = ["", "_767ed03"]  # in the samples' names


def test_names():
    names = "Diagnosis Error Fix Inspector TrainingFailure apply fp32 read_checkpoint read_log watch"
    assert set(names.split()) <= set(ampinspect.__all__)
    assert issubclass(ampinspect.TrainingFailure, ampinspect.Error) and ampinspect.__version__


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trainer", ["transformers", "lightning"])
def test_callbacks(trainer):
    callback = import_module(f"ampinspect.integrations.{trainer}").WatchCallback
    assert callback(out="here", on_failure="raise", max_captures=1, first_step=3, replay=False).watcher is None


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    now = inspect.signature(eval(f"ampinspect.{name}")).parameters
    positional = [key for key, argument in released.items() if argument.kind < argument.KEYWORD_ONLY]
    assert list(now)[: len(positional)] == positional
    for key, argument in released.items():
        assert now[key].kind == argument.kind
        assert argument.default in (argument.empty, now[key].default) or key == "reasons"  # its default is a factory
    assert [key for key in now.keys() - released if now[key].default is now[key].empty] == []


def test_result_attributes(tmp_path):
    job = overflowing_job()
    inspector = Inspector(**job, checkpoint=job["model"].state_dict())
    inspector.run(2)
    window, diagnosis = inspector.scale_window(), inspector.run(1)
    growing = [{"model": {"weight": torch.tensor([[1500.0 * 2**n]])}, "step": 100 * n} for n in range(5)]
    tight = Inspector(nn.Linear(1, 1, bias=False), [torch.tensor([2.0])], lambda m, x: m(x), checkpoint=growing[-1])
    tight.step()
    sweep = tight.sweep(growing[:4])
    audit = inspect_silent("count_stops_at_256").audit(3)
    results = {
        "audit": audit,
        "finding": audit.findings[0],
        "probe": audit.probes[0],
        "history": inspector.history,
        "headroom": inspector.headroom(),
        "inspector": inspector,
        "diagnosis": diagnosis,
        "place": diagnosis.path[0],
        "fix": inspector.suggest_fix(2),
        "record": inspector.history[0],
        "row": inspector.headroom()[0],
        "window": window,
        "warning": tight.warnings[0],
        "comparison": inspector.compare(1),
        "restored": inspector.restored,
        "sweep": sweep,
        "sweep row": sweep.rows[0],
        "forecast": sweep.forecast,
        "checkpoint": ampinspect.read_checkpoint(TESTS / "data/checkpoints/lightning.ckpt"),
        "log": ampinspect.read_log(TESTS / "data/logs/swin.log"),
        "watcher": train(overflowing_job(), lambda *parts: ampinspect.watch(*parts, out=tmp_path))[0],
        "error": ampinspect.TrainingFailure(diagnosis),
    }
    missing = [(kind, n) for kind, names in ATTRIBUTES.items() for n in names.split() if not hasattr(results[kind], n)]
    assert missing == []
    assert type(results["fix"].reasons) is dict and type(inspector.fp32_modules) is list
    assert pickle.loads(pickle.dumps(diagnosis)) == diagnosis and dataclasses.asdict(results["fix"])["modules"]


def test_magics(shell, tmp_path):  # noqa: F811
    shell.user_ns["weights"] = shell.user_ns["model"].state_dict()
    (tmp_path / "train.log").write_text("step 10 loss 2.5\nstep 20 loss nan\n")
    for cell in MAGICS:
        shell.run_cell(cell).raise_error()
    assert list(json.loads((tmp_path / "precision.json").read_text())["modules"]) == ["0"]
    assert shell.user_ns["amp_watcher"].history == []


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert set(FLAGS[command].split()) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("writer", WRITERS)
def test_the_config_and_the_snippet_train_alike(writer):
    class Case:
        build, STEPS = lambda: overflowing_job(precision="fp16-master"), 6

    snippet, config = runpy.run_path(RELEASED / f"snippet_v1{writer}.py"), RELEASED / f"precision_v1{writer}.json"
    with_config = plain_loop.train(Case, patch=lambda model: ampinspect.apply(model, config))
    assert plain_loop.train(Case).failed_step == 2 and with_config.failure is None
    assert plain_loop.train(Case, patch=snippet["apply"]) == with_config


@pytest.mark.parametrize("writer", WRITERS)
def test_a_model_that_the_snippet_patched_can_be_inspected_and_watched(writer, tmp_path):
    def patched():
        runpy.run_path(RELEASED / f"snippet_v1{writer}.py")["apply"]((job := overflowing_job())["model"])
        return job

    with Inspector(**patched()) as inspector:
        inspector.keep_fp32("1")
        assert inspector.run(4) is None and inspector.headroom()
    assert train(patched(), lambda *parts: ampinspect.watch(*parts, out=tmp_path))[0].diagnosis is None


def test_the_capture():
    found = Inspector.from_capture(RELEASED / "capture_v1.safetensors", overflowing_job()["model"]).diagnosis
    assert (found.step, found.module, found.cause, found.samples) == (2, "0", "overflow", (4,))


@pytest.mark.parametrize("name", ["capture_v2_767ed03", "capture_v3"])
def test_a_capture_with_every_kind_of_part(name):
    model = plain_loop.load(RELEASED / "tagger.py").Tagger()
    inspector = Inspector.from_capture(RELEASED / f"{name}.safetensors", model)
    found = inspector.diagnosis
    assert (found.step, found.module, found.cause, found.fp32_fixes) == (2, "first", "overflow", True)
    tolerance = 1e-3 if torch.__version__ >= "2.13" else 0.1  # another build may draw other dropout masks
    assert found.magnitude == pytest.approx(322_297, rel=tolerance) and "watcher's diagnosis" not in str(found)
    assert [record.step for record in inspector.history] == [0, 1, 2]
    fix = inspector.suggest_fix()
    assert fix.modules == ("first",) and fix.fp32_loss == pytest.approx(1.078, rel=tolerance)


@pytest.mark.parametrize("writer", WRITERS)
def test_the_pickled_patched_model(writer, tmp_path):
    saved = torch.load(RELEASED / f"patched_model_v1{writer}.pt", weights_only=False)
    model, x = saved["model"], saved["input"]
    for variant in (model, copy.deepcopy(model).float().half(), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(variant(x), saved["output"], atol=2e-3, rtol=2e-3)

    with Inspector(model, [x], lambda model, x: model(x).sum(), precision="fp16-true") as inspector:
        reasons = json.loads(inspector.export(tmp_path / "precision.json").read_text())["modules"]
        assert reasons == {"0": "it overflows", "1": "its variance is large"} and inspector.run(1) is None
        inspector.release("0", "1")
        assert inspector.run(1).cause == "overflow"
