"""Long logs, in which steady records are counted together and only some losses are put to the rule for spikes."""

import itertools
import math
import random

import pytest
from long_logs import TEXT_FORMATS, csv_table, events, short_lines, training, troubled_training

import ampinspect
from ampinspect.logs import shapes
from ampinspect.logs.entries import Entry, Format, Mark
from ampinspect.logs.jumps import Spikes
from ampinspect.logs.scan import scan
from ampinspect.spikes.rule import Jumps

ASIDES = [
    "saving the model\n",
    "step 7 g_loss nan\n",
    "eval step 3 val_loss nan\n",
    "Traceback (most recent call last):\n",
    "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 64.0\n",
]
INTERLEAVED = ["fairseq, on one line", "Hugging Face, with its bar", "DeepSpeed", "four ranks"]
STEADY = [name for name in TEXT_FORMATS if name not in INTERLEAVED]


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads a text in short blocks, checks that reading each record on its own gives the same, and returns the log."""

    def read_both_ways(text):
        path = tmp_path / "train.log"
        path.write_text(text, encoding="utf-8")
        log = ampinspect.read_log(path)
        with monkeypatch.context() as patch:
            patch.setattr("ampinspect.logs.scan.SHORTEST_RUN", math.inf)
            assert repr(vars(log)) == repr(vars(ampinspect.read_log(path)))
        return log

    monkeypatch.setattr("ampinspect.logs.lines._LONGEST_BLOCK", 500)
    return read_both_ways


def lines_of(write, length):
    return list(map(write, itertools.islice(training(), length)))


@pytest.mark.parametrize("name", STEADY)
def test_most_of_a_healthy_log_is_counted_and_not_read(name, monkeypatch):
    monkeypatch.setattr("ampinspect.logs.lines._LONGEST_BLOCK", 500)
    entries = list(scan(lines_of(TEXT_FORMATS[name], 3000)))
    assert len(entries) < 1500 < sum(entry.stretch.length for entry in entries if entry.stretch)


@pytest.mark.parametrize("seed", range(2 * len(STEADY)))
def test_stretches_change_no_report(seed, read):
    rng = random.Random(seed)
    steps = itertools.islice(troubled_training(seed), rng.randrange(1200, 2500))
    lines = list(map(TEXT_FORMATS[STEADY[seed % len(STEADY)]], steps))
    for aside in rng.sample(ASIDES, 2):
        lines.insert(rng.randrange(600, len(lines)), aside)
    assert read("".join(lines)).last_step > 500


@pytest.mark.parametrize("number", ["nan", "inf", "1e999", "null"])
def test_a_part_of_the_loss_that_stops_being_finite(number, read):
    lines = [f'{{"step": {n}, "loss": 2.5, "aux_loss": {"1e111" if n < 1900 else number}}}\n' for n in range(2000)]
    assert read("".join(lines)).kind == ("inconclusive" if number == "null" else "nan_loss")


def test_a_loss_whose_name_changes_in_one_digit(read):
    lines = [f"step {n} loss_{1 + (n >= 1500)} {1.5 if n < 1500 else 9.5}\n" for n in range(2000)]
    assert read("".join(lines)).kind == "no_failure"
    assert read("".join(lines).replace("loss_2", "loss_1")).kind == "spike"


@pytest.mark.parametrize("after", [30, 49, 50, 51, 52, 70, 200])
def test_another_loss_ends_a_nan_only_after_fifty_records(after, read):
    lines = lines_of(short_lines, 1000 + after)
    lines.insert(1000, "iter 1000: g_loss nan\n")
    assert ("finite again" in read("".join(lines)).verdict) == (after >= 50)


def test_a_spike_in_a_stretch_is_named_by_its_own_step_and_epoch(read):
    lines = [f"epoch {n / 4000:.4f} step {n} loss {9.5 if n == 2222 else 2 + n % 7 / 10}\n" for n in range(3000)]
    assert read("".join(lines)).verdict.startswith("A spike at step 2,222 (epoch 0.5555)")


def test_a_row_that_changes_the_decimal_mark(read):
    rows = [f"{n};{'2,5' if n == 1500 else '2.5'};{'0.1' if n != 1500 else ''}\n" for n in range(2000)]
    assert read("step;loss;aux\n" + "".join(rows)).last_step == 1999


def test_a_traceback_that_is_glued_to_a_row(read):
    rows = [f"{n},2.5,base{'Traceback (most recent call last):' if n == 1996 else ''}\n" for n in range(1999)]
    assert "the run crashed" in read("step,loss,name\n" + "".join(rows)).verdict


def test_a_bad_cell_among_steady_rows_is_still_refused(read):
    lines = lines_of(csv_table, 2000)
    lines[1700] = "1701,2.5,#NUM!,8192,0.1\n"
    with pytest.raises(ampinspect.Error, match="is not a number"):
        read("".join(lines))


SERIES = {
    "noisy": lambda rng, step: rng.lognormvariate(0, 0.2),
    "falling": lambda rng, step: 9 / (step + 1) ** 0.5,
    "rising": lambda rng, step: 4 + step % 1000 / 997,
    "signed": lambda rng, step: rng.gauss(0, 1),
    "negative": lambda rng, step: rng.gauss(-5, 0.1),
    "few values": lambda rng, step: rng.choice([0.0, 0.0, 0.5, 1.0]),
    "ever noisier": lambda rng, step: rng.lognormvariate(0, step / 9000),
    "huge": lambda rng, step: rng.uniform(1, 1.7) * 1e305,
}


@pytest.mark.parametrize("name", SERIES)
def test_sifted_losses_have_the_spikes_that_the_rule_finds_one_by_one(name, monkeypatch):
    monkeypatch.setattr("ampinspect.logs.jumps._MOST_SPIKES", 1000)
    rng = random.Random(name)
    losses = [SERIES[name](rng, step) for step in range(12_000)]
    for step in rng.sample(range(300, len(losses)), 30):
        losses[step] = (abs(losses[step]) + 1) * rng.choice([1.6, 3, 30, 1000])
    rule = Jumps()
    spikes = Spikes()
    expected = []
    for step, loss in enumerate(losses):
        expected.append((Mark(step, order=step), rule.add(loss)))
        spikes.add(Entry(Format("toy"), "progress"), [loss], Mark(step, order=step))
    spikes.catch_up()
    assert spikes.first and spikes.first == [(at, jump) for at, jump in expected if jump]


def test_shapes_that_never_repeat_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(shapes, "_MOST_BYTES", 10_000)
    lengths = shapes.ByShape(len)
    lines = ["x" * length for length in (*range(500), 10**6)]
    assert lengths.of_each(lines) == list(map(len, lines)) and sum(map(len, lengths)) < 11_000


@pytest.mark.parametrize("byte", [0, 9, 20, -1], ids=["length", "its checksum", "data", "their checksum"])
def test_a_long_event_file_is_read_up_to_a_wrong_byte(byte, tmp_path):
    steps = list(map(bytearray, lines_of(events, 1600)))
    (tmp_path / "events").write_bytes(b"".join(steps))
    assert "damaged" not in str(ampinspect.read_log(tmp_path / "events"))
    steps[1500][byte] ^= 1
    (tmp_path / "events").write_bytes(b"".join(steps))
    log = ampinspect.read_log(tmp_path / "events")
    assert (log.kind, log.last_step) == ("inconclusive", 1501 if byte == -1 else 1500)
