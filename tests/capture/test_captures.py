"""Captures as files: old ones, damaged ones, and those of another model."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from helpers import CASES, TESTS, assert_same, healthy_job, overflowing_job
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from usual_loop import train

import ampinspect
from ampinspect import Inspector
from ampinspect.capture.files import read_capture, write_capture

V1 = TESTS / "data/released/capture_v1.safetensors"  # `overflowing_job` under test_watch.train
V2 = TESTS / "data/released/capture_v2.safetensors"


def test_version_2_opens_whole():
    inspector = Inspector.from_capture(V2, CASES["gradient_penalty_sqrt"].build()["model"])
    found = inspector.diagnosis
    assert (found.cause, found.phase, found.module, found.op, found.line) == ("underflow", "backward", None, "sqrt", 31)
    assert "steepness = squared.sqrt()" in str(found) and "watcher's diagnosis" not in str(found)
    assert inspector.compare(1)["fp32"][0].loss == pytest.approx(10, abs=0.01)  # the real loss, and no stand-in


def with_last_call(path, **changes):
    with safe_open(V2, "pt") as opened:
        header = opened.metadata()
    fields = json.loads(header["capture"])
    fields["calls"][-1]["dict"] = list((dict(fields["calls"][-1]["dict"]) | changes).items())
    save_file(load_file(V2), path, header | {"capture": json.dumps(fields)})
    return path


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(function="torch.save"), "not among the functions"),
        (dict(function="os.system"), "not among the functions"),
        (dict(function="Tensor.apply_"), "not among the functions"),
        (dict(args=[{"object": [["ampinspect.trace.ops", "Place"], {}]}]), "cannot hold a Place"),
        (dict(links={"dict": [[0, [10_000, "0"]]]}), "do not fit together"),
    ],
)
def test_a_tape_may_call_only_what_is_on_the_list(changes, message, tmp_path):
    with pytest.raises(ampinspect.Error, match=message):
        Inspector.from_capture(
            with_last_call(tmp_path / "c", **changes), CASES["gradient_penalty_sqrt"].build()["model"]
        )


def test_every_dtype_that_is_written_is_read_back(tmp_path):
    class Model(nn.Linear):
        def forward(self, x, others):
            return super().forward(x)

    dtypes = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float64, torch.float8_e5m2]
    others = [*(torch.arange(3).to(dtype) for dtype in dtypes), torch.ones(0, 2), torch.eye(3)[:, 0], torch.tensor(2)]
    with ampinspect.watch(model := Model(1, 1), out=tmp_path, replay=False) as watcher:
        model(torch.tensor([torch.nan]), others).backward()
    assert_same(read_capture(watcher.capture).recording.calls[0].args[1], others)


def test_weights_that_share_memory_or_are_not_contiguous_are_read_back(tmp_path):
    flat = torch.arange(8.0)
    state = dict(whole=flat, same=flat, inside=flat[2:4], empty=flat[3:3], transposed=flat.view(2, 4).T)
    state |= dict(expanded=torch.ones(1).expand(3), conjugate=torch.tensor([1j]).conj())
    path = write_capture(replace(read_capture(V2), state=state), tmp_path / "capture")
    again = read_capture(path).state
    assert again.keys() == state.keys() and all(again[name].equal(state[name]) for name in state)


def test_a_capture_that_does_not_fit_leaves_the_old_file_and_no_draft(tmp_path):
    resource = pytest.importorskip("resource")
    capture = read_capture(V2)
    path = tmp_path / "capture"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(ampinspect.Error, match=r"Cannot write .*capture: File too large"):
            write_capture(capture, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_stale_draft_is_removed_and_one_that_is_being_written_stays(tmp_path):
    stale, busy = (tmp_path / f".{digit * 32}.tmp" for digit in "01")
    for folder in (stale, busy):
        folder.mkdir()
        (folder / ".tmpAbc123").touch()
        os.utime(folder, (0, 0))
    os.utime(stale / ".tmpAbc123", (0, 0))
    path = write_capture(read_capture(V2), tmp_path / "capture")
    assert set(tmp_path.iterdir()) == {busy, path}


def test_version_1_opens_whole(tmp_path):
    inspector = Inspector.from_capture(V1, overflowing_job()["model"])
    found = inspector.diagnosis
    assert (found.step, found.module, found.cause, found.samples) == (2, "0", "overflow", (4,))
    assert [(record.step, record.scale) for record in inspector.history] == [(0, 128), (1, 128), (2, 128)]
    assert "overflow in 0" in inspector._repr_mimebundle_()["text/html"]
    fix = inspector.suggest_fix(20)
    assert (fix.verified_steps, fix.loss) == (1, None)  # one step was captured, and its loss is a stand-in
    assert "loss is" not in str(fix) and len(inspector.compare(20)["fp32"]) == 1
    inspector.keep_fp32(*fix.modules)
    assert not inspector.replay().failed
    assert list(json.loads(inspector.export(tmp_path / "p.json").read_text())["modules"]) == ["0"]


def test_a_capture_opens_in_another_process_with_its_patch(tmp_path):
    job = overflowing_job()
    with Inspector(**job) as inspector:
        inspector.keep_fp32("3")
        ampinspect.apply(job["model"], inspector.export(tmp_path / "p.json"))
    ampinspect.apply(job["model"], tmp_path / "p.json")
    watcher, _ = train(job, lambda *parts: ampinspect.watch(*parts, out=tmp_path, first_step=43_000))
    script = f"""
