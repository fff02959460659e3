"""Each misuse is reported once, with its line, and the sound loops that look like it are not."""

import contextlib
import linecache
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import ampinspect

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def findings_of(loop, **options):
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        optimizer = torch.optim.SGD(model.parameters(), options.get("lr", 0.01))
        loop(model, optimizer, torch.randn(12, 32, 8))
        return [weight.tolist() for weight in model.parameters()]

    with ampinspect.watch() as watcher:
        watched = run()
    assert watched == run() and not watcher.failures
    return [one for one in watcher.findings if one.kind == "misuse"]


def assert_reported(loop, words, **options):
    (found,) = findings_of(loop, **options)
    assert words in found.message and "# guilty" in linecache.getline(found.file, found.line)


def loss_of(model, x, dtype=torch.float16):
    with torch.autocast("cpu", dtype):
        return nn.functional.mse_loss(model(x), x[:, :1])


def scaled(update, accumulate=1):
    def loop(model, optimizer, batches):
        scaler = torch.amp.GradScaler("cpu", 2048.0)
        for parts in batches.split(accumulate):
            optimizer.zero_grad()
            for x in parts:
                scaler.scale(loss_of(model, x)).backward()
            update(list(model.parameters()), optimizer, scaler)

    return loop


def step(optimizer, scaler):
    scaler.step(optimizer)
    scaler.update()


def clips_first(weights, optimizer, scaler):
    clip_grad_norm_(weights, 1.0)  # guilty
    step(optimizer, scaler)


def clips_and_then_unscales(weights, optimizer, scaler):
    clip_grad_value_(weights, 0.5)  # guilty
    scaler.unscale_(optimizer)
    step(optimizer, scaler)


def divides_twice(weights, optimizer, scaler):
    for weight in weights:
        weight.grad.data /= scaler.get_scale()  # guilty
    step(optimizer, scaler)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("update", [clips_first, clips_and_then_unscales, divides_twice])
def test_gradients_that_shrink_before_they_are_unscaled(update, accumulate):
    assert_reported(scaled(update, accumulate), "scaler.unscale_(optimizer)")


def test_an_update_from_scaled_gradients():
    def bypasses(weights, optimizer, scaler):
        optimizer.step()  # guilty

    assert_reported(scaled(bypasses), "2,048 times too large", lr=1e-6)


def unscales_first(weights, optimizer, scaler):
    scaler.unscale_(optimizer)
    clip_grad_norm_(weights, 1e-4)
    step(optimizer, scaler)


def scales_its_threshold(weights, optimizer, scaler):
    clip_grad_norm_(weights, 0.01 * scaler.get_scale())
    step(optimizer, scaler)


def only_measures(weights, optimizer, scaler):
    clip_grad_norm_(weights, torch.inf)
    step(optimizer, scaler)


def unscales_and_steps_directly(weights, optimizer, scaler):
    scaler.unscale_(optimizer)
    optimizer.step()
    scaler.update()


def divides_by_hand(weights, optimizer, scaler):
    for weight in weights:
        weight.grad /= scaler.get_scale()
    optimizer.step()


@pytest.mark.parametrize(
    "update", [unscales_first, scales_its_threshold, only_measures, unscales_and_steps_directly, divides_by_hand]
)
def test_sound_uses_of_the_scaler(update):
    assert not findings_of(scaled(update))


def test_a_fused_optimizer_may_take_scaled_gradients():
    def loop(model, _, batches):
        scaled(lambda _, *tools: step(*tools))(model, torch.optim.Adam(model.parameters(), fused=True), batches)

    assert not findings_of(loop)


def under_one_block(after_step=lambda: None, **options):
    def loop(model, optimizer, batches):
        with torch.autocast("cpu", torch.bfloat16, **options):  # guilty
            for x in batches:
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
                after_step()

    return loop


def test_a_cache_that_serves_old_weights():
    assert_reported(under_one_block(), "cache")


def a_block_for_each_step(model, optimizer, batches):
    for x in batches:
        with torch.autocast("cpu", torch.bfloat16):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()


@pytest.mark.parametrize(
    "loop", [under_one_block(cache_enabled=False), under_one_block(torch.clear_autocast_cache), a_block_for_each_step]
)
def test_sound_updates_inside_autocast(loop):
    assert not findings_of(loop)


def unscaled(weight, dtype=torch.float16, prepare=contextlib.nullcontext):
    def loop(model, optimizer, batches):
        prepare(model)
        for x in batches:
            optimizer.zero_grad()
            (loss_of(model, x, dtype) * weight).backward()  # guilty
            optimizer.step()

    return loop


@pytest.mark.parametrize("weight", [3e-6, 1e-10])
def test_fp16_gradients_that_underflow_with_no_scaler(weight):
    assert_reported(unscaled(weight), "GradScaler")


def with_a_dead_head(model):
    nn.init.zeros_(model[2].weight).requires_grad_(False)


@pytest.mark.parametrize(
    "loop", [unscaled(1), unscaled(0), unscaled(1e-10, torch.bfloat16), unscaled(1, prepare=with_a_dead_head)]
)
def test_sound_runs_with_no_scaler(loop):
    assert not findings_of(loop)


def in_pure_fp16(update, target, kind=torch.optim.SGD):
    def loop(model, _, batches):
        optimizer = kind(model.half().parameters(), 1e-3)
        for x in batches.half():
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x).float(), torch.full((32, 1), target)).backward()
            update(list(model.parameters()), optimizer)

    return loop


def clips_in_fp16(weights, optimizer):
    clip_grad_norm_(weights, 1.0)
    optimizer.step()  # guilty


def only_steps(_, optimizer):
    optimizer.step()  # guilty


class Clipping(torch.optim.Optimizer):
    dtype = torch.float16

    def __init__(self, weights, lr):
        super().__init__(weights, dict(lr=lr))

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        norm = sum(weight.grad.to(self.dtype).square().sum() for weight in group["params"]).sqrt()
        for weight in group["params"]:
            weight.sub_(weight.grad.div_(norm), alpha=10 * group["lr"])
            weight.grad.zero_()


class ClippingInFp32(Clipping):
    dtype = torch.float32


def test_a_norm_that_overflows_fp16_wipes_the_gradients():
    with_decay = partial(torch.optim.SGD, weight_decay=10.0)  # so the weights move all the same
    assert_reported(in_pure_fp16(clips_in_fp16, 30_000.0, with_decay), "That norm overflows fp16")
    assert_reported(in_pure_fp16(only_steps, 300.0, Clipping), "That norm's square overflows fp16")


def test_large_fp16_gradients_that_are_clipped_soundly_are_not_reported():
    assert not findings_of(in_pure_fp16(clips_in_fp16, 300.0))
    assert not findings_of(in_pure_fp16(only_steps, 300.0, ClippingInFp32))
