"""`ampinspect run --audit` on the scripts in rounding/ and the jobs in silent/. The answers are model-labelled."""

import ast
import json
import logging
import runpy
import sys
from pathlib import Path

import pytest
from helpers import SILENT, TESTS, inspect_silent

from ampinspect.cli import main

pytestmark = pytest.mark.usefixtures("in_a_new_folder", "launcher_leaves_no_trace")
OUT = Path("ampinspect-out")
LONG, SLOW = pytest.mark.long, pytest.mark.slow


@pytest.fixture
def launch(capsys):
    """Runs a script under the audit. Gives its findings, its output and the launcher's last message."""

    def run(script, *arguments, options=()):
        logging.getLogger("ampinspect").handlers = []
        assert main(["run", "--audit", *options, str(script), *arguments]) == 0
        printed = capsys.readouterr()
        assert "The program goes on" not in printed.err
        path = OUT / "findings.json"
        return json.loads(path.read_text()) if path.exists() else [], printed.out, printed.err.split("[ampinspect]")[-1]

    return run


def marked_lines(path):
    return [number for number, line in enumerate(Path(path).read_text().splitlines(), 1) if "# origin" in line]


def expected_module(path):
    line = next(line for line in path.read_text().splitlines() if line.startswith("EXPECT"))
    return next(one.value.value for one in ast.parse(line).body[0].value.keywords if one.arg == "module")


def rounding_in(findings):
    return [one for one in findings if one["kind"] in ("rounding", "swallowed_overflow")]


FAULTY = [
    "norm_squares_to_zero",
    pytest.param("long_documents_spike", marks=LONG),
    pytest.param("rollout_logprobs_in_bf16", marks=LONG),
    pytest.param("rotary_buffer_cast", marks=SLOW),
    pytest.param("val_loss_sum_stalls", marks=SLOW),
    pytest.param("microbatch_grads_in_bf16", marks=SLOW),
]


@pytest.mark.parametrize("name", FAULTY)
def test_the_line_is_named_and_the_output_is_the_same(name, launch, capsys, monkeypatch):
    script = TESTS / f"rounding/{name}.py"
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    bare = capsys.readouterr().out
    (worst, *_), output, last = launch(script)
    assert (worst["file"], worst["module"]) == (script.name, expected_module(script))
    assert [worst["line"]] == marked_lines(script) and output == bare
    assert f"{name}.py:{worst['line']}" in last and "findings.json" in last and len(last.splitlines()) == 1
    assert ("Gradient accumulation" in worst["message"]) == name.startswith("microbatch")


@pytest.mark.parametrize("name", FAULTY)
def test_its_remedy_is_quiet(name, launch):
    findings, _, last = launch(TESTS / f"rounding/{name}.py", "--fixed")
    assert rounding_in(findings) == [] and "no verdict" not in last


@SLOW
@pytest.mark.filterwarnings("ignore")  # Lightning's
@pytest.mark.parametrize("script", sorted(TESTS.glob("rounding/healthy_*.py")), ids=lambda path: path.stem)
def test_a_healthy_script_is_quiet(script, launch):
    findings, _, last = launch(script)
    assert rounding_in(findings) == [] and "has no finding" in last


def test_the_launchers_fix_cures_the_script(launch):
    script = TESTS / "rounding/norm_squares_to_zero.py"
    assert "precision.json" not in launch(script, options=["--no-replay"])[2] and not (OUT / "precision.json").exists()
    _, broken, last = launch(script)
    assert "precision.json" in last
    _, cured, last = launch(script, options=["--patch", str(OUT / "precision.json")])
    assert "has no finding" in last and cured != broken


def test_the_launcher_proves_a_fix_under_autocast(launch):
    launch(TESTS / "train_case.py", str(TESTS / "silent/rope_angles_autocast.py"), options=["--steps", "0:20"])
    assert list(json.loads((OUT / "precision.json").read_text())["modules"]) == ["rotary"]


JOB = """
import sys, torch, plain_loop
case = plain_loop.load(sys.argv[1])
build = case.build
case.build = lambda: (torch.manual_seed(int(sys.argv[2])), build())[1]
plain_loop.train(case, steps=int(sys.argv[3]))
"""


def assert_right(findings, job):
    expected = job.SILENT
    if not expected:
        assert [one for one in findings if one["kind"] in ("rounding", "swallowed_overflow", "lost_update")] == []
        return
    worst = findings[0]
    modules = expected["module"] if isinstance(expected["module"], tuple) else [expected["module"]]
    assert worst["kind"] == expected["kind"] and worst["module"] in modules
    assert not marked_lines(job.__file__) or (worst["file"], [worst["line"]]) == (
        Path(job.__file__).name,
        marked_lines(job.__file__),
    )


SHORT_RUNS = [pytest.param(0, 20, marks=LONG), pytest.param(1, 20, marks=SLOW), pytest.param(2, 20, marks=SLOW)]


@pytest.mark.parametrize(("seed", "steps"), [*SHORT_RUNS, *(pytest.param(seed, None, marks=SLOW) for seed in range(3))])
@pytest.mark.parametrize("name", SILENT)
def test_a_silent_job_in_a_plain_loop(name, seed, steps, launch):
    job = SILENT[name]
    Path("train.py").write_text(JOB)
    assert_right(launch("train.py", job.__file__, str(seed), str(steps or job.STEPS), options=["--no-replay"])[0], job)


@SLOW
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", SILENT)
def test_a_silent_job_for_all_its_steps_in_an_inspector(name, seed):
    job = SILENT[name]
    assert_right([one.to_dict() for one in inspect_silent(name, seed).audit(job.STEPS).findings], job)
