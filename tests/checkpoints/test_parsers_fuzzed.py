"""Mutants of our sample checkpoints and logs. Each gives a result or one of our errors, under the caps.

`FUZZ_ROUNDS=50 pytest tests/test_parsers_fuzzed.py` tries 50 times as many.
"""

import argparse
import bz2
import collections
import functools
import gzip
import io
import json
import lzma
import random
import re
import shutil
import struct

import numpy as np
import pytest
import torch
from fuzzing import (
    ROUNDS,
    mutated_bytes,
    mutated_json,
    mutated_pickle,
    mutated_tree,
    result_or_refusal,
    with_safetensors_header,
    with_zip_record,
)
from helpers import TESTS
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import nn

import ampinspect

CHECKPOINTS = TESTS / "data" / "checkpoints"
HUGGING_FACE = CHECKPOINTS / "hf_checkpoint-40"
LOGS = TESTS / "data" / "logs"

# Checkpoints. Each function writes one mutant into an empty folder, and returns the path to read.


def written(path, data):
    path.write_bytes(data)
    return path


def saved(contents, **options):
    file = io.BytesIO()
    torch.save(contents, file, **options)
    return file.getvalue()


def every_builder():
    """A checkpoint that needs each of the unpickler's builders."""
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("sparse", torch.eye(3).to_sparse())
    model.register_buffer("conjugate", torch.ones(2, dtype=torch.cfloat).conj())
    model.register_buffer("expanded", torch.ones(1).expand(3, 3))
    extras = [collections.Counter("ab"), {1}, torch.Size([2]), b"x", argparse.Namespace(lr=0.1)]
    return {"model": model, "step": np.int64(3), "scaler": {"scale": torch.tensor(8.0)}, "scheduler": {"a": extras}}


def zipped_sample(rng):
    return rng.choice([(CHECKPOINTS / "lightning.ckpt").read_bytes(), saved(every_builder())])


def zip_bytes(folder, rng):
    return written(folder / "last.pt", mutated_bytes(zipped_sample(rng), rng))


def zip_pickle(folder, rng):
    mutate = rng.choice([mutated_pickle, mutated_pickle, mutated_bytes])
    mutant = with_zip_record(zipped_sample(rng), "data.pkl", lambda data: mutate(data, rng))
    return written(folder / "last.pt", mutant)


def old_format(folder, rng):
    data = saved(every_builder(), _use_new_zipfile_serialization=False)
    if rng.random() < 0.3:
        return written(folder / "last.pt", mutated_bytes(data, rng))
    start = data.index(b"\x80\x02}q\x00(X\x05\x00\x00\x00model")
    return written(folder / "last.pt", data[:start] + mutated_pickle(data[start:], rng))


def saved_values(folder, rng):
    optimizer = {"param_groups": [{"params": [0]}], "state": {0: {"step": torch.tensor(2.0)}}}
    contents = {"model": {"w": torch.ones(2)}, "optimizer": optimizer, "scaler": {"scale": 8.0}, "step": 3}
    return written(folder / "last.pt", saved(mutated_tree(contents, rng)))


def safetensors(folder, rng):
    data = (HUGGING_FACE / "model.safetensors").read_bytes()
    if rng.random() < 0.3:
        return written(folder / "model.safetensors", mutated_bytes(data, rng))
    return written(folder / "model.safetensors", with_safetensors_header(data, lambda text: mutated_json(text, rng)))


def sharded_folder(folder, rng):
    for name in "ab":
        torch.save({name: torch.ones(2)}, folder / f"{name}.bin")
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"a": "a.bin", "b": "b.bin"}}))
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 40}))
    shutil.copy(HUGGING_FACE / "scaler.pt", folder)
    path = rng.choice(sorted(folder.iterdir()))
    if path.suffix == ".json":
        path.write_text(mutated_json(path.read_text(), rng))
    else:
        path.write_bytes(with_zip_record(path.read_bytes(), "data.pkl", lambda data: mutated_pickle(data, rng)))
    return folder


def distributed_folder(folder, rng):
    shutil.copytree(CHECKPOINTS / "fsdp_two_ranks", folder, dirs_exist_ok=True)
    name, mutate = rng.choice([(".metadata", mutated_pickle)] * 3 + [("__0_0.distcp", mutated_bytes)])
    written(folder / name, mutate((folder / name).read_bytes(), rng))
    return folder


# Logs

WORDS = [
    *(b"nan", b"inf", b"null", b"1e999", b"1e-999", b"9" * 50, b"-1", b"0", b"0.0", b"1,024", b"1.024", b"e", b"."),
    *(b"loss ", b"step ", b"epoch ", b"loss_scale ", b"grad_norm ", b"rank ", b"Error: ", b"overflow, skipping "),
    *(b"\n", b"\r", b"\t", b" ", b",", b";", b"|", b'"', b"{", b"}", b"[", b"]", b"/", b"-", b"#", b"%|", b"\x1b["),
    *(b"Traceback (most recent call last):\n", b"<script>", "∅²٣İ".encode(), b"\xff\xfe"),
]


