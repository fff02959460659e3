"""Ordinary loops in which `watch` has to find the failure, and blame the right thing."""

import contextlib
import dataclasses
import json
import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import Apply, assert_same
from loops import batch, half, loud_model, square_loss, tools, update
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampinspect

pytestmark = [pytest.mark.usefixtures("in_a_new_folder", "fresh_accelerate"), pytest.mark.filterwarnings("ignore")]


def named(diagnosis):
    return diagnosis and (diagnosis.step, diagnosis.cause, diagnosis.module)


def tiny_gpt2():
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=64, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def test_one_bad_batch_does_not_use_the_watcher_up():
    model = loud_model()
    optimizer, scaler = tools(model)
    with ampinspect.watch(model, optimizer, scaler) as watcher:
        for step in range(60):
            x = batch(loud=step >= 30) * (math.nan if step == 3 else 1)
            with half():
                loss = square_loss(model, x)
            update(loss, optimizer, scaler)
    assert [(found.step, found.cause) for found in watcher.failures] == [(3, "bad_input"), (30, "overflow")]


@pytest.mark.parametrize("kind", ["model", "loss code", "model.forward"])
def test_a_loop_that_skips_a_bad_loss_itself(kind):
    model = loud_model()
    optimizer, scaler = tools(model)
    with ampinspect.watch(model, optimizer, scaler) as watcher:
        for step in range(20):
            with half():
                y = (model.forward if kind == "model.forward" else model)(batch(step >= 5 and kind != "loss code"))
            loss = y.float().square().mean() + ((y.float() - 99).log().mean() if step >= 5 else 0) * (
                kind == "loss code"
            )
            if loss.isfinite():
                update(loss, optimizer, scaler)
        found = watcher.diagnosis
    assert found and (found.op == "log" if kind == "loss code" else found.module == "1")


def test_a_gan_on_one_scaler():
    g, d = loud_model(), nn.Linear(1, 1)
    (g_optimizer, scaler), (d_optimizer, _) = tools(g), tools(d)
    with ampinspect.watch(dict(g=g, d=d), [d_optimizer, g_optimizer], scaler) as watcher:
        for step in range(5):
            with half():
                fake = g(batch(loud=step == 4))
                loss = F.softplus(d(fake.detach()).float()).mean()
            d_optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(d_optimizer)
            with half():
                loss = F.softplus(-d(fake).float()).mean()
            update(loss, g_optimizer, scaler)
    assert named(watcher.diagnosis) == (4, "overflow", "g.1") and len(watcher.history) == 5


def test_a_frozen_model_under_no_grad():
    model = nn.ModuleDict(dict(vae=loud_model().requires_grad_(False), unet=nn.Linear(1, 1)))
    optimizer, scaler = tools(model["unet"])
    with ampinspect.watch(model, optimizer, scaler) as watcher:
        with half():
            with torch.no_grad():
                latents = model["vae"](batch(loud=True))
            loss = square_loss(model["unet"], latents)
        update(loss, optimizer, scaler)
    assert named(watcher.diagnosis) == (0, "overflow", "vae.1")


def test_validation():
    model = loud_model()
    with ampinspect.watch(model) as watcher, torch.no_grad(), half():
        model.eval()(batch(loud=True))
    assert watcher.diagnosis and watcher.diagnosis.module == "1"


def test_a_key_value_cache():
    model = tiny_gpt2()
    model.transformer.h[0].ln_1.weight.data *= 1e8
    optimizer, scaler = tools(model)
    with ampinspect.watch(model, optimizer, scaler) as watcher:
        cache, parts = transformers.DynamicCache(), torch.randint(3, 50, (2, 8)).split(4, 1)
        with half():
            loss = sum(model(x, labels=x.clone(), past_key_values=cache, use_cache=True).loss for x in parts)
        update(loss, optimizer, scaler)
    assert watcher.diagnosis.cause == "overflow"


def test_a_checkpoint_around_the_whole_model():
    model = loud_model()
    optimizer, scaler = tools(model)
    with ampinspect.watch(model, optimizer, scaler) as watcher:
        with half():
            loss = checkpoint(model, batch(loud=True).requires_grad_(), use_reentrant=True).float().mean()
        update(loss, optimizer, scaler)
    assert named(watcher.diagnosis) == (0, "overflow", "1")


def test_a_factor_of_one_half_is_no_loss_scale():
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with ampinspect.watch(model, optimizer) as watcher:
        with half():
            loss = square_loss(model, batch()) * 0.5
        loss.backward()
        optimizer.step()
    assert watcher.history[0].loss == pytest.approx(loss.item())


