"""What a capture holds, who may read it, and the room that it takes."""

import dataclasses
import json
import os
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from fuzzing import ROUNDS, mutated_bytes, mutated_json, result_or_refusal, with_safetensors_header
from helpers import TESTS
from loops import batch, half, loud_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import ampinspect
from ampinspect import Inspector
from ampinspect.capture.files import read_capture
from ampinspect.ui.report import failure_page

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
OUT = Path("ampinspect-out")


def fail(model, *inputs, **options):
    with ampinspect.watch(model, **options) as watcher, half():
        model(*inputs or [batch(loud=True)]).float().sum().backward()
    return watcher


def test_only_its_owner_may_read_it_and_the_log_says_what_it_holds(caplog):
    before = os.umask(0o022)
    try:
        capture = fail(loud_model()).capture
    finally:
        os.umask(before)
    assert capture.stat().st_mode & 0o077 == 0
    assert "That file holds the weights, the step's tensors and a few lines of your source" in caplog.text


@dataclasses.dataclass
class Source:
    path: Path
    raw: bytes


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gain = loud_model(), torch.zeros(8)
        self.train_set = torch.randn(50, 8)
        self.register_buffer("test_set", torch.randn(50, 8))

    def forward(self, sample, mode):
        return self.body(sample["x"] * self.gain if mode == "loud" else sample["x"])

    def train_dataloader(self):
        return list(self.train_set)


@pytest.mark.parametrize("replay", [True, False])
def test_it_holds_nothing_that_the_step_did_not_read(replay, caplog):
    model = Reader()
    model.gain += 1000
    texts = dict(
        notes=["secret one"], name="secret two", ids=np.array(["secret3"]), source=Source(Path("/secret"), b"secret")
    )
    capture = fail(model, dict(x=batch(), **texts), "loud", replay=replay).capture
    content = capture.read_bytes()
    assert b"secret" not in content and b"secret".hex().encode() not in content
    assert not any(data[-1].numpy().tobytes() in content for data in (model.train_set, model.test_set))
    assert "the values of gain" in caplog.text
    assert Inspector.from_capture(capture, Reader()).suggest_fix().modules == ("body.1",)


@pytest.mark.parametrize(
    "pick", [lambda table, rows: table.float()[rows], lambda table, rows: table.to(rows.device).index_select(0, rows)]
)
def test_nor_the_unread_parts_of_a_batch_or_of_a_table(pick):
    model, table, everything = Reader(), torch.randn(100, 1), torch.randn(100)
    sample = dict(x=batch(loud=True).data, everything=everything, ids=[987654321], seen={"/secret/a.png": 1})
    with ampinspect.watch(model) as watcher, half():
        (model(sample, "quiet") - pick(table, torch.tensor([3, 7, 9, 11]))).square().mean().backward()
    content = watcher.capture.read_bytes()
    assert table[7].numpy().tobytes() in content and b"987654321" not in content and b"secret" not in content
    assert not any(data[50:54].numpy().tobytes() in content for data in (table, everything))
    assert (
        Inspector.from_capture(watcher.capture, Reader()).suggest_fix().fp32_loss
        == watcher.inspect().suggest_fix().fp32_loss
    )


class Tokenising(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gain_0 = loud_model(), torch.zeros(())

    def forward(self, texts):
        return self.body(torch.tensor([[len(text)] * 8 for text in texts]) * getattr(self, f"gain_{0}"))


def test_what_the_step_did_read_stays_and_is_announced(caplog):
    model = Tokenising()
    model.gain_0 += 100
    capture = fail(model, ["a long sentence"]).capture
    assert "the text that the model read, the values of gain_0" in caplog.text
    assert Inspector.from_capture(capture, Tokenising()).suggest_fix().modules == ("body.1",)


def little_room(monkeypatch, free, only_in=None):
    usage = shutil.disk_usage

    def less(path):
        return usage(path)._replace(free=free) if only_in in (None, str(path)) else usage(path)

    monkeypatch.setattr(shutil, "disk_usage", less)


def test_it_leaves_room_for_the_users_checkpoints(monkeypatch, caplog):
    model = loud_model()
    little_room(monkeypatch, free=5 * sum(weight.nbytes for weight in model.parameters()))
    watcher = fail(model)
    assert watcher.diagnosis.module == "1" and watcher.inspect().diagnosis
    assert not list(OUT.glob("capture*")) and "too little for your checkpoints" in caplog.text


def test_a_full_tmpdir_does_not_cost_the_diagnosis_or_the_capture(monkeypatch):
    little_room(monkeypatch, free=2**20, only_in=tempfile.gettempdir())
    watcher = fail(loud_model().extend([nn.Linear(1, 1600), nn.Linear(1600, 1600)]))
    assert watcher.diagnosis.module == "1" and list(OUT.glob("capture*")) == [watcher.capture]


def test_a_run_deletes_only_its_own_captures():
    earlier = [fail(loud_model()).capture for _ in range(3)]
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(4)))
    with ampinspect.watch(model, max_captures=2) as watcher:
        for layer in model:
            with half():
                layer(torch.tensor([1e6])).float().sum().backward()
    assert len(watcher.failures) == 4
    own = sorted(set(OUT.glob("capture*")) - set(earlier))
    assert all(path.exists() for path in earlier) and [path.name.split("-")[1] for path in own] == ["step0", "step3"]


