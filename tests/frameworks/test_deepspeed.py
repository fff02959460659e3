"""Real ZeRO on two gloo processes, on loopback, at DeepSpeed's own loss scale."""

import contextlib
import json
from pathlib import Path

import pytest
from launching import HERE, LAUNCHER, diagnosis, free_port, last_line, python, source_line


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """For each scenario, what each of the two ranks saw."""
    (folder := tmp_path_factory.mktemp("zero")).joinpath("patch.json").write_text('{"version": 1, "modules": ["1"]}')
    port = free_port()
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


def test_stage_3_reports_the_failure_and_runs_on_unchanged(ranks):
    watched, bare = ranks["3 engine"], ranks["3 None"]
    assert [found[:2] for found in watched["found"]] == [[10, 1]] * 2, watched["text"]
    assert (watched["losses"], watched["weights"]) == (bare["losses"], bare["weights"])


@pytest.mark.parametrize("stage", [2, 3])
def test_the_deepspeed_command_under_the_launcher(stage):
    Path("hosts").write_text("localhost slots=2\n")
    ranks = ["--hostfile=hosts", "--no_ssh_check", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    done = python(*LAUNCHER, "deepspeed", *ranks, HERE / "train_plain_zero.py", stage, shims="deepspeed")
    assert diagnosis(done) == ("down", "overflow") and source_line().endswith("# origin") and done.returncode == 0
    assert last_line(done).startswith("[ampinspect] Step 3: fp16 overflow in down") and "On rank 1" in done.stderr
