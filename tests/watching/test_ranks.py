"""`watch` on two gloo processes, on loopback and under a time limit."""

import json
import math
from pathlib import Path

import pytest
import torch
import two_ranks
from launched import on_two_ranks

from ampinspect import Inspector
from ampinspect.watching.ranks import Ranks

pytestmark = pytest.mark.long
GATE = [3, 1, "encoder.moe.gate", "exp"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """For each scenario, what each of the two ranks saw."""
    out = tmp_path_factory.mktemp("ranks")
    on_two_ranks("two_ranks", out)
    each = [json.loads((out / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    return {name: [results[name] for results in each] for name in each[0]}


@pytest.fixture(autouse=True)
def skip_what_this_torch_cannot_run(request):
    if "fsdp" in request.node.name and "fsdp" not in two_ranks.SCENARIOS:
        pytest.skip("this torch's FSDP2 needs CUDA")


def of(key, both):
    return [rank[key] for rank in both]


@pytest.mark.parametrize(
    "name", ["ddp", "ddp own scaler", "ddp found", "fsdp", "flat", "flat orig", "flat inner", "flat found"]
)
def test_every_rank_names_the_one_where_the_value_was_born(ranks, name):
    assert of("found", ranks[name]) == [GATE, GATE]
    assert of("losses", ranks[name]) == of("losses", ranks[f"{name.split()[0]} unwatched"])
    capture = Path(ranks[name][0]["capture"])
    assert set(capture.parent.iterdir()) == {capture, *map(capture.with_name, ("diagnosis.json", "repro.py"))}

    found = Inspector.from_capture(capture, two_ranks.MOE.Translator()).diagnosis
    assert [found.step, found.rank, found.module, found.op] == GATE and found.samples == (3,)


@pytest.mark.parametrize(("name", "guilty"), [("ddp rank 0", 0), ("fsdp raise", 1)])
def test_all_ranks_raise_together(ranks, name, guilty):
    assert of("raised", ranks[name]) == [True, True]
    assert [found[1] for found in of("found", ranks[name])] == [guilty, guilty]


@pytest.mark.parametrize("name", ["ddp heals", "fsdp heals", "flat heals", "flat orig heals"])
def test_all_ranks_heal_with_one_patch(ranks, name):
    assert of("kept", ranks[name]) == [["encoder.moe.gate"]] * 2
    assert all(map(math.isfinite, of("last_loss", ranks[name])))  # on the rare token again


def test_a_loss_from_a_closure_is_judged_before_its_update(ranks):
    assert of("found", ranks["closure"]) == [[[2, 1, "sqrt", "invalid_op"]]] * 2


def test_back_off_is_quiet(ranks):
    assert of("found", ranks["ddp back-off"]) == [None, None]


@pytest.mark.parametrize(
    ("name", "why"), [("ddp talkative", "cannot replay alone"), ("fsdp one watcher", "not every rank")]
)
def test_what_cannot_be_replayed_is_said_and_nothing_hangs(ranks, name, why):
    assert ranks[name][1]["found"] == [3, 1, None, None] and why in ranks[name][1]["text"]


@pytest.mark.parametrize("name", ["validation", "joined"])
def test_a_rank_that_fails_alone_examines_alone_and_the_other_hears_of_it(ranks, name):
    assert of("found", ranks[name]) == [[GATE[1:]]] * 2


def test_its_replays_end_before_the_others_time_out(ranks):
    assert ranks["short timeout"][1] == dict(failures=1, capture=True)


def test_a_rank_that_dies_while_it_examines_is_not_waited_for(monkeypatch):
    monkeypatch.setattr("ampinspect.watching.ranks.SILENCE", 0.2)
    store = torch.distributed.HashStore()
    alive, _ = Ranks(store, 0, 2), Ranks(store, 1, 2)
    assert alive.share("mine") == ["mine"]


def test_a_rank_that_is_slow_is_waited_for_only_so_long():
    store = torch.distributed.HashStore()
    waiting, slow = Ranks(store, 0, 2, longest_wait=0.1), Ranks(store, 1, 2)
    with slow.at_work():
        assert waiting.share("mine") == ["mine"]
