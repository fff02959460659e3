"""Real ZeRO on two gloo processes, on loopback, at DeepSpeed's own loss scale."""

import contextlib
import json
import socket

import pytest
from launching import HERE, python


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """For each scenario, what each of the two ranks saw."""
    (folder := tmp_path_factory.mktemp("zero")).joinpath("patch.json").write_text('{"version": 1, "modules": ["1"]}')
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    with contextlib.chdir(folder):
        done = python(*torchrun, HERE / "train_zero.py", shims="deepspeed")
    assert done.returncode == 0, done.stderr[-6000:]
    each = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    return {name: {key: [one[name][key] for one in each] for key in each[0][name]} for name in each[0]}


@pytest.mark.parametrize("name", ["1 engine", "2 engine", "2 inner", "2 before", "2 found"])
def test_the_failure_is_named_and_the_run_is_unchanged(ranks, name):
    watched, bare = ranks[name], ranks[f"{name[0]} None"]
    assert watched["found"] == [[10, 1, "1", "forward", "addmm"]] * 2, watched["text"]
    assert (watched["losses"], watched["weights"]) == (bare["losses"], bare["weights"])
    assert [len(scales) for scales in watched["scales"]] == [16, 16] and watched["scales"][0][0] == 2**16


def test_a_failure_in_backward_is_seen_though_zero_takes_the_gradients(ranks):
    assert [found[1:] for found in ranks["2 backward"]["found"]] == [[1, None, "backward", "sqrt"]] * 2


def test_back_off_is_quiet(ranks):
    assert ranks["2 healthy"]["found"] == [None, None] and ranks["2 healthy"]["last_scale"][0] < 2**16


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_patch_works(ranks, stage):
    assert "nan" in ranks[f"{stage} None"]["losses"][1] and "nan" not in ranks[f"{stage} patched"]["losses"][1]


@pytest.mark.parametrize("stage", [1, 2])
def test_all_ranks_heal_with_one_patch(ranks, stage):
    assert ranks[f"{stage} heals"]["kept"] == [["1"]] * 2 and ranks[f"{stage} heals"]["losses"][1].count("nan") == 1


def test_stage_3_is_said_to_be_unwatched_and_runs_on(ranks):
    assert "ZeRO stage 3" in ranks["3 engine"]["text"][0] and ranks["3 engine"]["losses"] == ranks["3 None"]["losses"]
