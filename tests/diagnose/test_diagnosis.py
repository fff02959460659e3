"""Mechanisms beyond those in cases/, and innocent infinities that must not be blamed."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, classify, healthy_job, overflowing_job
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampinspect import Inspector


def around(function, precision="fp16-master", **options):
    """A job with `function` as its module `1`, whose input is between 1 and 2."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), Apply(function), nn.LayerNorm(4), nn.Linear(4, 3))
    nn.init.eye_(model[0].weight), nn.init.zeros_(model[0].bias)
    batch = (1.1 + 0.8 * torch.rand(6, 4), torch.randint(3, (6,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    return Inspector(model, [batch], classify, optimizer, precision=precision, init_scale=64, **options)


def where(diagnosis):
    return diagnosis.cause, diagnosis.phase, diagnosis.module, diagnosis.op, diagnosis.fp32_fixes


def in_place_on_a_view(x):
    y = x.clone()
    y[:, 1:3].sub_(x[:, 1:3].detach()).sqrt_()
    return y


def softmax_with_a_dropped_overflow(x):
    innocent = (x * 6e4).log()
    return torch.where(x < 0, innocent.detach(), (x * 300).square())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x * 3e4).cumsum(0), ("overflow", "forward", "cumsum", True)),
        (lambda x: (x * 1e3).exp(), ("overflow", "forward", "exp", False)),
        (lambda x: (x * 1e2).prod(-1, keepdim=True) * x, ("overflow", "forward", "prod", True)),
        (lambda x: x.clone().mul_(7e4), ("overflow", "forward", "mul", True)),
        (lambda x: x / (x * 1e-9), ("underflow", "forward", "div", True)),
        (lambda x: (x * 1e-4).square().log(), ("underflow", "forward", "log", True)),
        (lambda x: ((x * 1e-4 + 1) - 1).log(), ("underflow", "forward", "log", True)),
        (lambda x: (1 - x * 1e-4).acos(), ("underflow", "backward", "acos", True)),
        (lambda x: (1 / (x * 300).square()).log(), ("overflow", "forward", "pow", True)),
        (lambda x: (x - 5).sqrt(), ("invalid_op", "forward", "sqrt", False)),
        (lambda x: x / 0, ("invalid_op", "forward", "div", False)),
        (lambda x: x * math.inf, ("invalid_op", "forward", "mul", False)),
        (lambda x: x + math.nan, ("invalid_op", "forward", "add", False)),
        (lambda x: x + (x > 0) * torch.full_like(x, -math.inf).triu(1) * 0, ("invalid_op", "forward", "mul", False)),
        (lambda x: x + x[:0].mean(), ("invalid_op", "forward", "mean", False)),
        (lambda x: x + x[:1].std(0), ("invalid_op", "forward", "std", False)),
        (in_place_on_a_view, ("invalid_op", "backward", "sqrt", False)),
        (softmax_with_a_dropped_overflow, ("overflow", "forward", "pow", True)),
    ],
)
@pytest.mark.filterwarnings("ignore:std")
def test_mechanisms(function, expected):
    cause, phase, op, fp32_fixes = expected
    diagnosis = around(function).run(2)
    assert where(diagnosis) == (cause, phase, "1", op, fp32_fixes)
    lines, first = inspect.getsourcelines(function)
    assert diagnosis.file == __file__ and first <= diagnosis.line < first + len(lines)


def ctc(x):
    log_probabilities = x.float().log_softmax(-1).unsqueeze(1)
    return x + F.ctc_loss(log_probabilities, torch.tensor([[1, 2]]), [6], [2]).to(x.dtype)