def test_a_batch_with_slots_reopens():
    @dataclasses.dataclass(slots=True)
    class Batch:
        x: torch.Tensor

    class Net(nn.Sequential):
        def forward(self, given):
            return super().forward(given.x)

    model = Net(*loud_model())
    with ampinspect.watch(model) as watcher:
        with half():
            loss = square_loss(model, Batch(batch(loud=True)))
        loss.backward()
    assert ampinspect.Inspector.from_capture(watcher.capture, Net(*loud_model())).diagnosis.module == "1"


def one_step(model, loss_fn, x=None, **options):
    optimizer, scaler = tools(model)
    with ampinspect.watch(model, optimizer, scaler, **options) as watcher:
        with half():
            loss = loss_fn(model, batch() if x is None else x)
        update(loss, optimizer, scaler)
    return watcher


def both(watcher, fresh):
    """The watcher's diagnosis, and that of a replay from its capture."""
    again = ampinspect.Inspector.from_capture(watcher.capture, fresh).diagnosis
    assert "watcher's diagnosis" not in str(again)
    return watcher.diagnosis, again


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def written_through_a_view(y):
    table = torch.ones(4, 2)
    table[:, :1] = y
    table[1:3].sub_(99)
    return table.log().mean()  # origin


class Criterion(nn.Module):
    def forward(self, y):
        return (y.float() - 99).log().mean()  # origin


LOSS_CODE = {
    "criterion": Criterion(),
    "in place": written_through_a_view,
    "indexing": lambda y: (y[..., None, :][torch.tensor([1, 0])][:, 0, : torch.tensor(1)].T.float() - 99).log().sum(),
    "random": lambda y: F.dropout(y.float().abs().expand(4, 50) + 1, 0.5).log().mean(),
    "targets": lambda y: (y * (torch.zeros(4, 1) - 1).log()).mean(),
    "custom function": lambda y: (Reversed.apply(y).float() - 99).log().mean(),
    "checkpoint": lambda y: checkpoint(lambda z: (z.float() - 99).log().mean(), y, use_reentrant=False),
    "distribution": lambda y: torch.distributions.Normal(y.float(), 1.0).cdf(y.float() - 99).log().mean(),
}


@pytest.mark.parametrize("kind", LOSS_CODE)
def test_loss_code_of_any_shape(kind):
    for found in both(one_step(nn.Linear(8, 1), lambda model, x: LOSS_CODE[kind](model(x))), nn.Linear(8, 1)):
        assert (found.cause, found.phase, found.module, found.op) == ("invalid_op", "forward", None, "log")
        assert found.file == __file__ and ".log()" in found.path[0].source


def test_a_penalty_on_the_weights():
    model = nn.Linear(8, 1)
    nn.init.zeros_(model.bias)
    watcher = one_step(model, lambda model, x: square_loss(model, x) + model.bias.square().sum().sqrt())
    assert [(found.phase, found.op) for found in both(watcher, nn.Linear(8, 1))] == [("backward", "sqrt")] * 2


def test_an_auxiliary_loss_that_is_left_in_an_attribute():
    class Router(nn.Linear):
        def forward(self, x):
            self.balance = ((logits := super().forward(x)).abs() + 300).square().float().mean()
            return logits

    def build():
        return nn.Sequential(Router(8, 8), nn.Linear(8, 1))

    watcher = one_step(build(), lambda model, x: square_loss(model, x) + 0.01 * model[0].balance)
    assert [(found.cause, found.module, found.fp32_fixes) for found in both(watcher, build())] == [
        ("overflow", "0", True)
    ] * 2


def test_a_large_model_that_is_not_watched():
    encoder = nn.Sequential(nn.Linear(8, 1100), nn.Linear(1100, 1100), nn.Linear(1100, 8)).requires_grad_(False)
    encoder[1].weight *= 1e6
    watcher = one_step(nn.Linear(8, 1), lambda model, x: square_loss(model, encoder(x)))
    again = ampinspect.Inspector.from_capture(watcher.capture, nn.Linear(8, 1)).diagnosis
    for found in (watcher.diagnosis, again):
        assert (found.cause, found.module, found.fp32_fixes) == ("overflow", None, True)
        assert "Sequential.1" in str(found) and "not watched" in found.advice
    assert "not watched" in watcher.inspect().suggest_fix().advice
    assert "does not hold the code" in str(again) and watcher.capture.stat().st_size < 2**18


