"""The audit on two gloo processes, on loopback. Only rank 1 has angles that are large enough to be harmed."""

import json
import os
import socket
import subprocess
import sys

import audited_ranks
import pytest

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*torchrun, f"--master-port={port}", audited_ranks.__file__, out]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    return [json.loads((out / f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("kind", audited_ranks.KINDS)
def test_no_collective_is_added_and_no_number_changes(ranks, kind):
    for rank in ranks:
        bare, audited = rank[kind]["bare"], rank[kind]["audited"]
        assert audited["losses"] == bare["losses"] and audited["collectives"] == bare["collectives"] != []


@pytest.mark.parametrize("kind", audited_ranks.KINDS)
def test_each_rank_judges_its_own_gradient(ranks, kind):
    sound, harmed = (rank[kind]["audited"] for rank in ranks)
    assert sound["findings"] == [] and "over 5 updates" in sound["text"] and "audit of rank 0" in sound["text"]
    (finding,) = harmed["findings"]
    assert finding["line"] == audited_ranks.Clock.forward.__code__.co_firstlineno + 1
    assert "the gradient" in finding["message"] and 0 < finding["floor"] < 0.05
