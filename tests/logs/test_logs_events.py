"""TensorBoard event files and their folders."""

import io
import math
import subprocess
import sys

import pytest
from helpers import TESTS
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary import Writer
from tensorboard.summary.writer.record_writer import RecordWriter

import ampinspect
from ampinspect.log_report import read_stream

SAMPLE = TESTS / "data/logs/more/events.out.tfevents.nan"


def write(folder, rows, start=0):
    """An event file as torch's SummaryWriter makes it. A row is a step and its values."""
    folder.mkdir(parents=True, exist_ok=True)
    with (path := folder / f"events.out.tfevents.{start}.host").open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=start, file_version="brain.Event:2").SerializeToString())
        for time, (step, values) in enumerate(rows, start):
            for tag, value in values.items():
                event = Event(wall_time=time, step=step, summary={"value": [{"tag": tag, "simple_value": value}]})
                writer.write(event.SerializeToString())
    return path


def losses(steps, nan_from=math.inf, tag="train/loss"):
    return [(step, {tag: math.nan if step >= nan_from else 2.5}) for step in steps]


def test_the_scale_and_the_norm(tmp_path):
    scales = [2.0 ** min(16, 26 - step) for step in range(40)]
    rows = [(n, {"Loss/train": 2.5, "amp/loss_scale": scale, "lr": 0.1}) for n, scale in enumerate(scales)]
    log = ampinspect.read_log(write(tmp_path, rows))
    assert (log.kind, log.last_loss_scale, log.overflow_events) == ("sudden_collapse", 2**-13, 29)
    assert "Read as TensorBoard events: 40 records" in str(log)
    rows = [(n, {"loss": 2.5, "grad_norm": 1.5 if n < 5 else math.nan}) for n in range(40)]
    assert ampinspect.read_log(write(tmp_path, rows)).first_nan_step == 5


def test_scalars_that_are_stored_as_tensors(tmp_path):
    writer = Writer(str(tmp_path))
    for step, values in losses(range(9), nan_from=6):
        writer.add_scalar("loss", values["train/loss"], step)
    writer.close()
    assert ampinspect.read_log(tmp_path).first_nan_step == 6


def test_the_trainers_zero(tmp_path):
    rows = [(n, {"train/loss": 2.5 * (n < 3), "train/learning_rate": 0.1, "train/epoch": n / 9}) for n in range(1, 6)]
    write(tmp_path / "runs/Jan01_host", rows)
    assert ampinspect.read_log(tmp_path).first_nan_step == 3


def test_tags_that_count_epochs_do_not_move_the_step(tmp_path):
    epoch = {"epoch/train_loss": 2.4, "epoch/val_loss": 2.6}
    log = ampinspect.read_log(write(tmp_path, [*losses([50, 100]), (1, epoch), *losses([150, 200], 200), (2, epoch)]))
    assert (log.last_step, log.first_nan_step) == (200, 200) and log.verdict.startswith("NaN loss from step 200")


def test_a_run_that_was_resumed(tmp_path):
    write(tmp_path, losses(range(10)), start=900)
    write(tmp_path, losses(range(10, 20), nan_from=15), start=1000)
    log = ampinspect.read_log(tmp_path)
    assert (log.last_step, log.first_nan_step) == (19, 15) and "finite again" not in log.verdict


def test_a_nan_on_one_rank(tmp_path):
    write(tmp_path, losses(range(9), nan_from=8)).rename(tmp_path / "events.out.tfevents.0.a")
    write(tmp_path, losses(range(9)))
    assert ampinspect.read_log(tmp_path).first_nan_step == 8


def test_subfolders_for_training_and_validation(tmp_path):
    write(tmp_path / "train", losses(range(9), tag="epoch_loss"))
    write(tmp_path / "validation", losses(range(9), nan_from=5, tag="epoch_loss"))
    assert "validation gives NaN, though training shows none" in ampinspect.read_log(tmp_path).verdict


def test_separate_runs_are_not_read_as_one(tmp_path):
    write(tmp_path / "version_0", losses(range(9), nan_from=5))
    write(tmp_path / "version_1", losses(range(9)))
    with pytest.raises(ampinspect.Error, match=r"2 TensorBoard runs: .*version_0.*version_1"):
        ampinspect.read_log(tmp_path)
    assert ampinspect.read_log(tmp_path / "version_1").kind == "no_failure"


def test_a_damaged_file_is_not_healthy(tmp_path):
    data = SAMPLE.read_bytes()
    for content in (data[:700], data[:700] + b"\xff" * 9 + data[709:]):
        (tmp_path / "renamed").write_bytes(content)
        log = ampinspect.read_log(tmp_path / "renamed")
        assert log.kind == "inconclusive" and "damaged or cut short" in str(log)


def test_messages(tmp_path, monkeypatch):
    with pytest.raises(ampinspect.Error, match="training had not begun"):
        ampinspect.read_log(write(tmp_path, [(0, {"hp_metric": -1})]))
    with pytest.raises(ampinspect.Error, match="Give its path"):
        read_stream(io.BufferedReader(io.BytesIO(SAMPLE.read_bytes())), "standard input")
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(ampinspect.Error, match="pip install tensorboard"):
        ampinspect.read_log(SAMPLE)


def test_an_event_file_needs_no_torch():
    script = (
        "import ampinspect, sys; print(ampinspect.read_log(sys.argv[1]).kind, {'torch', 'matplotlib'} & {*sys.modules})"
    )
    result = subprocess.run([sys.executable, "-c", script, SAMPLE], capture_output=True, text=True)
    assert result.stdout == "nan_loss set()\n", result.stderr
