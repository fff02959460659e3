"""Logs as trainers write them and as people keep them. The verdicts expected here are model-labelled."""

import bz2
import csv
import gzip
import importlib
import itertools
import json
import lzma
import math
import pickle
import random
import re
import shutil
import subprocess
import sys
import tracemalloc

import pytest
from helpers import ROOT, TESTS

import ampinspect
from ampinspect.log_report import read_pasted
from ampinspect.logs.entries import Format
from ampinspect.logs.lines import CHUNK

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

LOGS = TESTS / "data/logs"
MANIFEST = json.loads((LOGS / "manifest.json").read_text())
FACTS = ("overflow_events", "last_loss_scale", "last_step", "first_nan_step", "reached_minimum", "kind")
KINDS = {
    "normal_backoff": "fairseq_fp16_simple fairseq_memeff fairseq_amp lightning deepspeed_fused apex_2ranks",
    "sudden_collapse": "fairseq_fp16_min_scale deepspeed_new apex_to_zero",
    "slow_decline": "fairseq_old",
    "nan_loss": "opennmt hf_trainer trainer_state megatron swin mmengine",
}
CONSOLE_LOGS = [name for name in MANIFEST if name.endswith(".log")]
MORE = {f"more/{name}": about for name, about in json.loads((LOGS / "more/manifest.json").read_text())["files"].items()}
MORE_CONSOLE_LOGS = [name for name in MORE if name.endswith(".log")]


def facts(log):
    return tuple(getattr(log, name) for name in FACTS)


def sample(name):
    return (LOGS / name).read_bytes().decode()


def paste(*parts):
    return read_pasted("\n".join(line for part in parts for line in ([part] if isinstance(part, str) else part)))


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return ampinspect.read_log(tmp_path / "log")

    return read


def fairseq(step, scale, loss=4.5):
    return f"epoch 001: {step:6} / 9000 loss={loss}, ppl=22.6, num_updates={step}, gnorm=0.8, loss_scale={scale:g}"


def overflows(*exponents):
    return [f"NOTE: gradient overflow detected, ignoring gradient, setting loss scale to: {2.0**n}" for n in exponents]


def apex(*exponents, scaler=0):
    return [
        f"Gradient overflow.  Skipping step, loss scaler {scaler} reducing loss scale to {2.0**n}" for n in exponents
    ]


def zero(old, new):
    return f"[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: {old}, reducing to {new}"


def bar(step, total=500):
    return f"{100 * step // total:3}%|##   | {step}/{total} [00:10<01:00,  2.00it/s]"


def trainer(loss, norm=None):
    return f"{{'loss': {loss}, " + (f"'grad_norm': {norm}, " if norm else "") + "'learning_rate': 1e-05, 'epoch': 0.5}"


MINIMUM = "FloatingPointError: Minimum loss scale reached (0.0001). Your loss is probably exploding."

# The samples


@pytest.mark.parametrize("name", MANIFEST)
def test_each_sample_gives_its_true_values(name):
    log, true = ampinspect.read_log(LOGS / name), MANIFEST[name]["true"]
    assert {key: getattr(log, key) for key in true if key in FACTS} == {key: true[key] for key in true if key in FACTS}
    assert name.startswith(tuple(KINDS[log.kind].split()))
    assert "This log cannot show" in str(log) and "Next: " in log.verdict
    if "records" in true:
        assert f"{true['records']} records" in str(log) and f"from record {true['first_nan_record']}" in log.verdict
        assert next(n for n, p in enumerate(log._points, 1) if p.grad_norm == math.inf) == true["first_inf_record"]


@pytest.mark.parametrize("name", MORE)
def test_each_further_sample_gives_its_true_values(name):
    log, true = ampinspect.read_log(LOGS / name), MORE[name]["true"]
    found = dict(zip(FACTS, facts(log), strict=True), dead=log.kind not in ("no_failure", "normal_backoff"))
    assert {key: found[key] for key in true} == true
    assert true["dead"] or log.kind == "no_failure"
    if "inconclusive" in MORE[name]["kind"]:
        assert log.kind == "inconclusive"
    if before := MORE[name].get("advice_names_step_before"):
        assert int(re.search(r"a checkpoint from step (\d+)", log.verdict)[1]) < before


# How people keep logs