@pytest.mark.parametrize(
    "innocent",
    [
        lambda x: x + (x.detach() * 0).log().clamp(min=0),
        lambda x: x.masked_fill(torch.eye(6, 4, dtype=torch.bool), -math.inf).softmax(-1),
        lambda x: (x + torch.full_like(x, -6e4).triu(2) + torch.full_like(x, -6e4).triu(3)).softmax(-1),
        lambda x: x + x.masked_fill(x > 1.9, math.inf).amin(),
        lambda x: x + torch.empty_like(x).fill_(math.nan).zero_(),
        lambda x: x + (x.detach() * 7e4).sigmoid(),
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)[0],
        ctc,
    ],
)
def test_innocent_infinities(innocent):
    healthy = around(innocent)
    assert healthy.run(2) is None
    assert [warning for warning in healthy.warnings if warning.kind != "gradient_underflow"] == []
    assert where(around(lambda x: (innocent(x) + 300).square()).run(2)) == ("overflow", "forward", "1", "pow", True)


def test_an_overflow_beside_a_mask_in_one_op():
    def attend(x):
        mask, q = torch.full((1, 6, 6), -math.inf, dtype=x.dtype).triu(1), 200 * x[None]
        return (torch.baddbmm(mask, q, q.mT).softmax(-1) @ x)[0]

    diagnosis = around(attend).run(1)
    assert where(diagnosis) == ("overflow", "forward", "1", "baddbmm", True)
    assert 4 * 220**2 < diagnosis.magnitude < 4 * 380**2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("function", "phase", "op"),
    [(lambda x: x * 7e4, "forward", "mul"), (lambda x: x + (x * 0).sqrt(), "backward", "sqrt")],
)
def test_inside_a_checkpoint(function, phase, op, reentrant):
    job = healthy_job()
    inner = nn.Sequential(nn.Identity(), Apply(function))
    wrapper = Apply(lambda x: checkpoint(inner, x + 2, use_reentrant=reentrant))
    wrapper.inner = inner
    job["model"].insert(4, wrapper)
    diagnosis = Inspector(**job).run(1)
    assert (diagnosis.module, diagnosis.phase, diagnosis.op) == ("4.inner.1", phase, op)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model_is_diagnosed_and_still_compiles():
    job, graphs = healthy_job(), []
    job["model"].insert(1, Apply(lambda x: x * 1e6))
    compiled = torch.compile(job["model"], backend=lambda graph, _: graphs.append(graph) or graph)
    assert Inspector(**job | dict(model=compiled)).run(1).module == "_orig_mod.1"
    compiled(torch.ones(2, 4))
    assert graphs


def test_a_gradient_that_no_scale_can_hold():
    diagnosis = around(lambda x: x + ((x - x.detach()) * 6e4) * 6e4 * 6e4).run(1)
    assert where(diagnosis) == ("overflow", "backward", "1", "mul", True)
    assert diagnosis.magnitude > 65504 * 2**13


@pytest.mark.parametrize("foreach", [False, True])
def test_the_optimizers_fault_is_laid_on_the_right_parameter(foreach):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 1, bias=False))
    nn.init.ones_(model[0].weight), nn.init.ones_(model[1].weight)
    model[0].weight.data[1] = 0  # so that one gradient of the second layer is exactly 0
    optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)
    diagnosis = Inspector(model, [torch.ones(2)], lambda model, x: model(x), optimizer, precision="fp16-true").run(1)
    assert where(diagnosis) == ("underflow", "optimizer", "1", "addcdiv", True)
    assert (diagnosis.file, model[1].weight.tolist()) == (None, [[1, 1]])


