"""`watch(audit=True)` on the small programs of rounding_programs.py."""

import functools

import pytest
import torch
from rounding_programs import FAULTY, HEALTHY

import ampinspect

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def audited(program, seed=0):
    """The program's rounding findings. Its result and its random stream must be those of a bare run."""
    torch.manual_seed(seed)
    bare = str(program())
    stream = torch.get_rng_state()
    torch.manual_seed(seed)
    with ampinspect.watch(audit=True) as watcher:
        result = program()
    assert str(result) == bare and torch.get_rng_state().equal(stream)
    assert "no verdict" not in str(watcher) and not watcher.failures
    return [one for one in watcher.findings if one.kind in ("rounding", "swallowed_overflow")]


@pytest.mark.parametrize("name", FAULTY)
def test_the_line_is_named(name):
    worst = audited(functools.partial(FAULTY[name], fixed=False))[0]
    assert worst._source.endswith("# origin") and worst.error > 4 * worst.floor
    assert (worst.kind == "swallowed_overflow") == ("overflows" in name)


@pytest.mark.parametrize("name", FAULTY)
def test_its_remedy_is_quiet(name):
    assert audited(functools.partial(FAULTY[name], fixed=True)) == []


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_is_quiet(name):
    assert audited(HEALTHY[name]) == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 6))
def test_no_false_alarm_on_other_seeds(seed):
    programs = HEALTHY | {name: functools.partial(program, fixed=True) for name, program in FAULTY.items()}
    assert [name for name, program in programs.items() if audited(program, seed)] == []