def each_line(change):
    return lambda text: re.sub(r"[^\r\n]+", lambda line: change(line[0]), text)


def from_ranks(*prefixes):
    return lambda text: "".join(f"{prefix}{line}\n" for line in text.split("\n") if line for prefix in prefixes)


REMARKS = """
I get loss nan after step 7, and my loss_scale: 3 looks odd. Any idea?
```
Traceback (most recent call last):
  File "train.py", line 12, in step
    loss = 0.5 * criterion(output, target)
KeyboardInterrupt
min_loss_scale: 0.0001
"""
KEEPING = {
    "OFA prefix": each_line("2022-03-21 23:16:51 - trainer.py[line:922] - INFO: {}".format),
    "hydra prefix": each_line("[2021-07-22 17:10:50,251][fairseq.trainer][INFO] - {}".format),
    "one rank": each_line("[rank3]:{}".format),
    "quoted": each_line("> {}".format),
    "coloured": each_line(lambda line: re.sub(r"(loss|\d+\.\d+)", "\x1b[1;32m\\1\x1b[0m", line)),
    "colours without escapes": each_line(lambda line: re.sub(r"(\d+\.\d+)", r"[32m\1[0m", line)),
    "from a web page": lambda text: text.replace(" ", "\xa0"),
    "spaces squeezed": lambda text: re.sub(r"[ \t]+", " ", text),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "no last line break": str.rstrip,
    "remarks": lambda text: REMARKS + text.replace("\n", REMARKS, 12) + REMARKS,
    "named ranks": from_ranks("[rank0]:", "[rank1]:", "[rank2]:"),
    "srun": from_ranks("0: ", "1: "),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 big-endian, unmarked": lambda text: text.encode("utf-16-be"),
    "UTF-8 marked": lambda text: text.encode("utf-8-sig"),
    "Windows code page": lambda text: ("é\n" + text).encode("cp1252", "replace"),
    "gzip": lambda text: gzip.compress(text.encode(), 1),
    "gzip of UTF-16": lambda text: gzip.compress(text.encode("utf-16"), 1),
    "bzip2": lambda text: bz2.compress(text.encode(), 1),
    "zstd": lambda text: zstd.compress(text.encode()),
    "UTF-32": lambda text: text.encode("utf-32"),
    "GBK": lambda text: ("训练开始\n" + text).encode("gbk", "replace"),
    "no-break spaces far down": lambda text: "Starting up.\n" * 999 + text.replace(" ", "\xa0"),
    "a hole of NULs": lambda text: "Starting up.\n" * 99 + "\0" * 9999 + text,
    "rotated, with NULs in front": lambda text: "\0" * 9999 + text,
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}


@pytest.mark.parametrize("way", KEEPING)
def test_the_way_a_log_is_kept_changes_nothing(way, read):
    for name in CONSOLE_LOGS + MORE_CONSOLE_LOGS:
        assert facts(read(KEEPING[way](sample(name)))) == facts(ampinspect.read_log(LOGS / name)), name


@pytest.mark.parametrize("name", [name for name in CONSOLE_LOGS if not name.startswith("hf")])
def test_copies_that_name_no_rank(name, read):
    assert facts(read(from_ranks("", "", "")(sample(name)))) == facts(ampinspect.read_log(LOGS / name))


@pytest.mark.parametrize("name", ["fairseq_fp16_min_scale.log", "fairseq_memeff_json.log", "megatron.log", "swin.log"])
def test_the_files_of_two_ranks_one_after_the_other(name, read):
    both = from_ranks("[rank0]:")(sample(name)) + from_ranks("[rank1]:")(sample(name))
    assert facts(read(both)) == facts(ampinspect.read_log(LOGS / name))


def test_a_paste_that_begins_and_ends_among_copies():
    named = [f"[rank{rank}]: {line}" for line in overflows(6, 5, 4) for rank in (0, 1)]
    assert paste(named[1:-1]).overflow_events == 3
    assert paste([line for line in overflows(6, 5, 4, 3, 2) for _ in range(4)][3:-1]).overflow_events == 5
    assert paste(apex(9, 9, 8, 8, 7, 6, 6, 5, 5)).overflow_events == 5


