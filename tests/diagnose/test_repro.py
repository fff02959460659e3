"""`Diagnosis.repro()`, and what else makes a diagnosis fit to share."""

import ast
import json
import os
import subprocess
import sys

import pytest
import torch
from helpers import JOBS, inspect_case
from torch import nn

import ampinspect
from ampinspect.text import shared_text

WITHOUT = {"categorical_simplex", "eval_fast_path_rows", "mask_fill_raises", "timestep_rounds_up"}
BY_AN_OP = [name for name, job in JOBS.items() if job.EXPECT and job.EXPECT.get("op") and not hasattr(job, "DAMAGE")]


def status_of(script):
    with pytest.raises(SystemExit) as ending:
        exec(script, {})
    return ending.value.code


@pytest.mark.long
@pytest.mark.parametrize("name", BY_AN_OP)
def test_a_repro_fails_or_the_reason_is_given(name):
    diagnosis = inspect_case(name).run(JOBS[name].STEPS)
    if name in WITHOUT:
        with pytest.raises(ampinspect.Error, match="No repro"):
            diagnosis.repro()
        return
    script = diagnosis.repro()
    imports = [ast.unparse(node) for node in ast.walk(ast.parse(script)) if "Import" in type(node).__name__]
    assert status_of(script) == 1 and imports == ["import torch"] and len(script.encode()) < 4000


def test_most_jobs_have_one():
    assert len(WITHOUT) <= 0.2 * len(BY_AN_OP)


def test_it_runs_by_itself_and_passes_in_fp32(tmp_path):
    diagnosis = inspect_case("t5_ffn_overflow").run(20)
    generator = torch.get_rng_state()
    script = diagnosis.repro()
    assert torch.get_rng_state().equal(generator) and "ffn" not in script
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (1, "") and "values are NaN or inf" in result.stdout
    assert status_of(script.replace("torch.float16", "torch.float32")) == 0

    assert diagnosis.inputs == ("float16[32, 32]", "float16[32, 16]") and torch.__version__ in str(diagnosis)
    fields = diagnosis.to_dict()
    assert fields["versions"]["ampinspect"] == ampinspect.__version__ and '"/' not in json.dumps(fields)


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (nn.Linear(3000, 700), torch.ones(2, 3000)),
        (nn.Conv2d(96, 96, 3, groups=3), torch.ones(1, 96, 70, 70)),
    ],
)
def test_a_large_op_gets_small_tensors(layer, x):
    nn.init.constant_(layer.weight, 2)
    inspector = ampinspect.Inspector(nn.Sequential(layer), [200 * x], lambda model, x: model(x).float().mean())
    assert status_of(inspector.run(1).repro()) == 1


@pytest.mark.parametrize("shape", [(5, 3), (5, 3, 2)])
def test_a_batch_whose_targets_are_all_ignored(shape):
    def loss_fn(model, x):
        return nn.functional.cross_entropy(model(x), torch.full((5, *shape[2:]), -100))

    inspector = ampinspect.Inspector(nn.Linear(shape[-1], shape[-1]), [torch.ones(shape)], loss_fn)
    assert status_of(inspector.run(1).repro()) == 1


def test_an_op_on_lists_of_weights():
    model = nn.Linear(2, 2).half()
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    arguments = (model, [torch.zeros(1, 2)], lambda model, x: model(x).sum(), optimizer)
    assert status_of(ampinspect.Inspector(*arguments, precision="fp16-true").run(1).repro()) == 1


def test_paths_are_relative_and_other_slashes_stay():
    text = f"File '{os.getcwd()}/a/b.py', /home/me/c.py:3 (/v/site-packages/p/d.py) x / y, 1/2/3, https://a.b/c/d"
    assert shared_text(text) == "File 'a/b.py', c.py:3 (p/d.py) x / y, 1/2/3, https://a.b/c/d"
