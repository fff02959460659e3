"""suggest_fix and compare, beyond the jobs in cases/."""

import json

import pytest
import torch
from helpers import Apply, assert_same, classify, healthy_job, inspect_case, overflowing_job, state_of
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ampinspect import Inspector


class Sum(nn.Module):
    """Adds up branches that each multiply their input by a gain and normalise it."""

    def __init__(self, *gains):
        super().__init__()
        self.branches, self.norm, self.head = (
            nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in gains),
            nn.LayerNorm(4),
            nn.Linear(4, 3),
        )
        for branch, gain in zip(self.branches, gains, strict=True):
            branch.weight.data = gain * torch.eye(4)

    def forward(self, x):
        return self.head(sum(self.norm(branch(x)) for branch in self.branches))


def inspector_for(model, sizes=(100,), **options):
    batches = [(size * torch.linspace(-1, 1, 24).view(6, 4), torch.arange(6) % 3) for size in sizes]
    return Inspector(model, batches, classify, torch.optim.SGD(model.parameters(), lr=1e-3), init_scale=64, **options)


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master"])
def test_several_members_and_a_margin(precision):
    inspector = inspector_for(Sum(1000, 1, 600, 2000, 100), precision=precision)
    inspector.run(1)
    fix = inspector.suggest_fix(3)
    assert fix.modules == ("branches.0", "branches.2", "branches.3")
    assert fix.reasons["branches.2"].startswith("margin")
    assert fix.reasons["branches.3"] == "mm overflowed fp16 at step 0, by 1.6 bits"
    assert (fix.weight_share, fix.matmul_share, fix.verified_seeds) == (48 / 103, 48 / 92, 0)


def test_a_later_batch_adds_a_member():
    inspector = inspector_for(Sum(1000, 100), sizes=(100, 1, 1, 1000))
    inspector.run(1)
    assert inspector.suggest_fix(3).modules == ("branches.0",)
    assert inspector.suggest_fix(4).modules == ("branches.0", "branches.1")


def test_it_looks_ahead_when_nothing_has_failed_yet():
    inspector = inspector_for(Sum(1000, 1), sizes=(1, 1, 100))
    assert "Nothing to fix" in inspector.suggest_fix(2).advice
    assert inspector.suggest_fix(3).modules == ("branches.0",)


def test_the_users_own_choices_stay_in_the_fix():
    inspector = inspector_for(Sum(1000, 1))
    inspector.keep_fp32("head")
    inspector.run(1)
    assert inspector.suggest_fix(2).modules == ("branches.0", "head")


def test_the_cure_may_lie_upstream_and_is_never_the_root():
    class Root(Sum):
        def forward(self, x):
            return self.head(self.norm(self.branches[0](x).square()))

    inspector = inspector_for(Root(10), precision="fp16-master")
    assert inspector.run(1).module == ""
    assert inspector.suggest_fix(3).modules == ("branches.0",)


def test_the_whole_model_is_never_offered():
    class Root(Sum):
        def forward(self, x):
            return self.head(self.norm(x @ x.T @ x))

    inspector = inspector_for(Root(1), sizes=(1000,))
    inspector.run(1)
    fix = inspector.suggest_fix(3)
    assert fix.modules == () and fix.bf16_works
    assert "None of the patches tried" in fix.advice and "x @ x.T @ x" in fix.advice


def test_an_underflow_is_cured_where_the_value_was_rounded():
    model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x.sigmoid() * 1e-9), Apply(torch.log), nn.Linear(4, 3))
    inspector = inspector_for(model, sizes=(1,))
    diagnosis = inspector.run(1)
    assert (diagnosis.module, diagnosis.rounded_at.module, inspector.suggest_fix(3).modules) == ("2", "1", ("1",))


def test_a_later_failure_that_no_patch_cures_is_owned_up_to():
    inspector = inspector_for(Sum(1000, 1), sizes=(100, 1, float("nan")))
    inspector.run(1)
    fix = inspector.suggest_fix(10)
    assert (fix.modules, fix.verified_steps) == (("branches.0",), 2)
    assert "Step 2 then fails" in fix.advice and "data pipeline" in fix.advice


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master"])
def test_searching_and_comparing_leave_the_inspector_as_it_was(precision):
    def trained(search):
        job = overflowing_job()
        x, labels = map(torch.cat, zip(*job["batches"], strict=True))
        inspector = Inspector(**job | dict(batches=DataLoader(TensorDataset(x, labels), 6, True)), precision=precision)
        diagnosis, before, history = inspector.run(10), state_of(job), inspector.history
        if search:
            assert inspector.suggest_fix(12).modules == ("0",)
            inspector.compare(12)
            assert_same(state_of(job), before)
            assert (inspector.diagnosis, inspector.history, inspector.fp32_modules) == (diagnosis, history, [])
        inspector.keep_fp32("0")
        inspector.run(12)
        return inspector.history

    assert trained(search=True) == trained(search=False)


def test_it_works_on_an_iterator_that_ends_early():
    job = overflowing_job()
    inspector = Inspector(**job | dict(batches=iter(job["batches"])))
    inspector.run(4)
    assert inspector.suggest_fix(10).verified_steps == 10
    inspector.keep_fp32("0")
    assert inspector.run(2) is None