def test_equal_lines_that_are_not_copies():
    assert paste(overflows(0, 0, 0)).overflow_events == 3
    assert paste([zero(1, 1)] * 4).overflow_events == 4
    assert (
        paste(*([f"step {n} loss 2.5", f"step {n + 5} loss 2.4", *apex(17)] for n in (10, 20, 30))).overflow_events == 3
    )
    assert paste(apex(15, scaler=0), apex(15, scaler=1), apex(14, scaler=0)).overflow_events == 3
    assert paste([f"{100 + n}: {line}" for n, line in enumerate(overflows(6, 5, 4))]).overflow_events == 3


@pytest.mark.parametrize("name", [name for name in CONSOLE_LOGS if name.startswith(("fairseq", "deepspeed"))])
def test_only_the_overflow_lines(name):
    log, true = (
        paste([line for line in sample(name).splitlines() if "overflow" in line.lower()]),
        MANIFEST[name]["true"],
    )
    assert log.overflow_events == true["overflow_events"]
    assert (log.kind == "normal_backoff") != bool(true.get("reached_minimum"))
    assert "cannot show the loss," in str(log)


@pytest.mark.parametrize(
    "name", ["apex_to_zero.log", "fairseq_fp16_min_scale.log", "fairseq_old_simple.log", "megatron.log"]
)
def test_line_breaks_lost(name, read):
    assert facts(read(sample(name).replace("\n", " "))) == facts(ampinspect.read_log(LOGS / name))


@pytest.mark.parametrize(
    "last",
    [*overflows(12), *apex(12), zero(8192, 4096), fairseq(1200, 4096), "loss 2.5 loss_scale 4096.0 step 1200"],
)
def test_a_last_line_cut_anywhere_gives_no_wrong_number(last):
    before = [fairseq(1100, 8192)] if "num_updates" in last else ["step 1100 loss 2.6 loss_scale 8192"]
    for end in range(len(last) + 1):
        log = paste(before, last[:end])
        assert log.last_loss_scale in (8192, 4096) and log.last_step in (1100, 1200), last[:end]
    assert log.last_loss_scale == 4096


def test_an_archive_cut_short_gives_what_it_has(read):
    log = read(gzip.compress(sample("apex_to_zero.log").encode())[:5000])
    assert 100 < log.overflow_events < 1091 and "cut short" in str(log)
    assert read(gzip.compress(b"step 1 loss 2.5\n" * 9999)[:-4]).kind == "inconclusive"


def test_the_name_of_a_file_is_not_believed(tmp_path):
    (tmp_path / "train.log.gz").write_text(sample("swin.log"), encoding="utf-8")
    assert ampinspect.read_log(tmp_path / "train.log.gz").first_nan_step == 240


@pytest.mark.parametrize("name", [name for name in MORE if name.endswith((".csv", ".txt"))])
def test_tables_saved_again(name, read):
    rows = [[cell.strip() for cell in row] for row in csv.reader(sample(name).replace("\t", ",").splitlines())]

    def saved(separator, rows=rows, edge=""):
        return "".join(f"{edge}{separator.join(row)}{edge}\n" for row in rows)

    copies = [
        "sep=;\nMy run;;\n" + saved(";").replace(".", ",") + ";;\n",
        saved("\t", [row[::-1] for row in rows]).upper().encode("utf-16"),
        saved(", ", [rows[0], ["-"] * len(rows[0]), *rows[1:3], [], *rows]).encode("utf-8-sig"),
        saved('","', edge='"').rstrip().encode("utf-8-sig"),
        saved(" | ", [rows[0], ["---"] * len(rows[0]), *rows[1:]], "|"),
        saved("   "),
    ]
    assert [facts(read(copy)) for copy in copies] == [facts(ampinspect.read_log(LOGS / name))] * len(copies)


def test_trainer_state_on_one_line_or_cut_short(read):
    state = json.loads(sample("trainer_state.json"))
    assert facts(read(json.dumps(state, separators=(",", ":"))))[2:4] == (40, 31)
    assert facts(read(sample("trainer_state.json")[:-900]))[2:4] == (40, 31)
    assert facts(read("Here is my file:\n" + sample("trainer_state.json")))[2:4] == (40, 31)
    assert read(json.dumps({**state, "global_step": 44}, indent=2)).last_step == 44


