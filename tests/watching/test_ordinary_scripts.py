"""Ordinary scripts of other shapes than one model and one optimizer. The answer is the line, or "not known"."""

import copy
import math
import sys

import pytest
import torch
from launched import train
from loops import batch, half, loud_model, square_loss
from torch import nn

import ampinspect
from ampinspect.watching.updates import UpdateCheck

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def watched(script):
    with ampinspect.watch() as watcher:
        script()
    return watcher


class Logarithm(nn.Linear):
    def forward(self, x):
        return super().forward(x).log()  # origin


def in_fp64():
    class Cell(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.zeros(8, dtype=torch.float64) @ self.weight)

    model = Cell(8, 8).double()
    model(batch().double()).log().mean().backward()  # origin


def with_cached_gradients(model=None):
    model = model or Logarithm(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        x = batch()
        with torch.no_grad():
            embeddings = model(x)
        loss = embeddings.requires_grad_().square().mean()
        loss.backward()

        def reach_the_weights(gradient, x=x, cached=embeddings.grad):
            with torch.enable_grad():
                (model(x) * cached * gradient).sum().backward()

        loss = loss.detach().requires_grad_()
        loss.register_hook(reach_the_weights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def with_a_loss_on_a_bare_tensor():
    model, temperature = nn.Linear(8, 1), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.Adam([*model.parameters(), temperature])
    square_loss(model, batch()).backward()
    optimizer.step()
    with torch.no_grad():
        slope = torch.log(1 - model(batch(loud=True)).tanh().square())  # origin
    (temperature.exp() * slope).mean().backward()


def with_master_weights():
    master = Logarithm(8, 4)
    model = copy.deepcopy(master).bfloat16()
    optimizer = torch.optim.SGD(master.parameters(), 0.01)
    model(batch().bfloat16()).float().mean().backward()
    for weight, narrow in zip(master.parameters(), model.parameters(), strict=True):
        weight.grad = narrow.grad.float()
    optimizer.step()


def with_updates_by_hand():
    model = Logarithm(8, 4)
    for _ in range(3):
        model(batch()).mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad


def in_inference():
    with torch.inference_mode():
        nn.Linear(8, 4).eval()(batch())
        Logarithm(8, 4).eval()(batch())


def in_an_average_whose_nan_is_never_read():
    model = Logarithm(8, 4)
    average = copy.deepcopy(model).requires_grad_(False)
    nn.init.constant_(model.bias, 20)
    train(model, batch(), batch())
    average(batch()).argmax(1)


@pytest.mark.parametrize(
    "script",
    [
        in_fp64,
        with_cached_gradients,
        with_a_loss_on_a_bare_tensor,
        with_master_weights,
        with_updates_by_hand,
        in_inference,
        in_an_average_whose_nan_is_never_read,
    ],
)
def test_the_line_is_named(script):
    [found] = watched(script).failures
    assert (found.cause, found.op, found.file) == ("invalid_op", "log", __file__)
    assert "# origin" in dict(found._excerpt)[found.line]


def test_the_steps_of_gradient_caching_are_counted():
    assert str(watched(lambda: with_cached_gradients(nn.Linear(8, 4)))) == "Watched 3 steps without a failure."


def test_inference_gets_a_capture_and_a_fix():
    def script():
        with torch.no_grad():
            loud_model().half().eval()(batch(loud=True).half())

    inspector = ampinspect.Inspector.from_capture(watched(script).capture, loud_model())
    assert inspector.suggest_fix().modules == ("1",)


class Normalised(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= 0.1 * weight.grad / weight.grad.norm()


@pytest.mark.parametrize("after_another_failure", [False, True])
def test_a_weight_that_the_optimizer_spoiled_is_not_called_badly_initialised(after_another_failure):
    def script():
        model = nn.Sequential(nn.Linear(8, 1, bias=False))
        optimizer = Normalised(model.parameters(), {})
        for step in range(12):
            optimizer.zero_grad()
            loss = model(batch() * (math.nan if step == 0 and after_another_failure else step != 7)).sum()
            if step or not after_another_failure:
                loss.backward()
                optimizer.step()

    found = watched(script).failures
    assert len(found) == 1 + after_another_failure
    assert (found[-1].step, found[-1].cause, found[-1].module, found[-1].fp32_fixes) == (8, None, "0", None)
    assert "--trace --steps 7:9" in found[-1].advice and "Initialise" not in found[-1].advice


def test_a_weight_that_never_was_finite_is():
    model = loud_model()
    model[0].bias.data[0] = math.nan
    assert watched(lambda: train(model, batch(), batch())).diagnosis.cause == "bad_weights"


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_target_is_bad_data_only_if_no_arithmetic_made_it(is_computed):
    def script():
        model, targets = nn.Linear(8, 1), torch.ones(4, 1)
        model(batch()).sum().backward()
        if is_computed:
            targets = (targets - targets.mean()) / targets.std()
        else:
            targets[2] = math.nan
        (model(batch()) * targets[:4]).mean().backward()

    found = watched(script).diagnosis
    assert (found.cause, found.fp32_fixes) == ((None, None) if is_computed else ("bad_input", False))
    assert "--trace" in found.advice


def test_a_tensor_in_a_closure_that_the_step_spoiled_proves_nothing():
    memory = torch.zeros(1)

    class Remembering(nn.Sequential):
        def forward(self, x):
            output = super().forward(x) - memory
            memory.add_(output.detach().mean())
            return output

    found = watched(lambda: train(Remembering(*loud_model()), batch(loud=True))).diagnosis
    assert found.cause in (None, "overflow") and found.fp32_fixes is not False


def test_exploded_weights_point_to_the_learning_rate():
    def script():
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e30)
        for _ in range(2):
            square_loss(model, batch()).backward()
            optimizer.step()

    found = watched(script).diagnosis
    assert found.advice.startswith("Lower the learning rate") and "Bound" not in found.advice
    assert "has grown from" in str(found)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_nan_metric_is_no_failure_and_no_health_either(gradients):
    def script():
        train(model := nn.Linear(8, 1), batch(), batch())
        with torch.set_grad_enabled(gradients), half():
            assert math.isnan(model(batch()).detach()[:0].abs().mean().item())

    watcher = watched(script)
    assert not watcher.failures and str(watcher).startswith("None of the 2 steps failed, but the run had a NaN.")


def test_a_nan_loss_that_no_model_is_part_of():
    def script():
        train(nn.Linear(8, 1), batch())
        (-torch.ones(1, requires_grad=True)).sqrt().backward()

    assert "the run had a NaN" in str(watched(script)) and "--trace" in str(watched(script))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_both_drivers_keep_a_cast_that_is_written_by_hand(dtype):
    def loss_fn(model, x):
        return (model(x).half() * 1e6).float().mean()

    def script():
        with torch.autocast("cpu", dtype):
            loss_fn(model, x).backward()

    model, x = nn.Linear(8, 4), batch()
    precision = "fp16-mixed" if dtype == torch.float16 else "bf16-mixed"
    inspected = ampinspect.Inspector(model, [x], loss_fn, precision=precision).run(1)
    found = watched(script).diagnosis
    assert (found.fp32_fixes, found.advice) == (inspected.fp32_fixes, inspected.advice) and "cast" in found.advice


def test_the_last_update_is_checked():
    def script():
        model = nn.Sequential(nn.Linear(8, 1, bias=False))
        optimizer = Normalised(model.parameters(), {})
        for step in range(9):
            optimizer.zero_grad()
            model(batch() * (step != 8)).sum().backward()
            optimizer.step()

    found = watched(script).diagnosis
    assert (found.step, found.cause, found.module) == (8, None, "0")


@pytest.mark.parametrize("is_called", [False, True])
def test_an_average_that_has_turned_nan(is_called):
    model = nn.Linear(8, 1)
    average = copy.deepcopy(model).requires_grad_(False)

    def script():
        train(model, batch(), batch(), batch())
        average.bias.div_(0).mul_(0)
        if is_called:
            average(batch())

    [found] = watched(script).failures
    assert found.cause is None and "average" in str(found) and "--trace" in found.advice
    assert "Initialise" not in found.advice


def test_an_infinity_from_a_target_network_is_not_put_down_to_the_data():
    def script():
        model = nn.Linear(8, 1)
        target = copy.deepcopy(model)
        target.bias.data.fill_(-math.inf)
        optimizer = torch.optim.SGD(model.parameters())
        with torch.no_grad():
            wanted = 0.9 * target(batch())
        (model(batch()) - wanted).square().mean().backward()
        optimizer.step()

    found = watched(script).diagnosis
    assert found.cause is None and "on purpose" not in str(found) and "pipeline" not in found.advice


def test_a_loop_that_calls_forward_itself():
    def script():
        model = Logarithm(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(4):
            nn.init.constant_(model.bias, 20 if step < 3 else -20)
            model.forward(batch()).mean().backward()
            optimizer.step()

    found = watched(script).diagnosis
    assert (found.step, found.op) == (3, "log")


def test_a_mean_of_nothing_is_called_that():
    found = watched(lambda: nn.Linear(8, 1)(batch())[:0].mean().backward()).diagnosis
    assert "its input is empty" in str(found)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a bare raise puts the frames back")
def test_a_traceback_from_the_loss_code_has_no_frame_of_ours():
    model = nn.Linear(8, 1)
    with ampinspect.watch(model), pytest.raises(RuntimeError) as raised:
        model(batch()) @ batch()
    assert len(raised.traceback) == 1


def test_a_wrapper_may_cast_a_buffer_that_only_tells_the_dtype():
    def cast(module, _):
        module.like = module.like.half()

    model = nn.Linear(2, 1)
    model.register_buffer("like", torch.full([1], 1e30))
    model.register_forward_pre_hook(cast)
    with ampinspect.watch(model) as watcher:
        for _ in range(3):
            model(torch.ones(2)).backward()
    assert not watcher.failures


def updating_in_backward(model, bad_step=None):
    optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    for step in range(8):
        output = model(torch.randn(4, 8, dtype=weight.dtype))
        (output * (step != bad_step)).square().sum().sqrt().backward()


def test_optimizers_that_step_in_backward_end_the_step_with_it():
    with ampinspect.watch(trace=True, steps=range(4, 6)) as watcher:
        updating_in_backward(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)), bad_step=4)
    assert (watcher.diagnosis.step, watcher.diagnosis.op, len(watcher.history)) == (4, "sqrt", 8)


def test_the_weights_are_not_all_read_for_each_optimizer_in_backward(monkeypatch):
    looks = []
    facts = UpdateCheck.facts
    monkeypatch.setattr(UpdateCheck, "facts", lambda self: looks.append(1) or facts(self))
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(10))).bfloat16()
    assert not watched(lambda: updating_in_backward(model)).failures and len(looks) <= 8


def test_a_frozen_model_whose_input_is_trained():
    def script():
        model = Logarithm(8, 4).requires_grad_(False)
        model(batch().requires_grad_()).mean().backward()

    assert watched(script).diagnosis.op == "log"


def with_gradients_by_hand(bad_step=None):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    weights = list(model.parameters())
    for step in range(8):
        loss = (model(batch()) * (step != bad_step)).square().sum().sqrt()
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
        optimizer.step()


def test_gradients_from_autograd_grad_make_steps():
    watcher = watched(with_gradients_by_hand)
    assert len(watcher.history) == 8 and not watcher.failures
    found = watched(lambda: with_gradients_by_hand(bad_step=5)).diagnosis
    assert found.step == 5 and found.op in ("sqrt", None)