def test_a_cache_reopens():
    model = tiny_gpt2()
    model.transformer.h[0].ln_1.weight.data *= 1e8

    def loss_fn(model, tokens):
        cache = transformers.DynamicCache()
        return sum(model(x, labels=x, past_key_values=cache, use_cache=True).loss for x in tokens.split(4, 1))

    watcher = one_step(model, loss_fn, torch.randint(3, 50, (2, 8)))
    assert [found.cause for found in both(watcher, tiny_gpt2())] == ["overflow"] * 2


@pytest.mark.parametrize("sampling", [False, True])
def test_generate_that_fails_on_a_later_token(sampling):
    model = tiny_gpt2().eval()
    model.transformer.wpe.weight.data[6, 0] = 1e5
    model.transformer.h[0].ln_1 = nn.Identity()
    raises = pytest.raises(RuntimeError, match="probability tensor") if sampling else contextlib.nullcontext()
    with raises, ampinspect.watch(model) as watcher, half():
        model.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=8, max_new_tokens=8, do_sample=sampling)
    (fresh := tiny_gpt2()).transformer.h[0].ln_1 = nn.Identity()
    assert len(watcher.failures) == 1 and bool(watcher.diagnosis.raised) == sampling
    for found in both(watcher, fresh):
        assert (found.cause, found.module, found.fp32_fixes) == ("overflow", "transformer.h.0.attn.c_attn", True)


def test_a_validation_loss_that_overflows_but_not_a_metric_that_is_undefined():
    model = nn.Linear(8, 1).eval()
    with ampinspect.watch(model) as watcher, torch.no_grad(), half():
        assert math.isnan(model(batch())[:0].mean().item()) and watcher.diagnosis is None
        assert math.isinf((model(batch()).abs() + 30_000).sum().item())
    assert (watcher.diagnosis.cause, watcher.diagnosis.op) == ("overflow", "sum")


def test_a_term_that_the_loop_checks_and_leaves_out_is_no_failure():
    def loss_fn(model, x):
        extra = (y := model(x).float())[:0].mean()
        return y.square().mean() + (0 if extra.isnan() else extra)

    assert one_step(nn.Linear(8, 1), loss_fn).failures == []


def refuse(y):
    if not y.isfinite().all():
        raise FloatingPointError("no good")


EXCEPTIONS = {
    "own check": (refuse, True, "overflow"),
    "distribution": (lambda y: torch.distributions.Normal(y, 1.0), True, "overflow"),
    "multinomial": (lambda y: torch.multinomial(y.float().softmax(0).T, 1), True, "overflow"),
    "numpy": (lambda y: np.asarray_chkfinite(y.detach().float().numpy()), True, "overflow"),
    "constant": (lambda y: y.masked_fill(y > 0, -1e9), False, "overflow"),
    "shapes": (lambda y: y @ y, False, None),
    "own assert": (lambda y: operator.truth(y.sum() > 1e4) or 1 / 0, False, None),
    "unrelated": (lambda y: (y.sum().item(), {}["key"]), False, None),
}


@pytest.mark.parametrize("where", ["loss code", "model"])
@pytest.mark.parametrize("kind", EXCEPTIONS)
def test_an_exception_is_diagnosed_if_the_numbers_caused_it_and_always_passed_on(kind, where):
    code, loud, cause = EXCEPTIONS[kind]

    def build():
        return loud_model().append(Apply(code if where == "model" else lambda y: y))

    def step():
        with half():
            code(model(x))

    model, x = build(), batch(loud)
    with pytest.raises(Exception) as bare:  # noqa: PT011 - each kind has its own
        step()
    with pytest.raises(bare.type) as raised, ampinspect.watch(model, on_failure="raise") as watcher:
        step()
    assert str(raised.value) == str(bare.value) and raised.value.__context__ is None
    assert [found.cause for found in watcher.failures] == [cause] * bool(cause)
    for found in both(watcher, build()) if cause else ():
        assert found.raised.startswith(bare.typename) and found.fp32_fixes and (found.module == "1") == loud
        assert json.loads(json.dumps(found.to_dict()))["raised"] == found.raised


def test_a_wrong_shape_is_not_put_down_to_a_nan_that_happens_to_be_there():
    model = loud_model()
    with pytest.raises(RuntimeError, match="shapes"), ampinspect.watch(model) as watcher, half():
        (y := model(batch(loud=True))) @ y
    assert (watcher.diagnosis.module, watcher.diagnosis.raised) == ("1", None)