def test_tables_from_spreadsheets_and_other_loggers(read):
    text, true = sample("lightning_metrics.csv"), facts(ampinspect.read_log(LOGS / "lightning_metrics.csv"))
    assert facts(read("My run\n\n" + text.replace(",", ";").replace(".", ","))) == true
    assert facts(read(text.replace(",", "\t").encode("utf-16"))) == true
    assert facts(read(re.sub(r"[^,\r\n]+", r'"\g<0>"', text))) == true
    for separator, cell in [(",", '"65,536.0"'), (",", '"65,536"'), (";", "65.536,0"), (";", "65 536,0")]:
        assert read(f"step{separator}loss_scale\n1{separator}{cell}\n").last_loss_scale == 65536
    sparse = read("step,train/loss_step,grad_2.0_norm_total,val_loss\n49,,0.5,\n49,2.5,,\n99,nan,,\n99,,,nan\n")
    assert facts(sparse) == (None, None, 99, 99, False, "nan_loss") and "2 records" in str(sparse)
    assert read("Step\tTraining Loss\tValidation Loss\n10\t2.100000\t2.2\n20\t0.000000\tnan\n").first_nan_step == 20


def test_a_folder_stands_for_its_log(tmp_path):
    assert ampinspect.read_log(LOGS).first_nan_step == 31
    shutil.copy(LOGS / "more/yolo_results_padded_nan.csv", tmp_path / "results.csv")
    assert ampinspect.read_log(tmp_path).first_nan_step == 9


# Other wordings


@pytest.mark.parametrize(
    ("line", "step", "loss", "scale"),
    [
        ("| epoch 004 | loss 6.1 | ppl 68 | num_updates 812 | gnorm 0.4 | clip 0% | loss_scale 0.500", 812, 6.1, 0.5),
        ('{"epoch": 2, "update": 1.5, "loss": "88.2", "num_updates": "600", "loss_scale": "0.0312"}', 600, 88.2, 2**-5),
        (
            "epoch 002:  8%|#| 8/99 [00:03<00:30, 3it/s, loss=5.5, num_updates=107, loss_scale=1.04858e+06]",
            107,
            5.5,
            2**20,
        ),
        ("[2020-01-01 INFO] Step 300/80000; acc:  21.50; ppl: 90.02; xent: 4.50; lr: 0.0002; 90 sec", 300, 4.5, None),
        ("Epoch  2,   300/ 9000; acc:  21.50; ppl:  90.02; xent:   4.50; 3000 src tok/s;", 300, 4.5, None),
        ("Step 300; acc: 21.5; ppl: 90.0; xent: 4.5; lr: 0.0002;", 300, 4.5, None),
        (
            " [2025-01-01 10:00:00] iteration 7/ 90 | consumed samples: 7 | lm loss: 9.5E+00 | loss scale: 4.0 |",
            7,
            9.5,
            4,
        ),
        ("mmseg - INFO - Iter [150/8000]\tlr: 1e-03, decode.loss_ce: 0.5, loss: 0.75", 150, 0.75, None),
        ("mmdet - INFO - Epoch [3][50/200]\tlr: 1e-03, loss_cls: 0.5, loss: 0.75, grad_norm: 2.0", 450, 0.75, None),
        (
            "Epoch: [3]  [ 40/625]  eta: 0:05:00  lr: 0.0005  loss: 3.25 (3.50)  loss_scale: 512.0 (600.1)",
            40,
            3.25,
            512,
        ),
        ("Epoch 1:  20%|## | 20/100 [00:04<00:16, 5.00it/s, v_num=0, train_loss=0.75]", 20, 0.75, None),
        ("Loss 7.5   Epoch: 0   Global Step: 60   Fp16 Grad Scale: 256", 60, 7.5, 256),
        ("Train: 3 [ 100/1251 (  8%)]  Loss: 5.25 (5.5)  LR: 1e-3", 100, 5.25, None),
        ("Train loss 105 0.25 Grad Norm 1.5 2.50s/it", 105, 0.25, None),
        ("Train loss 105: 0.25", 105, 0.25, None),
        ("step 5 loss 1.5 ctc_loss_scale 0.5 logit_scale 16.0", 5, 1.5, None),
        ("step 5 loss 1.5 grad_scaler_scale 512", 5, 1.5, 512),
        ("iter 1,200: loss 1.5, time 30ms", 1200, 1.5, None),
        ('{"step": 12, "train/loss": 1.5, "val/loss": NaN}', 12, 1.5, None),
        ("step=5 loss=tensor(1.5, device='cuda:0')", 5, 1.5, None),
        ("Training Iteration: 85  mlm_loss : 1.5", 85, 1.5, None),
    ],
)
def test_progress_lines(line, step, loss, scale):
    log = paste(line, "end")
    assert (log.last_step, log._points[-1].loss, log.last_loss_scale) == (step, loss, scale)


