"""Published weights that really overflow fp16, and some that do not."""

import plain_loop
import pytest
import torch
from helpers import TESTS, losses

import ampinspect
from ampinspect import Inspector

FLAN, T5 = "google/flan-t5-small", "google-t5/t5-small"
pytestmark = pytest.mark.filterwarnings("ignore:::(huggingface_hub|transformers)")


@pytest.fixture
def case():
    return plain_loop.load(TESTS / "real/flan_t5_small.py")


@pytest.mark.slow  # the first tutorial takes the same path in every run
@pytest.mark.download(FLAN)
def test_flan_t5_small_end_to_end(case, tmp_path):
    fp32_losses = plain_loop.train(case, "fp32", steps=4).losses  # the dropout masks differ between releases
    torch.manual_seed(0)
    with Inspector(**case.build()) as inspector:
        diagnosis = inspector.run(case.STEPS)
        assert (diagnosis.step, diagnosis.cause, diagnosis.fp32_fixes) == (0, "overflow", True)
        assert diagnosis.module in case.EXPECT["module"]

        fix = inspector.suggest_fix(4)
        assert fix.modules == tuple(case.WO.format(block) for block in (2, 6, 7))
        assert fix.weight_share < 0.03 and fix.verified_seeds == 3

        inspector.keep_fp32(*fix.modules)
        assert inspector.run(4) is None
        assert losses(inspector) == pytest.approx(fp32_losses, abs=0.01)
        config = inspector.export(tmp_path / "precision.json")

    outcome = plain_loop.train(case, patch=lambda model: ampinspect.apply(model, config), steps=3)
    assert outcome.failure is None and outcome.losses == pytest.approx(fp32_losses[:3], abs=0.01)


def without_dropout(case, precision):
    job = case.build()
    job["model"].eval()
    return Inspector(**job | dict(precision=precision))


@pytest.mark.download(FLAN)
def test_flan_t5_small_op_line_and_magnitude(case):
    diagnosis = without_dropout(case, "fp16-mixed").run(1)
    assert (diagnosis.module, diagnosis.op) == (case.WO.format(6), "mm")
    assert diagnosis.file.endswith("modeling_t5.py") and "hidden_states = self.wo(hidden_states)" in str(diagnosis)
    assert diagnosis.magnitude == pytest.approx(201_598, abs=1)


@pytest.mark.download(FLAN)
def test_flan_t5_small_in_half_swallows_its_overflow(case):
    inspector = without_dropout(case, "fp16-master")
    assert inspector.run(1) is None
    assert (inspector.warnings[0].kind, inspector.warnings[0].module) == (
        "swallowed_overflow",
        "encoder.block.2.layer.1",
    )
    assert len(inspector.warnings) <= 5


@pytest.mark.download(FLAN, "distilbert/distilgpt2")
@pytest.mark.parametrize("name", [pytest.param("distilgpt2", marks=pytest.mark.slow), "flan_t5_small"])
def test_an_audit_in_bf16_raises_no_alarm(name):
    with Inspector(**plain_loop.load(TESTS / f"real/{name}.py").build() | dict(precision="bf16-mixed")) as inspector:
        audit = inspector.audit(3)  # as many probes as the default has; benchmarks/audit.py runs all 20 steps
    assert audit.complete and not audit.findings and len(audit.probes) == 3


@pytest.mark.download(T5)
@pytest.mark.parametrize("precision", ["fp16-mixed", pytest.param("fp16-master", marks=pytest.mark.slow)])
def test_t5_small_raises_no_alarm(case, precision):
    case.NAME = T5
    inspector = without_dropout(case, precision)
    assert inspector.run(2) is None and inspector.warnings == []