def test_compare():
    inspector = inspect_case("t5_ffn_overflow")
    inspector.run(20)
    comparison = inspector.compare(4)
    assert list(comparison) == ["fp32", "bf16-mixed", "fp16-mixed", "fp16-mixed, patched"]
    assert [(record.step, record.failed) for record in comparison["fp16-mixed"]] == [(13, True)]
    full, patched = ([record.loss for record in comparison[label]] for label in ("fp32", "fp16-mixed, patched"))
    assert len(full) == 4 and patched == pytest.approx(full, rel=0.01)
    assert "fails at step 13" in str(comparison) and "<table>" in comparison._repr_html_()


def test_compare_on_a_healthy_job_has_no_patched_run():
    assert list(Inspector(**healthy_job(), precision="bf16-true").compare(2)) == ["fp32", "bf16-true", "fp16-true"]


def test_a_module_that_feeds_the_origin_is_tried_when_the_backward_fails_next():
    job = healthy_job(precision="fp16-master")
    model = nn.Sequential(nn.Linear(4, 8, bias=False), Apply(nn.functional.normalize), nn.Linear(8, 3))
    job["batches"][1][0][2] = 0  # in fp16 this is 0/0; in fp32 its gradient is 1e12, which fp16 cannot take back
    inspector = Inspector(**job | dict(model=model, optimizer=torch.optim.Adam(model.parameters())))
    assert inspector.run(3).module == "1"
    fix = inspector.suggest_fix(6)
    assert fix.modules == ("0",) and "this cures it: div in 1" in fix.advice
    inspector.keep_fp32(*fix.modules)
    assert inspector.run(6) is None


def test_a_swallowed_overflow_does_not_pass_for_nothing_to_fix():
    norm = Apply(lambda x: x * (x * x).mean(-1, keepdim=True).rsqrt())
    model = nn.Sequential(nn.Linear(4, 4), norm, nn.Linear(4, 3))
    inspector = Inspector(model, [(torch.full((2, 4), 4000.0), torch.arange(2))], classify, init_scale=1)
    assert inspector.run(2) is None
    assert "Try keep_fp32('1')" in inspector.suggest_fix(2).advice


def test_exporting_before_keeping_the_fix_writes_the_fix(tmp_path):
    inspector = Inspector(**overflowing_job())
    inspector.run(4)
    inspector.suggest_fix(2)
    assert list(json.loads(inspector.export(tmp_path / "precision.json").read_text())["modules"]) == ["0"]


def test_grouped_experts_count_as_matmul_work():
    transformers = pytest.importorskip("transformers", minversion="5")  # earlier ones loop over their experts
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=32, num_attention_heads=2, num_key_value_heads=2)
    model = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(num_hidden_layers=1, num_local_experts=4, **sizes)
    )
    [experts] = [name for name, _ in model.named_modules() if name.endswith("experts")]
    for weight in model.get_submodule(experts).parameters():
        weight.data *= 3000
    tokens = torch.arange(16).view(2, 8)
    inspector = Inspector(model, [dict(input_ids=tokens, labels=tokens)], precision="fp16-true")
    fix = inspector.suggest_fix(1)
    assert fix.modules == (experts,) and 0.5 < fix.matmul_share < 0.8


def test_every_failure_that_was_seen_is_covered():
    model = Sum(1000, 1000, 1)
    model.branches[0].weight.data[:, 2:] = 0
    model.branches[1].weight.data[:, :2] = 0
    labels = torch.zeros(1).long()
    rows = [[100.0, 1, 1, 1], [1.0, 2, 3, 4], [1.0, 1, 1, 100]]
    inspector = Inspector(model, [(torch.tensor([row]), labels) for row in rows], classify, init_scale=1)
    assert [inspector.step().failed for _ in rows] == [True, False, True]
    fix = inspector.suggest_fix(1)
    assert fix.modules == ("branches.0", "branches.1") and "also cures the failure at step 0" in fix.advice


def test_an_earlier_failure_that_no_patch_cures_is_named():
    inspector = inspector_for(Sum(1000, 1), sizes=(torch.nan, 100))
    assert inspector.step().failed and inspector.step().failed
    fix = inspector.suggest_fix(1)
    assert fix.modules == ("branches.0",) and "does not cure the failure at step 0" in fix.advice


def test_a_module_that_is_forecast_to_overflow_is_covered():
    inspector = inspect_case("wav2vec_conv_drift")
    assert inspector.run(15) is None
    fix = inspector.suggest_fix(2)
    assert fix.modules == ("front_end.convs.3",) and fix.reasons["front_end.convs.3"].startswith("forecast")
    inspector.keep_fp32(*fix.modules)
    assert inspector.run(40) is None


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        query, key, value = self.project(x).chunk(3, -1)
        weights = (query @ key.mT).softmax(-1)
        return self.head(weights @ value)


def test_a_module_is_dropped_if_an_upcast_in_the_edit_does_its_work():
    torch.manual_seed(0)
    batches = [400 * torch.randn(2, 6, 8)]
    inspector = Inspector(Attention(), batches, lambda model, x: model(x).float().mean(), init_scale=1)
    inspector.run(1)
    fix = inspector.suggest_fix(1)
    assert not fix.modules and len(fix.lines) == 1 and "query.float() @ key.float().mT" in str(fix)