def test_the_documented_way_to_add_a_format(monkeypatch):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/logs.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    monkeypatch.setattr("ampinspect.logs.records.TRAINERS", [eval(source, {"Format": Format})])
    log = paste("tick 110 | cost 2.5 | slope 0.8", "tick 120 | cost nan | slope nan")
    assert log.first_nan_step == 120 and "Read as MyTrainer" in str(log)


def test_a_redrawn_fairseq_bar_does_not_bring_back_an_old_scale():
    drawn = "\repoch 001:  9%|# | 9/99 [00:03<00:30,  3.00it/s, loss=5.5, num_updates=9, gnorm=1, loss_scale=128]"
    log = paste(drawn + overflows(6)[0], drawn + overflows(5)[0], drawn)
    assert facts(log)[:3] == (2, 32, 9)
    assert paste("epoch 007:  9%|# | 9/99 [00:03<00:30,  3.00it/s]" + overflows(6)[0]).last_step is None


def test_fairseq_without_its_overflow_lines_or_with_a_mean_scale():
    assert paste(fairseq(100, 128), fairseq(200, 256)).overflow_events == 0
    assert paste(fairseq(100, 128), fairseq(200, 32)).overflow_events is None
    assert paste(overflows(10), fairseq(100, 1399), "end").last_loss_scale == 1024


def test_the_trainer_takes_its_step_from_the_training_bar_only():
    evaluation = [bar(1, 20), bar(20, 20), "{'eval_loss': nan, 'eval_runtime': 1.0, 'epoch': 0.5}"]
    loading = "Map: 100%|####| 9000/9000 [00:01<00:00, 9000.00it/s]"
    log = paste(
        loading, bar(10), trainer(2.5, 1.5), bar(10), evaluation, bar(20) + trainer(0.0, "nan"), bar(20), bar(1, 20)
    )
    assert (log.first_nan_step, log.last_step) == (20, 20)
    terminal = paste(trainer(2.5, 1.5), trainer(0.0, "nan"), bar(27))
    assert (terminal.first_nan_step, terminal.last_step, terminal.kind) == (None, 27, "nan_loss")


def test_the_trainer_with_deepspeed():
    log = paste(bar(0) + zero(65536, 32768), bar(1) + zero(32768, 16384), bar(10), trainer(2.5), bar(10))
    assert facts(log) == (2, 16384, 10, None, False, "normal_backoff")


def test_a_loss_of_zero_is_nan_only_where_it_must_be():
    assert paste(trainer(2.5), trainer(0.0)).kind == "nan_loss"
    assert paste(trainer(0.0002), trainer(0.0)).kind == "no_failure"
    assert paste(trainer(0.0, 1.5), trainer(0.0, 0.25)).kind == "no_failure"
    assert paste(trainer(2.5, 1.5), trainer(0.0, 1.5), trainer(0.0, 1.5)).kind == "inconclusive"
    records = [(10, 2.5, 1.5), (20, 2.9, "nan"), (30, 0.0, "nan")]
    assert paste(*([bar(step), trainer(loss, norm), bar(step)] for step, loss, norm in records)).first_nan_step == 20


def test_megatron_can_hide_nan_altogether():
    line = " iteration {}/ 90 | consumed samples: 8 |{} loss scale: 1.0 | "
    line += "number of skipped iterations: 0 | number of nan iterations: 0 |"
    log = paste(line.format(1, " lm loss: 7.0E+00 |"), line.format(2, ""))
    assert (log.first_nan_step, log.reached_minimum) == (2, False)


def test_steps_that_start_again_each_epoch():
    log = paste([f"Train: [{epoch}/9][{step}/100] loss 2.5 (2.5)" for epoch in (0, 1) for step in (0, 50)])
    assert log.last_step == 50 and "goes back" not in str(log)
    assert [point.step for point in log._points] == [0, 50, 51, 101]


