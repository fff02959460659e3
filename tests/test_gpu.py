"""The same answers on CUDA. These skip without a GPU."""

import pytest
import torch
from helpers import CASES, PRECISIONS, healthy_job, inspect_case, overflowing_job

from ampinspect import Inspector

pytestmark = pytest.mark.gpu
# The other jobs make CPU tensors in their forward.
PORTABLE = [name for name in CASES if name not in ("fully_masked_row", "mask_min_plus_scores")]


@pytest.mark.parametrize("name", PORTABLE)
def test_cases_get_the_cpus_answer(name):
    on_gpu, on_cpu = (inspect_case(name, device=device).run(CASES[name].STEPS) for device in ("cuda", "cpu"))
    fields = ("cause", "phase", "module", "line", "fp32_fixes")
    assert [getattr(on_gpu, field, None) for field in fields] == [getattr(on_cpu, field, None) for field in fields]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_cuda_is_the_default_and_the_model_comes_back(precision):
    job = healthy_job()
    with Inspector(**job, precision=precision) as inspector:
        assert job["model"][0].weight.is_cuda
        assert inspector.run(4) is None and inspector.replay() == inspector.history[-1]
    assert {tensor.device.type for tensor in job["model"].state_dict().values()} == {"cpu"}
    assert job["model"][0].weight.dtype == torch.float32


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master"])
def test_the_fix_holds(precision):
    inspector = Inspector(**overflowing_job(), precision=precision)
    assert inspector.run(8).samples == (4,)
    inspector.keep_fp32(*inspector.suggest_fix(8).modules)
    assert inspector.fp32_modules == ["0"] and inspector.run(8) is None