@pytest.mark.long
def test_a_step_of_thousands_of_calls_opens_and_is_small():
    cell, state = nn.Linear(4, 4), torch.ones(4)
    with ampinspect.watch(cell, replay=False) as watcher:
        for _ in range(4500):
            state = cell(state)
        (state.sum() * torch.nan).backward()
    assert len(read_capture(watcher.capture).recording.calls) > 4500 and watcher.capture.stat().st_size < 2**23


@pytest.mark.parametrize("first", [1.0, -1e308])
def test_a_report_can_plot_the_largest_floats(first):
    capture = read_capture(TESTS / "data/released/capture_v3.safetensors")
    record = capture.history.records[0]
    capture.history.records = [
        dataclasses.replace(record, step=step, loss=value, grad_norm=value) for step, value in enumerate([first, 1e308])
    ]
    assert "<img" in (page := failure_page([capture.diagnosis], capture.history)) or "<svg" in page


def test_a_huge_file_that_is_no_capture():
    with open("huge", "wb") as file:
        file.truncate(2**40)
    assert "not a capture" in str(result_or_refusal(lambda: read_capture("huge")))
    Path("huge").write_bytes((TESTS / "data/released/capture_v3.safetensors").read_bytes())
    os.truncate("huge", 2**40)
    assert isinstance(result_or_refusal(lambda: read_capture("huge")), ampinspect.Error)


def write_mutant(sample, path, rng):
    kind = rng.choice(["bytes", "header", "fields", "fields", "fields"])
    if kind == "bytes":
        path.write_bytes(mutated_bytes(sample.read_bytes(), rng))
    elif kind == "header":
        path.write_bytes(with_safetensors_header(sample.read_bytes(), lambda text: mutated_json(text, rng)))
    else:
        with safe_open(sample, "pt") as opened:
            header, tensors = opened.metadata(), load_file(sample)
        fields = json.loads(header.get("capture") or tensors["capture"].numpy().tobytes())
        # One field at a time, or the 625 numbers of each random state would take most of the mutations.
        owner = rng.choice([fields, fields, rng.choice(rng.choice(fields["calls"])["dict"])])
        key = rng.choice(list(owner)) if owner is fields else 1
        mutant = mutated_json(json.dumps(owner[key]), rng)
        owner[key] = "the mutant"
        text = json.dumps(fields).replace('"the mutant"', mutant)
        if "capture" in header:
            header["capture"] = text
        else:
            tensors["capture"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        save_file(tensors, path, header)


@pytest.mark.parametrize("name", ["capture_v1", "capture_v2_767ed03", "capture_v3"])
def test_a_mutant_gives_a_capture_or_one_of_our_errors(name):
    outcomes, path = set(), Path("mutant")
    for seed in range(100 * ROUNDS):
        write_mutant(TESTS / f"data/released/{name}.safetensors", path, random.Random(seed))

        def read():
            capture = read_capture(path)
            assert str(capture.diagnosis).encode() and "<script" not in capture.diagnosis._repr_html_()
            if seed % 25 == 0 or ROUNDS > 1:  # noqa: B023 - it is called at once
                assert "<script" not in failure_page([capture.diagnosis], capture.history)
            return "opened"

        outcomes.add(isinstance(result_or_refusal(read), ampinspect.Error))
    assert outcomes == {True, False}