@functools.cache
def log_samples(*suffixes):
    return [path.read_bytes() for path in sorted(LOGS.rglob("*")) if path.suffix in suffixes]


def some_lines(rng):
    lines = rng.choice(log_samples(".log", ".txt", ".md")).splitlines(keepends=True)
    start = rng.choice([0, rng.randrange(len(lines)), max(0, len(lines) - 25)])
    return b"".join(lines[start : start + 25])


def text_bytes(folder, rng):
    return written(folder / "train.log", mutated_bytes(some_lines(rng), rng, WORDS))


def text_numbers(folder, rng):
    numbers = [
        b"nan",
        b"inf",
        b"null",
        b"0",
        b"-1",
        b"1e-320",
        b"1e299",
        b"1.7e308",
        b"-1.7e308",
        b"9" * 15,
        b"9" * 5000,
    ]
    share = rng.choice([0.01, 0.1, 0.5])
    text = rng.choice([some_lines(rng), rng.choice(log_samples(".csv"))])
    mutant = re.sub(rb"\d[\d.]*", lambda old: rng.choice(numbers) if rng.random() < share else old[0], text)
    return written(folder / "train.log", mutant)


def table_bytes(folder, rng):
    return written(folder / "metrics.csv", mutated_bytes(rng.choice(log_samples(".csv")), rng, WORDS))


def json_values(folder, rng):
    return written(folder / "trainer_state.json", mutated_json((LOGS / "trainer_state.json").read_text(), rng).encode())


def archive_bytes(folder, rng):
    compress = rng.choice([functools.partial(gzip.compress, mtime=0), bz2.compress, lzma.compress])
    return written(folder / "train.log", mutated_bytes(compress(some_lines(rng)), rng))


def event_records(folder, rng):
    data = (LOGS / "more/events.out.tfevents.nan").read_bytes()
    path = folder / "events.out.tfevents.1"
    if rng.random() < 0.2:
        return written(path, mutated_bytes(data, rng))
    with path.open("wb") as file:
        writer = RecordWriter(file)  # it puts the checksums right
        while data:
            (length,) = struct.unpack("<Q", data[:8])
            record = data[12 : 12 + length]
            data = data[16 + length :]
            if file.tell() and rng.random() < 0.05:
                record = rng.choice([mutated_bytes(record, rng, WORDS), odd_event(rng)])
            writer.write(record)
    return path


def odd_event(rng):
    number = rng.choice([0.0, -1.0, 1e38, float("inf"), float("nan")])
    tensor = {"dtype": rng.choice([1, 2, 7, 19]), "float_val": [number] * rng.randrange(3)}
    tensor["tensor_content"] = rng.randbytes(rng.choice([0, 0, 3, 4, 8]))
    value = rng.choice([{"simple_value": number}, {"tensor": tensor}])
    value["tag"] = rng.choice(["", "loss", "step", "epoch", "loss_scale", "grad_norm", "<script>loss", "loss" * 9999])
    step = rng.choice([-1, 0, 2**63 - 1, -(2**63)])
    return Event(wall_time=number, step=step, summary={"value": [value]}).SerializeToString()


def read_log_sometimes_drawn(path, drawn):
    log = ampinspect.read_log(path)
    return log if drawn else str(log)  # a plot takes as long as 50 readings


CHECKPOINT_MUTANTS = [zip_bytes, zip_pickle, old_format, saved_values, safetensors, sharded_folder, distributed_folder]
LOG_MUTANTS = [text_bytes, text_numbers, table_bytes, json_values, archive_bytes, event_records]


def mutants(write, amount, tmp_path):
    for seed in range(amount * ROUNDS):
        folder = tmp_path / f"seed_{seed}"  # that of a mutant that fails is left
        folder.mkdir()
        yield write(folder, random.Random(seed))
        shutil.rmtree(folder)


@pytest.mark.parametrize("write", CHECKPOINT_MUTANTS)
def test_a_mutated_checkpoint_gives_a_result_or_our_error(write, tmp_path):
    read = ampinspect.read_checkpoint
    outcomes = [result_or_refusal(functools.partial(read, path)) for path in mutants(write, 40, tmp_path)]
    assert {isinstance(outcome, ampinspect.Error) for outcome in outcomes} == {True, False}


@pytest.mark.parametrize("write", LOG_MUTANTS)
def test_a_mutated_log_gives_a_result_or_our_error(write, tmp_path):
    outcomes = []
    for number, path in enumerate(mutants(write, 25, tmp_path)):
        outcomes.append(result_or_refusal(functools.partial(read_log_sometimes_drawn, path, number % 25 == 0)))
    assert not all(isinstance(outcome, ampinspect.Error) for outcome in outcomes)