def test_an_update_that_leaves_fp16():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e5)
    inspector = Inspector(
        model, [torch.ones(1)], lambda model, x: model(x), optimizer, precision="fp16-master", init_scale=1
    )
    diagnosis = inspector.run(1)
    assert where(diagnosis) == ("overflow", "optimizer", "0", "to_copy", True)
    assert diagnosis.magnitude == pytest.approx(1e5, rel=1e-3)


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda job: job["batches"][0][0][3].fill_(1e6), ("overflow", "input", None, "to_copy", True)),
        (lambda job: job["batches"][0][0][3, :1].fill_(-math.inf), ("bad_input", "input", None, None, False)),
        (lambda job: job["model"][4].bias.data[:1].fill_(1e6), ("overflow", "input", "4", "to_copy", True)),
        (lambda job: job["model"][4].bias.data[:1].fill_(math.inf), ("bad_weights", "input", "4", None, False)),
        (
            lambda job: job["model"].eval()[1].running_var[:1].fill_(math.nan),
            ("bad_weights", "input", "1", None, False),
        ),
        (
            lambda job: job["model"][2].register_parameter("idle", nn.Parameter(torch.tensor(math.nan))),
            ("bad_weights", "input", "2", None, False),
        ),
    ],
)
def test_values_that_are_bad_before_any_op(spoil, expected):
    job = healthy_job()
    spoil(job)
    diagnosis = Inspector(**job, precision="fp16-master").run(1)
    assert where(diagnosis) == expected
    assert diagnosis.samples == ((3,) if expected[2] is None else ())


def test_non_finite_buffers_that_do_no_harm():
    job = healthy_job()
    job["model"].register_buffer("placeholder", torch.tensor([math.nan]))
    job["model"].register_buffer("mask", torch.tensor([0, -1e9]))
    assert Inspector(**job, precision="fp16-master").run(3) is None


def test_a_failure_that_does_not_repeat_gets_no_cause():
    factors = iter([math.nan])
    inspector = around(lambda x: x * next(factors, 1))
    diagnosis = inspector.run(1)
    assert (diagnosis.cause, diagnosis.module, diagnosis.fp32_fixes) == (None, "1", None)
    assert "its replay did not" in str(diagnosis)


def test_code_that_cannot_run_in_fp32_makes_no_claim_about_it():
    inspector = around(lambda x: (x * 300) @ torch.full((4, 4), 300.0).half())
    diagnosis = inspector.run(1)
    assert where(diagnosis) == ("overflow", "forward", "1", "mm", None)
    assert inspector.headroom()[0].module == "1"
    assert "RuntimeError" in str(diagnosis) and "no fp32 run" in repr(inspector.headroom())


def test_the_path_leads_from_the_origin_to_the_loss():
    assert [place.module for place in around(lambda x: x * 7e4).run(1).path] == ["1", "2", "3", None]


FAULTS = {
    "mul": (lambda x: (x.abs() + 1) * 7e4, "overflow", "forward"),
    "log": (lambda x: (x.tanh() * 1e-9).abs().add(1e-12).log(), "underflow", "forward"),
    "rsqrt": (lambda x: (-x.abs() - 1).rsqrt(), "invalid_op", "forward"),
    "sqrt": (lambda x: x + (x - x).sqrt(), "invalid_op", "backward"),
}
LAYERS = [
    lambda: nn.Linear(8, 8),
    lambda: nn.LayerNorm(8),
    lambda: nn.GELU(),
    lambda: nn.Dropout(0.1),
    lambda: nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(inplace=True)),
    lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
    lambda: Apply(lambda x: x + (x @ x.mT + torch.full((5, 5), -math.inf, dtype=x.dtype).triu(1)).softmax(-1) @ x),
]


@given(
    layers=st.lists(st.sampled_from(LAYERS), max_size=6),
    position=st.integers(0, 6),
    op=st.sampled_from(list(FAULTS)),
    precision=st.sampled_from(["fp16-mixed", "fp16-master"]),
    seed=st.integers(0, 999),
)
def test_a_planted_fault_is_found(layers, position, op, precision, seed):
    torch.manual_seed(seed)
    function, cause, phase = FAULTS[op]
    body, position = [make() for make in layers], min(position, len(layers))
    body.insert(position, nn.Sequential(nn.Linear(8, 8), Apply(function)))
    model = nn.Sequential(*body, nn.Flatten(), nn.Linear(40, 3))
    batch = (torch.randn(2, 5, 8), torch.randint(3, (2,)))
    diagnosis = Inspector(model, [batch], classify, precision=precision).run(1)
    assert where(diagnosis) == (cause, phase, f"{position}.1", op, cause != "invalid_op")
    assert diagnosis.line == function.__code__.co_firstlineno


