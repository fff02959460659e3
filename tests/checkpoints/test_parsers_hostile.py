"""Small files that once cost the readers of checkpoints and logs all their memory or time, or gave a bare error."""

import bz2
import copyreg
import functools
import json
import pickle
import struct

import pytest
import torch
from fuzzing import capped, doubling, result_or_refusal, with_zip_record
from helpers import TESTS, assert_same, healthy_job
from tensorboard.summary.writer.record_writer import masked_crc32c
from torch import nn

import ampinspect
from ampinspect.checkpoints.tensor_files import is_loaded

TOO_MUCH = "far more data than it holds"
DAMAGED = "damaged or not a checkpoint"
HUGE = torch.ones(1).expand(10**11)


def checkpoint_at(path):
    return result_or_refusal(lambda: ampinspect.read_checkpoint(path))


def log_at(path, **caps):
    return result_or_refusal(lambda: ampinspect.read_log(path), **caps)


@pytest.fixture
def read(tmp_path):
    """Saves some contents, with their pickle changed if need be, and reads them."""

    def read(contents, change=lambda data: data):
        path = tmp_path / "last.pt"
        torch.save(contents, path)
        path.write_bytes(with_zip_record(path.read_bytes(), "data.pkl", change))
        return checkpoint_at(path)

    return read


class Reduced:
    """Pickled as these values of `__reduce__`."""

    def __init__(self, *values):
        self.values = values

    def __reduce__(self):
        return self.values


LONG_LIST = pickle.dumps(list(range(100_000)), 2)[2:-1]
PICKLES = {
    "a key of pairs of pairs": (b"}N" + doubling(60) + b"Ns.", TOO_MUCH),
    "a key too deep to hash": (b"}N" + b"\x85" * 500_000 + b"Ns.", "100 levels deep"),
    "a bytearray of 8 GB": (b"\x96" + struct.pack("<Q", 2**33) + b"x.", DAMAGED),
    "a list copied again and again": (
        b"cbuiltins\nset\nq\xfe" + LONG_LIST + b"\x85q\xff" + b"h\xfeh\xffR" * 9999,
        TOO_MUCH,
    ),
    "lists as a storage's key": (b"(Vstorage\nctorch\nFloatStorage\nN" + doubling(60, list) + b"NK\x01tQ.", DAMAGED),
    "lists as a NumPy dtype": (
        b"cnumpy.core.multiarray\nscalar\ncnumpy\ndtype\nN" + doubling(60, list) + b"\x85RN\x86R.",
        DAMAGED,
    ),
}


@pytest.mark.parametrize("name", PICKLES)
def test_a_hostile_pickle_is_refused(name, read):
    data, message = PICKLES[name]
    assert message in str(read({}, lambda _: data))


def test_state_cannot_replace_a_method(read):
    weights = nn.Linear(1, 1).state_dict()
    assert list(read(Reduced(type(weights), (), {"items": 1}, None, iter(weights.items()))).weights) == [*weights]


def test_an_extension_code_reaches_no_class(read, tmp_path):
    copyreg.add_extension("os", "mkdir", 240)
    try:
        pickle.loads(b"\x82\xf0.")  # now it is in the cache that all unpicklers share
        refusal = read({}, lambda _: b"\x82\xf0V" + bytes(tmp_path / "ran") + b"\n\x85R.")
    finally:
        copyreg.remove_extension("os", "mkdir", 240)
    assert DAMAGED in str(refusal) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.ones(4000).as_strided((1000,) * 4, (1,) * 4), TOO_MUCH),
        (torch.ones(1, dtype=torch.cfloat).expand(10**11).conj(), TOO_MUCH),
        (Reduced(set, (HUGE,)), DAMAGED),
    ],
    ids=["overlapping", "conjugate", "iterated"],
)
def test_a_tensor_that_is_larger_than_its_storage(value, message, read):
    assert message in str(read({"w": torch.ones(1), "x": value}))


def test_an_expanded_tensor_is_checked_without_expanding_it(read):
    checkpoint = read({"ones": HUGE, "broken": torch.tensor([1, torch.nan]).expand(10**11, 2)})
    assert checkpoint.weights["ones"].shape == HUGE.shape and "NaN or inf in broken." in str(checkpoint)


def test_views_of_one_storage_share_it(read):
    weights = dict(enumerate(torch.arange(10.0**6).split(1000)))
    found = read(weights).weights
    assert len({tensor.untyped_storage().data_ptr() for tensor in found.values()}) == 1
    assert_same(list(found.values()), list(weights.values()))