def test_infinite_optimizer_state():
    model = nn.Linear(8, 1).half()
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
    with ampinspect.watch(model, optimizer) as watcher:
        (model(torch.full((1, 8), 2e4).half() / 1).float().sum()).backward()
        optimizer.step()
    assert model.weight.isfinite().all() and "exp_avg_sq for weight" in str(watcher.diagnosis)


@pytest.mark.parametrize(("factor", "unscaled"), [(0.25, False), (2, False), (1024, False), (8, True), (1024, True)])
def test_a_factor_is_a_loss_scale_if_the_gradients_are_divided_by_it(factor, unscaled):
    model, losses = nn.Linear(8, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with ampinspect.watch(model, optimizer) as watcher:
        for _ in range(3):
            optimizer.zero_grad()
            with half():
                losses.append(square_loss(model, batch()) * factor)
            losses[-1].backward()
            for weight in model.parameters() if unscaled else ():
                weight.grad /= factor
            optimizer.step()
    scale = factor if unscaled else 1
    assert [(one.scale, one.loss) for one in watcher.history] == [(scale, loss.item() / scale) for loss in losses]


def test_inspect_goes_on_from_the_latest_failure_and_leaves_the_run_alone():
    def train(inspecting):
        torch.manual_seed(0)
        model = loud_model().insert(3, nn.Dropout(0.1))
        optimizer, scaler = tools(model)
        with ampinspect.watch(model, optimizer, scaler, max_captures=0) as watcher:
            for step in range(12):
                with half():
                    loss = square_loss(model, batch(loud=step == 6) * 1 if step != 2 else batch().fill_(math.nan))
                update(loss, optimizer, scaler)
                if inspecting and step == 9:
                    inspector = watcher.inspect()
                    assert named(inspector.diagnosis) == (6, "overflow", "1")
                    inspector.keep_fp32(*inspector.suggest_fix().modules)
                    assert not inspector.replay().failed and watcher.inspect().fp32_modules == []
        return model.state_dict(), [record.loss for record in watcher.history][-3:]

    assert_same(train(True), train(False))
    with pytest.raises(ampinspect.Error, match="No step has failed"):
        one_step(nn.Linear(8, 1), square_loss).inspect()


def test_a_failure_that_repeats_is_logged_only_when_more_is_known(caplog, tmp_path):
    model = loud_model()
    optimizer, scaler = tools(model)
    with ampinspect.watch(model, optimizer, scaler) as watcher:
        for _ in range(20):
            with half():
                loss = square_loss(model, batch(loud=True))
            update(loss, optimizer, scaler)
    assert len(watcher.failures) == len(list(tmp_path.glob("*/capture*"))) == 1
    seen, traced, replayed = caplog.messages
    assert "not known yet" in seen and "traced in step 2" in traced and "fine in fp32" in replayed


@pytest.mark.parametrize("asking", [False, True])
def test_two_forward_passes_and_then_their_backward_passes(asking):
    model = nn.Linear(8, 1)
    with ampinspect.watch(model) as watcher:
        losses = [model(batch()).sum(), (model(batch()) * 0).sqrt().sum()]
        assert not (asking and watcher.diagnosis)
        for loss in losses:
            loss.backward()
    assert named(watcher.diagnosis) == (1, "invalid_op", None)


@pytest.mark.parametrize("seed", [1.0, -1.0])
def test_backward_with_a_seed(seed):
    model = loud_model()
    with ampinspect.watch(model) as watcher, half():
        square_loss(model, batch(loud=True)).backward(torch.tensor(seed))
    assert named(watcher.diagnosis) == (0, "overflow", "1")


SKIPS = {
    "not itself": lambda loss: loss != loss,
    "a limit": lambda loss: not loss < 1e4,
    "numpy": lambda loss: np.isnan(loss.detach().numpy()),
}


@pytest.mark.parametrize("kind", SKIPS)
def test_any_test_by_which_a_loop_skips_its_loss(kind):
    model = nn.Linear(8, 1)
    with ampinspect.watch(model) as watcher:
        assert SKIPS[kind]((model(batch()) - 99).log().mean())
    assert (watcher.diagnosis.cause, watcher.diagnosis.op) == ("invalid_op", "log")


@pytest.mark.parametrize("factor", [lambda y: (y.abs() + 300).mul(300).sum(), lambda y: (y * 1e-9).abs().sum()])
def test_a_number_that_went_through_python_is_not_called_undefined(factor):
    def loss_fn(model, x):
        size = factor(y := model(x)).item()
        return (y.float() / size + size).sum()

    found = one_step(nn.Linear(8, 1), loss_fn).diagnosis
    assert (found.cause, found.fp32_fixes) == (None, None)


def test_a_nan_that_the_code_writes():
    def loss_fn(model, x):
        (y := model(x).clone())[0] = math.nan
        return y.sum()

    found = one_step(nn.Linear(8, 1), loss_fn).diagnosis
    assert found.cause == "invalid_op" and "math.nan" in found.path[0].source


def test_an_unrelated_exception_after_a_nan_was_logged():
    def step():
        logged = square_loss(model, batch(loud=True)).item()
        return {}[logged]

    model = loud_model()
    with pytest.raises(KeyError), ampinspect.watch(model) as watcher, half():
        step()
    assert [(found.module, found.raised) for found in watcher.failures] == [("1", None)]


def test_an_op_that_refuses_the_dtype_is_named_itself():
    model = nn.Linear(8, 4)
    with pytest.raises(RuntimeError), ampinspect.watch(model) as watcher:  # noqa: PT012
        with half():
            y = model(batch())
        y @ torch.ones(4, 1)
    assert (watcher.diagnosis.cause, watcher.diagnosis.op, watcher.diagnosis.module) == ("rounding", "mm", None)


def test_a_random_op_that_refuses_a_nan_which_fp32_has_too():
    model = nn.Linear(8, 4)
    with pytest.raises(RuntimeError), ampinspect.watch(model) as watcher:
        torch.multinomial((model(batch()) - 99).sqrt(), 1)
    assert watcher.diagnosis.op == "sqrt" and "probability tensor" in watcher.diagnosis.raised


def test_a_penalty_with_a_backward_pass_of_its_own():
    model = nn.Linear(8, 1)
    nn.init.zeros_(model.bias)
    with ampinspect.watch(model, torch.optim.SGD(model.parameters())) as watcher:
        square_loss(model, batch()).backward()
        model.bias.square().sum().sqrt().backward()
    assert [(found.phase, found.op) for found in both(watcher, nn.Linear(8, 1))] == [("backward", "sqrt")] * 2


def test_a_weight_outside_the_model_that_makes_every_step_skip():
    model, temperature = nn.Linear(8, 1), nn.Parameter(torch.zeros(()))
    optimizer, scaler = torch.optim.SGD([*model.parameters(), temperature]), torch.amp.GradScaler("cpu")
    with ampinspect.watch(model, optimizer, scaler) as watcher:
        for _ in range(40):
            with half():
                loss = square_loss(model, batch()) + temperature.sqrt()
            update(loss, optimizer, scaler)
    assert watcher.diagnosis.phase == "backward" and all(record.skipped for record in watcher.history)


@pytest.mark.parametrize("student", [torch.bfloat16, None])
def test_a_half_teacher_outside_autocast(student):
    def build():
        return dict(teacher=loud_model().half().requires_grad_(False), student=nn.Linear(8, 1))

    models, x = build(), batch(loud=True)
    with ampinspect.watch(models) as watcher:
        with torch.no_grad():
            target = models["teacher"](x.half())
        with torch.autocast("cpu", student, enabled=bool(student)):
            guess = models["student"](x)
        F.mse_loss(guess.float(), target.float()).backward()
    for found in (*both(watcher, build()), watcher.inspect().diagnosis):
        assert (found.cause, found.module, found.fp32_fixes) == ("overflow", "teacher.1", True)


def test_a_flag_that_is_set_for_the_first_call_only():
    class Switched(nn.Sequential):
        def __init__(self):
            super().__init__(*loud_model())
            self.gain = 1

        def forward(self, x):
            return super().forward(x * self.gain)

    def loss_fn(model, x):
        model.gain = 1000
        reference, model.gain = model(x), 1
        return (model(x) - reference).float().mean()

    assert [found.module for found in both(one_step(Switched(), loss_fn), Switched())] == ["1", "1"]


def test_without_a_replay_a_low_scale_that_works_is_no_failure():
    model = nn.Linear(1, 1)
    optimizer, scaler = tools(model, 65536.0)
    with ampinspect.watch(model, optimizer, scaler, replay=False) as watcher:
        for _ in range(20):
            with half():
                loss = model(torch.ones(1)).float().sum() * 12_000
            update(loss, optimizer, scaler)
    assert scaler.get_scale() == 4 and watcher.failures == []
