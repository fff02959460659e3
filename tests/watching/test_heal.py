"""`on_failure="heal"`, judged by a plain loop."""

import json
import math
from pathlib import Path

import loops
import plain_loop
import pytest
import torch
from helpers import CASES, Apply, assert_same, fp32_set, overflowing_job
from loops import half, loud_model, square_loss
from torch import nn
from usual_loop import train

import ampinspect
from ampinspect.watching import healing

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
CONFIG = Path("ampinspect-out/precision.json")


def healer(*parts):
    return ampinspect.watch(*parts, on_failure="heal")


@pytest.mark.parametrize("name", ["moe_gate_exp_overflow", "attention_logit_creep", "rsqrt_backward_overflow"])
def test_a_dying_run_goes_on_and_its_config_serves_the_next(name, caplog):
    steps = 2 * CASES[name].STEPS
    outcome = plain_loop.train(CASES[name], steps=steps, around=healer, keep_going=True)
    assert len(outcome.losses) == steps and sum(not math.isfinite(loss) for loss in outcome.losses) <= 3
    assert not all(outcome.skipped[-3:]) and outcome.failure is None and "has healed step" in caplog.text
    assert not plain_loop.train(CASES[name], patch=lambda model: ampinspect.apply(model, CONFIG)).failure


@pytest.mark.parametrize("name", ["silent_clip_in_batch", "dice_sum_overflow", "healthy_scaler_warmup"])
def test_a_run_that_no_module_heals_is_left_as_it_was(name, caplog):
    healed = plain_loop.train(CASES[name], around=healer, keep_going=True)
    assert repr(healed) == repr(plain_loop.train(CASES[name], keep_going=True)) and not CONFIG.exists()
    assert caplog.text.count("leaves the run as it is") == bool(CASES[name].EXPECT)


def test_without_a_scaler_the_failed_step_is_dropped_and_its_statistics_too():
    job = overflowing_job()
    job["model"].insert(1, nn.BatchNorm1d(8))
    watcher, (weights, *_) = train(job, healer, steps=8, scaled=False)
    assert all(values.isfinite().all() for values in weights.values()) and len(watcher.failures) == 1
    assert list(fp32_set(job["model"])) == list(json.loads(CONFIG.read_text())["modules"]) == ["0"]
    assert "Healed: 0 runs in fp32 since step 2." in str(watcher)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model_takes_the_patch():
    job = overflowing_job()
    call = torch.compile(job["model"], backend="aot_eager")
    watcher, _ = train(job, lambda *_: ampinspect.watch(on_failure="heal"), steps=8, call=call)
    assert [record.step for record in watcher.history if not math.isfinite(record.loss)] == [2]


def test_an_optimizer_that_takes_a_closure_is_not_stepped_on_the_failed_gradients():
    def closure():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            (loss := job["loss_fn"](job["model"], batch)).backward()
        return loss

    optimizer = (job := overflowing_job())["optimizer"]
    with healer(job["model"], optimizer) as watcher:
        for batch in job["batches"] * 2:  # noqa: B007 - the closure reads it
            optimizer.step(closure)
    assert len(watcher.failures) == 1 and all(weight.isfinite().all() for weight in job["model"].parameters())


def test_a_model_whose_random_mask_decides_its_shapes():
    def loss_fn(model, batch):
        logits = model(batch[0].repeat(20, 1)).float()
        return nn.functional.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))

    job = overflowing_job(loss_fn=loss_fn)
    job["model"].append(Apply(lambda x: x[torch.rand(len(x)) < 0.5]))
    train(job, healer)
    assert list(fp32_set(job["model"])) == ["0"]


def test_the_search_leaves_the_random_numbers_alone():
    healed, watched = (train(overflowing_job(), around, steps=3)[1] for around in (healer, ampinspect.watch))
    assert_same(healed, watched)


def test_it_gives_up_after_a_bounded_number_of_searches(monkeypatch, caplog):
    def loss_fn(model, batch):
        loud[:] = [loud[0] + 1]
        return model(batch[0]).float().mean()

    monkeypatch.setattr(healing, "MOST_SEARCHES", 2)
    loud, job = [-1], overflowing_job(loss_fn=loss_fn, init_scale=1.0)
    products = (Apply(lambda x, n=n: (x.abs() + 300 * (loud[0] == n)).mul(300).softmax(-1)) for n in range(4))
    job["model"] = nn.Sequential(*(part for product in products for part in (nn.Linear(4, 4), product)))
    job["optimizer"], job["batches"] = torch.optim.SGD(job["model"].parameters(), 0), job["batches"][:1]
    train(job, healer)
    assert list(fp32_set(job["model"])) == ["1", "3"] and "already searched 2 times" in caplog.text
    assert [path.name for path in CONFIG.parent.glob("precision*")] == [CONFIG.name]


def test_healing_needs_replays():
    with pytest.raises(ampinspect.Error, match="replay=False"):
        ampinspect.watch(nn.Linear(1, 1), on_failure="heal", replay=False)


def test_a_run_heals_although_a_kernel_refuses_fp32():
    def attention(x):
        if x.dtype == torch.float32:
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
        return x

    job = overflowing_job()
    job["model"].append(Apply(attention))
    with healer(job["model"]) as watcher:
        for batch in job["batches"][:3]:
            with torch.autocast("cpu", torch.float16):
                loss = job["loss_fn"](job["model"], batch)
            loss.backward()
    assert watcher.diagnosis.fp32_fixes is None and "Healed: 0" in str(watcher)


def train_by_hand(model, *batches):
    for x in batches:
        model.zero_grad()
        with half():
            square_loss(model, x).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 1e-3 * weight.grad


def test_a_loop_that_updates_by_hand_is_healed():
    torch.manual_seed(0)
    model = loud_model()
    with healer() as watcher:
        train_by_hand(model, loops.batch(), loops.batch(loud=True), loops.batch(loud=True))
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert "Healed: 1 runs in fp32 since step 1." in str(watcher)


def test_a_patched_model_that_holds_nan_is_not_called_healed():
    torch.manual_seed(0)
    model = loud_model()
    with healer(model, torch.optim.SGD(model.parameters())) as watcher:  # the loop goes round this optimizer
        train_by_hand(model, loops.batch(loud=True))
        assert "Not healed: 1 runs in fp32" in str(watcher)
    assert "Healed" not in str(watcher) and "NaN or inf in 0.weight" in str(watcher)


def test_the_healed_step_moves_no_weight_and_leaves_gradients_to_read():
    torch.manual_seed(0)
    model = loud_model()
    optimizer = torch.optim.AdamW(model.parameters())
    with healer():
        for x in (loops.batch(), loops.batch(loud=True)):
            before = model[0].weight.clone()
            optimizer.zero_grad()
            with half():
                square_loss(model, x).backward()
            optimizer.step()
    assert model[0].weight.equal(before)
    assert all(weight.grad.norm() == 0 for weight in model.parameters())
