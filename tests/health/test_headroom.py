"""headroom(), warnings, the scale window, and outputs that trip up naive hooks."""

import dataclasses
import math

import pytest
import torch
from helpers import Apply, classify, healthy_job, inspect_case
from torch import nn

from ampinspect import Inspector


def chain(*gains, **options):
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in gains))
    for layer, gain in zip(model, gains, strict=True):
        nn.init.constant_(layer.weight, gain)
    return Inspector(model, [torch.ones(1)], lambda model, x: model(x).float().sum(), **options)


def test_rows_give_activations_gradients_and_weights():
    inspector = chain(1024, 1 / 8, init_scale=4)
    assert inspector.headroom() == []
    inspector.step()
    first, second, root = inspector.headroom()
    assert (first.module, first.max_abs, first.format, first.grad_max_abs, first.weight_max_abs) == (
        "0",
        1024,
        "fp16",
        0.5,
        1024,
    )
    assert first.bits == first.weight_bits == pytest.approx(math.log2(65504 / 1024))
    assert (second.module, second.max_abs, second.grad_max_abs, second.grad_underflow) == ("1", 128, 4096, 0)
    assert (root.module, root.weight_bits) == ("", None)

    inspector.keep_fp32("0")
    assert [(row.module, row.format) for row in inspector.headroom()] == [("1", "fp16"), ("", "fp16"), ("0", "fp32")]


def test_a_failed_step_shows_true_sizes_downstream():
    inspector = chain(1000, 1000, 1 / 2, 1e-3)
    inspector.step()
    rows = inspector.headroom()
    assert [(row.module, row.max_abs, row.from_fp32) for row in rows[:3]] == [
        ("1", 1e6, True),
        ("2", 5e5, True),
        ("0", 1000, False),
    ]


@pytest.mark.parametrize("level", [-math.inf, -65504.0, -1e4])
def test_masks_do_not_count_as_data(level):
    make_mask = Apply(lambda x: torch.full_like(x, level).triu(1))
    attend = Apply(lambda x: (x + make_mask(x)).softmax(-1))
    attend.mask = make_mask
    job = healthy_job()
    job["model"].insert(4, attend)
    inspector = Inspector(**job, precision="fp16-master")
    inspector.run(2)
    assert inspector.headroom()[0].max_abs < 10 and inspector.warnings == []


def test_low_headroom_inside_a_module():
    inspector = inspect_case("attention_logit_creep")
    inspector.run(3)
    (warning,) = [warning for warning in inspector.warnings if warning.kind == "low_headroom"]
    assert warning.module == inspector.headroom()[0].module == "layers.1.attn"
    assert "attention_logit_creep.py:21" in warning.message

    inspector.keep_fp32("layers.1.attn")
    assert all(warning.kind != "low_headroom" for warning in inspector.warnings)


def test_many_findings_make_few_lines():
    job = healthy_job()
    for _ in range(40):
        job["model"].insert(4, Apply(lambda x: ((x.abs() + 1) * 7e4).clamp(max=1)))
    inspector = Inspector(**job)
    inspector.run(1)
    (warning,) = [warning for warning in inspector.warnings if warning.kind == "swallowed_overflow"]
    assert (warning.module, len(warning.modules)) == ("4", 40) and "37 more" in warning.message


def test_underflow_is_measured_against_fp32():
    def tiny_loss(model, batch):
        return 1e-8 * classify(model, batch)

    starved = Inspector(**healthy_job(loss_fn=tiny_loss, init_scale=1))
    starved.step()
    assert {row.module: row.grad_underflow for row in starved.headroom()}["4"] == 1
    (warning,) = starved.warnings
    assert warning.kind == "gradient_underflow"

    scaled = Inspector(**healthy_job(loss_fn=tiny_loss, init_scale=2.0**30))
    scaled.step()
    assert max(row.grad_underflow for row in scaled.headroom()) < 0.05  # ReLU and dropout zeros are not losses
    assert scaled.warnings == []