def test_a_quantised_dtype_on_a_plain_tensor(read):
    weights = {"w": torch.ones(2).to(torch.float8_e5m2)}
    assert read(weights, lambda data: data.replace(b"float8_e5m2", b"qint8")).weights["w"].dtype == torch.uint8


def test_a_module_that_is_reached_by_many_paths(read):
    model = functools.reduce(lambda inner, _: nn.Sequential(inner, inner), range(40), nn.Linear(1, 1))
    assert TOO_MUCH in str(read(model))


def test_a_value_without_end_is_not_loaded(tmp_path):
    pairs = functools.reduce(lambda inner, _: [inner, inner], range(60), 0)
    loop = []
    loop.append(loop)
    job = healthy_job()
    optimizer = job["optimizer"].state_dict()
    optimizer["param_groups"][0]["params"] = [loop]
    torch.save({"model": job["model"].state_dict(), "optimizer": optimizer}, tmp_path / "last.pt")
    with capped():
        assert not is_loaded(pairs)
    assert "optimizer state" in ampinspect.Inspector(**job, checkpoint=tmp_path / "last.pt").restored.left_out


@pytest.mark.parametrize("name", ["\ud800", "x" * 100_000], ids=["surrogate", "long"])
def test_any_name_can_be_printed(name, read, tmp_path):
    assert "NaN or inf in" in str(read({name: torch.tensor(torch.nan)}))
    assert "holds no weights" in str(read({name: 1}))
    index = tmp_path / "model.safetensors.index.json"
    for weight_map, message in [({name: "last.pt", "w": "last.pt"}, "lack"), ({"w": name}, DAMAGED)]:
        index.write_text(json.dumps({"weight_map": weight_map}))
        assert message in str(checkpoint_at(index))


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("last.pt", b""),
        ("last.pt", b"c"),
        ("last.pt", b"\x8e" + struct.pack("<Q", 2**30)),
        ("last.pt", b"PK\x03\x04"),
        ("last.safetensors", struct.pack("<Q", 2**30) + b"{"),
        ("model.safetensors.index.json", b"{"),
        (".metadata", b"\x80\x04"),
    ],
)
def test_a_huge_file_that_is_no_checkpoint(name, start, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.write(start)
        file.truncate(2**30 + 100)
    assert DAMAGED in str(result_or_refusal(lambda: ampinspect.read_checkpoint(tmp_path / name), megabytes=3000))
    with capped(megabytes=500), pytest.raises(ampinspect.Error, match=f"does not fit in memory|{DAMAGED}"):
        ampinspect.read_checkpoint(tmp_path / name)


# Logs


def test_a_huge_file_that_is_no_log(tmp_path):
    with (tmp_path / "log").open("wb") as file:
        file.truncate(50 * 10**9)
    assert "binary data" in str(log_at(tmp_path / "log"))


def test_a_log_with_a_hole(tmp_path):
    (tmp_path / "log").write_bytes(b"step 1 loss 2.5\n" * 99 + bytes(10**6) + b"\nstep 2 loss nan\n")
    assert log_at(tmp_path / "log").first_nan_step == 2


def test_an_archive_that_is_too_large_is_refused_before_it_is_read(tmp_path):
    (tmp_path / "log").write_bytes(bz2.compress(b"step 1 loss 2.5\n" * 20_000) * 400)
    assert "unpacks to more than" in str(log_at(tmp_path / "log"))


@pytest.mark.parametrize("length", [2**33, 2**64 - 1])
def test_an_event_with_a_huge_length(length, tmp_path):
    events = (TESTS / "data/logs/more/events.out.tfevents.nan").read_bytes()
    header = struct.pack("<Q", length)
    (tmp_path / "events").write_bytes(events + header + struct.pack("<I", masked_crc32c(header)))
    log = log_at(tmp_path / "events")
    assert log.kind == "nan_loss" and "damaged or cut short" in str(log)


def test_a_line_of_the_same_error_again_and_again(tmp_path):
    (tmp_path / "log").write_text("step 1 loss 2.5\n" + ("zerodivisionerror " * 14_000 + "\n") * 20)
    assert log_at(tmp_path / "log").last_step == 1


def test_a_long_name_is_cut_in_a_message(tmp_path):
    (tmp_path / "log").write_text(f"step,{'x' * 50_000}_loss\n1,oops\n")
    assert "is not a number" in str(log_at(tmp_path / "log"))