def test_a_nan_on_one_rank_counts():
    assert paste("[rank0] step 1 loss 2.5", "[rank1] step 1 loss nan", "[rank2] step 1 loss 2.4").kind == "nan_loss"


# Verdicts


def steady(start, stop, scale):
    return [fairseq(step, scale) for step in range(start, stop, 100)]


def sinking(*exponents):
    return [line for i, n in enumerate(exponents) for line in (*overflows(n), fairseq(100 * (i + 1), 2.0**n))]


DEEPSPEED = "[Rank 0] step={}, skipped={}, lr=[0.0001]".format
VERDICTS = {
    "the long way down from 2^32": ([zero(2**n, 2 ** (n - 1)) for n in range(32, 14, -1)], "normal_backoff", "16,384"),
    "a low but steady scale": ([*overflows(*range(6, -4, -1)), *steady(100, 900, 0.125)], "normal_backoff", "below 1"),
    "a fall that training survived": (
        [*steady(100, 400, 4096), *overflows(*range(11, 1, -1)), *steady(400, 800, 4)],
        "normal_backoff",
        "from 4,096 to 4 after step 300, and training went on",
    ),
    "a decline that levelled off": (
        [*sinking(*range(16, 8, -1)), *steady(900, 5000, 512)],
        "normal_backoff",
        "had sunk",
    ),
    "a decline in progress": (sinking(*range(12, 2, -1)), "slow_decline", "Something is growing"),
    "a sawtooth that sinks": (apex(*(n - k for n in range(12, -6, -1) for k in (0, 1, 2))), "slow_decline", "sweep"),
    "a decline, then a collapse": (
        [*sinking(*range(7, -1, -1)), *overflows(*range(-1, -14, -1)), MINIMUM],
        "sudden_collapse",
        "had sunk from 128 to 1",
    ),
    "a collapse with no steps": (overflows(*range(6, -12, -1)), "sudden_collapse", "If good steps lay between"),
    "a log that ends in mid-fall": (
        [*steady(100, 400, 4096), *overflows(*range(11, 1, -1))],
        "inconclusive",
        "ends before",
    ),
    "the error alone": ([MINIMUM], "inconclusive", "does not show how it got there"),
    "pinned at the floor": ([zero(1, 1)] * 5, "sudden_collapse", "every step is skipped"),
    "pinned under a bar": ([bar(step) + zero(1, 1) for step in range(90, 96)], "sudden_collapse", "every step is"),
    "NaN in a named subset": (
        [fairseq(100, 128), '{"epoch": 1, "dev_other_loss": "nan", "dev_other_num_updates": "150"}'],
        "inconclusive",
        "Validation gives NaN from step 150",
    ),
    "NaN in Swin's test": (
        ["Train: [3/9][10/99] loss 2.5 (2.5)", "Test: [0/49] Loss nan (nan)"],
        "inconclusive",
        "NaN",
    ),
    "no learning rate": (["{'loss': 2.5, 'epoch': 0.1}", "{'loss': 0.0, 'epoch': 0.2}"], "nan_loss", "exactly 0"),
    "pinned at a threshold": (
        [*steady(100, 300, 1), *overflows(*[0] * 60)],
        "sudden_collapse",
        "every step is skipped",
    ),
    "only a counter of skips": (
        [DEEPSPEED(step, max(2, step - 98)) for step in range(10, 200, 10)],
        "sudden_collapse",
        "after step 100",
    ),
    "a NaN that passes": (["step 1 loss 2.5", "step 2 loss nan", "step 3 loss 2.4"], "nan_loss", "finite again"),
    "NaN from the start": (["step 0 loss nan", "step 1 loss nan"], "nan_loss", "initial weights"),
    "NaN in validation": (["step 9 loss 2.5", "Validation: loss nan"], "inconclusive", "validation gives NaN"),
    "one bad norm": (
        [trainer(2.5, 1.5), trainer(2.5, "nan"), trainer(2.4, 1.5)],
        "no_failure",
        "cannot show the loss scale",
    ),
    "bad norms for good": ([trainer(2.5, 1.5), *[trainer(2.5, "nan")] * 60], "nan_gradients", "from record 2"),
    "fairseq without a scaler": (
        [fairseq(100, 1), "Inf detected in output of encoder.Fc1, shape", "FloatingPointError: gradients are Nan/Inf"],
        "nan_gradients",
        "output of encoder.Fc1",
    ),
    "a second attempt": (
        [*steady(100, 400, 128), *overflows(*range(6, -14, -1)), MINIMUM, *steady(200, 900, 128)],
        "sudden_collapse",
        "goes on after the trainer stopped",
    ),
}