def test_a_running_variance_that_overflows_was_not_bad_before():
    job = healthy_job(precision="fp16-master")
    job["batches"][1][0][3] *= 5000
    inspector = Inspector(**job)
    diagnosis = inspector.run(3)
    assert where(diagnosis) == ("overflow", "forward", "1", "native_batch_norm", True) and diagnosis.samples == (3,)
    assert inspector.suggest_fix(3).modules == ("1",)


def test_a_sample_whose_infinity_is_absorbed_is_innocent():
    padding = torch.zeros(6, 4)
    padding[0, 3] = padding[2] = 1
    model = nn.Sequential(nn.Linear(4, 4))

    def loss_fn(model, batch):
        scores = model(batch[0])
        return (scores + (batch[1].float() * -1e9).to(scores.dtype)).softmax(1)[:, 0].sum()

    assert Inspector(model, [(torch.randn(6, 4), padding)], loss_fn).run(1).samples == (2,)


def test_an_overflow_of_momentum_is_not_called_a_gradient():
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-7, momentum=0.9)
    inspector = Inspector(
        model, [torch.tensor([2e4])], lambda m, x: m(x).float().sum(), optimizer, precision="fp16-true"
    )
    diagnosis = inspector.run(8)
    assert (diagnosis.step, diagnosis.cause, diagnosis.phase) == (3, "overflow", "optimizer")
    assert "gradient" not in str(diagnosis) and "update fp32 weights" in diagnosis.advice


def test_adagrads_sums_stay_as_wide_as_in_a_plain_loop():
    model = nn.Embedding(8, 2)
    job = dict(batches=[torch.tensor([1])], loss_fn=lambda m, x: m(x).float().sum(), precision="fp16-true")
    assert Inspector(model, optimizer=torch.optim.Adagrad(model.parameters()), **job).run(3) is None


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(
    ("function", "cure"),
    [(lambda x: x + x[:, None].std(1), "correction=0"), (lambda x: x + x[x < 0].mean(), "average over nothing")],
)
def test_no_eps_is_advised_where_none_would_help(function, cure):
    diagnosis = around(function).run(1)
    assert diagnosis.cause == "invalid_op" and cure in diagnosis.advice and "eps" not in diagnosis.advice


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_fp32_replay_overrules_autocast_in_the_loss_function(device):
    def loss_fn(model, batch):
        with torch.autocast(device, torch.float16):
            return classify(model, batch)

    inspector = Inspector(**overflowing_job(loss_fn=loss_fn))
    assert inspector.run(4).fp32_fixes and inspector.suggest_fix(4).modules == ("0",)
    assert not inspector.compare(2)["fp32"][-1].failed


def test_a_cast_by_hand_is_named_as_the_reason_that_fp32_fails():
    diagnosis = around(lambda x: (x * 1e5).half().to(x.dtype), "bf16-true").run(1)
    assert diagnosis.fp32_fixes is False and "itself casts to half" in diagnosis.advice


def test_a_diverging_run_is_told_so():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=100)
    inspector = Inspector(model, [torch.ones(1)], lambda m, x: m(x).square().sum(), optimizer, precision="fp32")
    first = inspector.run(50)
    inspector.replay()
    assert "lower the learning rate" in first.advice and str(inspector.diagnosis) == str(first)


def test_nan_in_the_optimizers_state_is_named():
    inspector = Inspector(**(job := healthy_job()))
    inspector.step()
    job["optimizer"].state[job["model"][0].weight]["exp_avg"][0, 0] = math.nan
    assert "NaN or inf in the optimizer's state" in str(inspector.run(1))


def test_a_mask_constant_that_fp16_refuses_is_diagnosed_and_can_be_fixed_before_any_step():
    inspector = around(lambda x: x.masked_fill(x > 1.5, -1e9).softmax(-1))
    assert inspector.suggest_fix(1).modules and "finfo" in inspector.run(1).advice
