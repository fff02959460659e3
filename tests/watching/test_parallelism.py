"""The rank, module and line under each kind of parallelism, on two gloo processes."""

import json

import pytest
from launched import on_two_ranks
from parallel_jobs import SCENARIOS, line_of

pytestmark = pytest.mark.long
FAULTY = [one for one in SCENARIOS if one.fault]
HEALTHY = [one for one in SCENARIOS if not one.fault]
CALLS_COLLECTIVES = ("experts", "partial sums")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallelism")
    on_two_ranks("parallel_jobs", folder)
    return folder


def results(out, scenario):
    return [json.loads((out / f"rank{rank}.json").read_text())[str(scenario)] for rank in (0, 1)]


def is_beyond_reach(scenario):
    """A model that calls collectives cannot be replayed, and one failure does not start the trace."""
    return scenario.kind in CALLS_COLLECTIVES and scenario.when == "once" and not scenario.trace


def maker(scenario):
    if scenario.kind == "pipeline":
        return int(scenario.fault == "sqrt")  # backward meets the second stage first
    return 0 if scenario.kind == "experts" else 1


@pytest.mark.parametrize("scenario", [one for one in FAULTY if not is_beyond_reach(one)], ids=str)
def test_every_rank_names_the_one_that_made_the_value(out, scenario):
    zero, one = results(out, scenario)
    assert zero["failures"] == one["failures"]
    step, rank, module, line, cause = zero["failures"][0]
    assert step == 3
    if scenario.fault == "overflow":
        assert (rank, module, line, cause) == (maker(scenario), "blocks.0.down", line_of("overflow"), "overflow")
        assert len(zero["failures"]) == 1
    elif scenario.fault == "sqrt":
        assert line == line_of("sqrt")
        assert rank == maker(scenario) or scenario.kind == "pipeline"  # where both stages take that root
    else:
        assert rank == 1 and (cause == "bad_input" or scenario.trace)


@pytest.mark.parametrize("scenario", list(filter(is_beyond_reach, FAULTY)), ids=str)
def test_what_nothing_has_shown_is_not_claimed(out, scenario):
    for result in results(out, scenario):
        assert [failure[2:] for failure in result["failures"]] == [[None, None, None]]
        assert "--trace" in result["text"]


@pytest.mark.parametrize("scenario", FAULTY, ids=str)
def test_a_job_says_each_thing_once_and_leaves_one_set_of_files(out, scenario):
    zero, one = results(out, scenario)
    printed = zero["printed"] + one["printed"]
    assert printed and len(set(printed)) == len(printed)
    files = [path.name for path in (out / str(scenario)).iterdir()]
    assert "diagnosis.json" in files and not [name for name in files if ".bak" in name]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_the_run_is_unharmed(out, scenario):
    may_gather = scenario.fault and scenario.kind.startswith("fsdp")
    for result in results(out, scenario):
        assert result["is_unharmed"]
        assert may_gather or result["added_collectives"] == 0


@pytest.mark.parametrize("scenario", [one for one in FAULTY if one.kind.startswith("fsdp")], ids=str)
def test_sharded_weights_go_to_one_rank(out, scenario):
    assert [result["has_gathered"] for result in results(out, scenario)] == [False, True]


@pytest.mark.parametrize("scenario", HEALTHY, ids=str)
def test_a_healthy_job_is_quiet(out, scenario):
    for result in results(out, scenario):
        assert not (result["failures"] or result["printed"]) and "12 steps without a failure" in result["text"]