@pytest.mark.parametrize("story", VERDICTS)
def test_verdicts(story):
    lines, kind, words = VERDICTS[story]
    log = paste(lines)
    assert log.kind == kind and words in str(log), log


# What is not a log


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (REMARKS, "format is unknown"),
        ("name,step\nAda,1\n", "format is unknown"),
        ("weights:\n  loss: 1.0\nloss_scale: 0\n", "format is unknown"),
        ("\n".join(map(bar, range(9))), "format is unknown"),
        ("".join(sample("fairseq_fp16_simple.log").splitlines(True)[:40]), "training had not begun"),
        (random.Random(0).randbytes(9999), "format is unknown"),
        ("Namespace(aux_loss=0.4, fp16=True, loss_scale=128, step=30)", "format is unknown"),
        (b"PK\x03\x04rest", "checkpoint"),
        (b"\x1f\x8bnot gzip", "damaged"),
        (b"step 1 loss 2.5\n" * 99 + "step 2 loss nan\n".encode("utf-16"), "partly in UTF-16"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=itertools.count(),
)
def test_what_is_not_a_log_gets_a_message(content, message, read):
    with pytest.raises(ampinspect.Error, match=message):
        read(content)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (LOGS / "swim.log", "Did you mean 'swin.log'"),
        (TESTS, "is a folder"),
        ("a\nb", "%%amp_log"),
        (3, "the path"),
        ("x" * 999, "too long"),
    ],
    ids=itertools.count(),
)
def test_what_is_not_a_file_gets_a_message(path, message):
    with pytest.raises(ampinspect.Error, match=message):
        ampinspect.read_log(path)


def test_a_file_past_the_limit_is_refused(monkeypatch, read):
    monkeypatch.setattr("ampinspect.log_report._LARGEST", 1000)
    with pytest.raises(ampinspect.Error, match="larger than"):
        ampinspect.read_log(LOGS / "swin.log")
    with pytest.raises(ampinspect.Error, match="unpacks to more than"):
        read(bz2.compress(b" " * 2**20))


# Any input at all

SPLINTERS = [b"nan", b"-inf", b"1e999", b"1e308", b"5e-324", b"9" * 60, b"-1", b"0", b"\r", b"\n", b"\0", b"\xff\xfe"]
SPLINTERS += [b"\x1b[", b'"', b"{", b"}", b",", b"[rank1]:", b"%|", b" " * 3000, b"loss " * 500, "İ٣²".encode()]


def mangled(rng):
    data = bytearray(
        b"".join(
            (LOGS / name).read_bytes()[-4000:] for name in rng.sample(sorted([*MANIFEST, *MORE]), rng.randint(1, 2))
        )
    )
    for _ in range(rng.choice([1, 5, 40])):
        at, size = rng.randrange(len(data) + 1), rng.choice([0, 1, 9, 300])
        if rng.random() < 0.4 and (numbers := list(re.finditer(rb"[\d.]+", bytes(data[at : at + 200])))):
            start, end = rng.choice(numbers).span()
            at, size = at + start, end - start
        data[at : at + size] = rng.choice([*SPLINTERS, b"", rng.randbytes(size), data[at : at + size] * 3])
    data = gzip.compress(data, 1, mtime=0) if rng.random() < 0.1 else data
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.3 else data)


@pytest.mark.parametrize("seed", range(6))
def test_mangled_logs_give_a_verdict_or_a_message(seed, read):
    rng, logs = random.Random(seed), []
    for _ in range(100):
        try:
            logs.append(read(mangled(rng)))
        except ampinspect.Error:
            continue
    assert len(logs) > 50
    for log in logs:
        assert all(value is None or 0 <= value < math.inf for value in facts(log)[:4])
        assert "None" not in log.verdict and "Next: " in str(log)
    assert "<img" in logs[-1]._repr_html_()