class Saturated(nn.Module):
    """fp32 gives its layer the residue of a cancellation as a gradient, and half precision gives it zero."""

    def __init__(self, residue):
        super().__init__()
        self.layer, self.residue = nn.Linear(3, 3), residue

    def forward(self, x):
        y = self.layer(x)
        return x + y * (self.residue if y.dtype == torch.float32 else 0)


@pytest.mark.parametrize("precision", ["fp16-mixed", "bf16-mixed"])
@pytest.mark.parametrize(("residue", "warns"), [(1e-6, False), (1e-14, False), (0.5, True)])
def test_a_gradient_that_is_zero_for_another_reason_is_no_underflow(precision, residue, warns):
    job = healthy_job(precision=precision, init_scale=2.0**14)
    job["model"].append(Saturated(residue))
    inspector = Inspector(**job)
    inspector.step()
    assert [warning.module for warning in inspector.warnings] == (["5.layer"] if warns else [])
    assert "underflow" not in "".join(map(str, inspector.warnings))


@pytest.mark.parametrize("first_scale", [256, 2.0**30])
def test_the_window_is_where_replays_say_it_is(first_scale):
    def stepped(scale):
        (inspector := Inspector(**healthy_job(init_scale=scale))).step()
        return inspector

    window = stepped(first_scale).scale_window()
    assert not stepped(window.high).history[0].skipped and stepped(2 * window.high).history[0].skipped

    def lost(scale):
        return max(row.grad_underflow for row in stepped(scale).headroom())

    assert lost(window.low * 256) < 0.2 and lost(window.low / 4) > 0.5


def test_there_is_no_window_without_scaling_or_without_a_cure():
    for inspector in (Inspector(**healthy_job(), precision="bf16"), inspect_case("rsqrt_backward_overflow")):
        inspector.step()
        assert inspector.scale_window() is None


@dataclasses.dataclass(slots=True)
class Output:
    hidden: torch.Tensor
    nothing: None = None


@pytest.mark.filterwarnings("ignore:.*(nested|[Ss]parse)")
@pytest.mark.parametrize(
    "extra",
    [
        lambda x: None,
        lambda x: {"deep": {"er": [Output(x * 2)]}, "text": "no tensor"},
        lambda x: x[:0],
        lambda x: x > 0,
        lambda x: x.detach().float().to_sparse(),
        lambda x: torch.complex(x.float(), x.float()),
        lambda x: x.detach().to(torch.float8_e4m3fn),
        lambda x: torch.nested.nested_tensor([x[0].detach(), x[1, :2].detach()]),
        lambda x: torch.vmap(nn.functional.relu)(x),
        lambda x: torch.distributions.Normal(x.float(), 1, validate_args=False),
    ],
)
def test_awkward_outputs_neither_crash_nor_hide_a_fault(extra):
    def build(gain):
        job = healthy_job()
        side = Apply(extra)
        job["model"].insert(1, host := Apply(lambda x: (side(x), x * gain)[1]))
        host.side = side
        return Inspector(**job)

    healthy = build(1)
    assert healthy.run(2) is None and healthy.headroom()[0].max_abs < 100
    assert build(1e6).run(1).module == "1"


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
def test_sparse_gradients():
    model = nn.Embedding(10, 2, sparse=True)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model.weight.clone()
    inspector = Inspector(model, [torch.tensor([1, 1])], lambda model, x: model(x).sum(), optimizer, clip_norm=1)
    assert inspector.step().grad_norm == pytest.approx(8**0.5)
    assert (before - model.weight).norm().item() == pytest.approx(1, rel=1e-4)
    assert inspector.headroom()[0].module == ""


def test_live_history_forecasts_a_steady_drift_and_a_patch_ends_the_warning():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.LayerNorm(1))
    nn.init.ones_(model[0].weight)
    batches = [torch.full((1,), 2 ** (step / 4)) for step in range(80)]  # overflows at step 64
    inspector = Inspector(model, batches, lambda model, x: model(x).float().sum(), init_scale=1)
    assert inspector.run(48) is None
    [warning] = [warning for warning in inspector.warnings if warning.kind == "shrinking_headroom"]
    assert warning.module == "0" and "near step 64" in warning.message
    inspector.keep_fp32("0")
    assert "shrinking_headroom" not in [warning.kind for warning in inspector.warnings]