import ampinspect
from torch import nn
model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Dropout(0.1), nn.Linear(8, 3))
inspector = ampinspect.Inspector.from_capture({str(watcher.capture)!r}, model)
print(inspector.fp32_modules, inspector.diagnosis.step, inspector.diagnosis.module, inspector.diagnosis.magnitude)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == f"['3'] 43002 0 {watcher.diagnosis.magnitude}"


def rewritten(path, **header):
    with safe_open(V1, "pt") as opened:
        save_file(load_file(V1), path, opened.metadata() | header)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no capture file"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.write_bytes(V1.read_bytes()[:100]), "cut short"),
        (lambda path: path.write_bytes(V1.read_bytes()[:-1]), "cut short"),
        (lambda path: torch.save({}, path), "not a capture"),
        (lambda path: save_file({"w": torch.ones(1)}, path), "not a capture"),
        (lambda path: rewritten(path, version="4"), "format version 4"),
        (lambda path: rewritten(path, capture="{}"), "damaged"),
        (lambda path: rewritten(path, capture="[" * 100_000), "damaged"),
    ],
)
def test_a_bad_file_gets_a_clear_error(write, message, tmp_path):
    write(tmp_path / "capture")
    with pytest.raises(ampinspect.Error, match=message):
        Inspector.from_capture(tmp_path / "capture", overflowing_job()["model"])


@pytest.mark.parametrize("damage", [dict(raised=5), dict(frozen=None), dict(loss=[99, ""]), dict(loss_factor="x")])
def test_a_damaged_field_gets_a_clear_error(damage, tmp_path):
    with safe_open(V1, "pt") as opened:
        rewritten(tmp_path / "capture", capture=json.dumps(json.loads(opened.metadata()["capture"]) | damage))
    with pytest.raises(ampinspect.Error, match="damaged"):
        Inspector.from_capture(tmp_path / "capture", overflowing_job()["model"])


@pytest.mark.parametrize("make", [lambda: healthy_job()["model"], lambda: nn.Linear(4, 8)])
def test_another_model_is_refused_and_unchanged(make):
    model = make()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(ampinspect.Error, match="of another model"):
        Inspector.from_capture(V1, model)
    assert_same(model.state_dict(), before)


def test_steps_on_a_capture_are_not_passed_off_as_training():
    inspector = Inspector.from_capture(V1, overflowing_job()["model"])
    inspector.keep_fp32("0")
    inspector.run(3)
    assert repr(inspector).startswith("The captured step is healthy when repeated")