def test_repetitive_lines_do_not_hang_the_reader(tmp_path):
    # In a process of its own, because a regular expression that backtracks cannot be interrupted.
    units = [
        " ",
        "1",
        "{",
        '{"',
        "loss ",
        "[",
        "it/s",
        "1%|",
        "\x1b[1",
        "epoch 001",
        "iteration ",
        "num_updates ",
        "step,",
        "nan error: ",
        "1/1 ",
        "iteration 1/1 | consumed ",
        "a_",
        "\t",
        "overflow scale skip ",
    ]
    (tmp_path / "log").write_text(
        "".join(f"step loss %| it/s {unit * (60_000 // len(unit))}\n" for unit in units) + MINIMUM
    )
    script = (
        "import ampinspect, sys; print(ampinspect.read_log('log').reached_minimum, {'torch', 'numpy'} & {*sys.modules})"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.stdout == "True set()\n", result.stderr


def test_a_huge_line_is_not_held_and_hides_nothing(tmp_path):
    (tmp_path / "log").write_text("".join("x" * (8 * CHUNK - 97) + line for line in overflows(6, 5, 4, 3, 2)) + "\n")
    tracemalloc.start()
    try:
        log = ampinspect.read_log(tmp_path / "log")
        assert tracemalloc.get_traced_memory()[1] < 16 * CHUNK
    finally:
        tracemalloc.stop()
    assert facts(log)[:2] == (5, 4)


def test_a_long_log_keeps_few_points_and_its_one_nan():
    log = paste([f"step {step} loss {'nan' if step == 4321 else 2.5}" for step in range(12_000)])
    assert len(log._points) <= 2500 and [point.step for point in log._points if point.bad] == [4321]


# Views


@pytest.mark.parametrize(
    ("name", "panels", "label"),
    [
        ("fairseq_fp16_min_scale.log", ["loss scale", "loss", "gradient norm"], "step (estimated"),
        ("opennmt_nan.log", ["loss"], "step"),
        ("apex_to_zero.log", ["loss scale"], "line of the log"),
    ],
)
def test_the_plot_has_a_panel_for_what_the_log_gives(name, panels, label):
    figure = ampinspect.read_log(LOGS / name).plot()
    assert [axes.get_title("left") for axes in figure.axes] == panels
    assert figure.axes[-1].get_xlabel().startswith(label) and figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "text", [MINIMUM, "step 1 loss 1e308 grad_norm 5e-324 loss_scale 0\nstep 2 loss -1e308 grad_norm 1\n."]
)
def test_the_html_view_of_odd_logs(text):
    log = read_pasted(text)
    assert "<b>Next:</b>" in (html := log._repr_html_()) and "<img" in html and "<script" not in html
    assert str(pickle.loads(pickle.dumps(log))) == repr(log)


def test_the_html_view_needs_no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "ampinspect.ui.pictures", None)
    html = ampinspect.read_log(LOGS / "swin.log")._repr_html_()
    assert "NaN loss from step 240" in html and "<img" not in html


HEALTHY_LINES = [f"step {step} loss {3 - step / 20}" for step in range(30)]


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        ([f"step {n} loss_d: 0.5 loss_g: {'nan' if n > 9 else 2}" for n in range(30)], "nan_loss"),
        ([*HEALTHY_LINES, "Loss is nan, stopping training"], "nan_loss"),
        ([*HEALTHY_LINES, "RuntimeError: Function 'MulBackward0' returned nan values in its 0th"], "nan_gradients"),
        ([f"step {n} loss 2.0 amp/loss_scale {2.0 ** min(16, 26 - n)}" for n in range(50)], "sudden_collapse"),
        ([f"step {n} loss 2.0 scale {2.0 ** min(16, 26 - n)}" for n in range(50)], "sudden_collapse"),
        ([f"step {n} loss 2.0 scale {0.9**n}" for n in range(200)], "no_failure"),
        (["best loss: inf", *HEALTHY_LINES], "no_failure"),
        ([f"{line} val_loss nan" for line in HEALTHY_LINES], "no_failure"),
        (["epoch,loss", "0,3.0", "1,2.5", "2,nan"], "nan_loss"),
    ],
)
def test_the_logs_of_home_made_loops(lines, kind):
    assert read_pasted("\n".join(lines) + "\n").kind == kind
