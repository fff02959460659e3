"""`watch` on loops that know nothing of it."""

import copy
import functools
import gc
import logging
import pickle

import plain_loop
import pytest
import torch
from helpers import CASES, Apply, assert_same, classify, healthy_job, overflowing_job
from torch import nn
from usual_loop import train

import ampinspect
from ampinspect import Inspector


def watched_case(name, out, **options):
    watchers = []

    def around(*parts):
        watchers.append(ampinspect.watch(*parts, out=out, **options))
        return watchers[0]

    return plain_loop.train(CASES[name], around=around), watchers[0]


@pytest.fixture
def watch(tmp_path):
    return functools.partial(ampinspect.watch, out=tmp_path / "out")


def evaluate(model):
    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        model.eval()(torch.full((2, 4), 3.0))
    model(torch.ones(2, 4))  # with gradients on, and never differentiated
    model.train()


def fused(job):
    return job | dict(optimizer=torch.optim.Adam(job["model"].parameters(), fused=True))


@pytest.mark.parametrize("given", [3, 2, 1], ids=["scaler", "optimizer", "model alone"])
@pytest.mark.parametrize(
    ("change", "options"),
    [(dict, {}), (dict, dict(micro=2, steps=2)), (dict, dict(clip=0.1)), (fused, {}), (dict, dict(between=evaluate))],
    ids=["plain", "accumulation", "clipping", "fused", "evaluation"],
)
def test_any_loop_is_unchanged_and_its_fault_found(watch, given, change, options):
    watcher, state = train(change(overflowing_job()), lambda *parts: watch(*parts[:given]), **options)
    assert_same(state, train(change(overflowing_job()), **options)[1])
    found = watcher.diagnosis
    assert (found.module, found.cause, found.samples, found.fp32_fixes) == ("0", "overflow", (4,), True)
    assert found.step == (1 if "micro" in options and given > 1 else 2)
    assert [record.failed for record in watcher.history].count(True) == 1


@pytest.mark.parametrize("given", [3, 2, 1], ids=["scaler", "optimizer", "model alone"])
@pytest.mark.parametrize("change", [dict, fused], ids=["plain", "fused"])
def test_back_off_is_no_failure(watch, given, change, caplog):
    watcher, _ = train(change(healthy_job(init_scale=2.0**24)), lambda *parts: watch(*parts[:given]), steps=14)
    scales = [record.scale for record in watcher.history]
    assert watcher.diagnosis is None and not caplog.records
    assert scales[:3] == [2**24, 2**23, 2**22] and len(scales) == 14 and not watcher.history[-1].skipped


def test_bf16_without_a_scaler(watch):
    job = healthy_job()
    job["batches"][2][0][1, 0] = torch.nan
    watcher, _ = train(job, watch, dtype=torch.bfloat16, scaled=False)
    assert (watcher.diagnosis.step, watcher.diagnosis.cause, watcher.diagnosis.samples) == (2, "bad_input", (1,))


def test_fp16_gradients_that_overflow_with_no_scaler_to_skip_them(watch):
    job = healthy_job(loss_fn=lambda model, batch: model(batch[0]).float().sum() * 30_001)
    watcher, _ = train(job, watch, scaled=False, steps=1)
    assert (watcher.diagnosis.phase, watcher.diagnosis.cause, watcher.diagnosis.module) == ("backward", "overflow", "4")


class Chain(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("how", ["given the wrapper", "given the model", "in place"])
def test_a_compiled_model(watch, how):
    def run(watched):
        torch.compiler.reset()
        job = overflowing_job()
        job["model"].__class__ = Chain  # torch compiles none of its own classes in place
        compiled = torch.compile(job["model"], backend="aot_eager", fullgraph=True)
        if how == "in place":
            (compiled := job["model"]).compile(backend="aot_eager", fullgraph=True)
        given = job["model"] if how == "given the model" else compiled
        return train(job, (lambda _, *parts: watch(given, *parts)) if watched else None, call=compiled)

    watcher, state = run(watched=True)
    assert_same(state, run(watched=False)[1])
    assert (watcher.diagnosis.step, watcher.diagnosis.module) == (2, "0")


def test_parts_of_the_model_called_one_after_another(watch):
    job = overflowing_job(loss_fn=lambda model, batch: model[3](model[1](model[0](batch[0])) + 1).float().mean())
    watcher, _ = train(job, watch)
    assert (watcher.diagnosis.module, watcher.diagnosis.fp32_fixes) == ("0", True)


def test_an_output_that_is_changed_in_place_or_masked(watch):
    def loss_fn(model, batch):
        return nn.functional.cross_entropy(model(batch[0][None]).div_(2)[0].float(), batch[1] % 2)

    job = overflowing_job(loss_fn=loss_fn, init_scale=2.0**20)
    job["model"].append(Apply(lambda x: x.masked_fill(torch.tensor([False, False, True]), -torch.inf)))
    diagnosis = train(job, watch)[0].diagnosis
    assert (diagnosis.step, diagnosis.module, diagnosis.fp32_fixes) == (2, "0", True)


def test_a_nan_from_the_loss_code_is_named_the_first_time(watch):
    def loss_fn(model, batch):
        total = model(batch[0]).abs() + 300
        return (total * total).float().mean()

    watcher, state = train(healthy_job(loss_fn=loss_fn), watch, steps=1)
    assert_same(state, train(healthy_job(loss_fn=loss_fn), steps=1)[1])
    again = Inspector.from_capture(watcher.capture, healthy_job()["model"]).diagnosis
    given = Inspector.from_capture(watcher.capture, healthy_job()["model"], lambda model, x: loss_fn(model, [x]))
    for found in (watcher.diagnosis, again, given.diagnosis):
        assert (found.cause, found.module, found.op, found.fp32_fixes) == ("overflow", None, "mul", True)
        assert "with .float() in `return (total * total)" in found.advice


@pytest.mark.parametrize("reaction", ["break", "continue"])
def test_a_loop_that_checks_its_loss_before_backward(watch, reaction):
    job = overflowing_job()
    with watch(job["model"], job["optimizer"]) as watcher:
        for batch in job["batches"]:
            with torch.autocast("cpu", torch.float16):
                loss = classify(job["model"], batch)
            if loss.isfinite():
                loss.backward()
                job["optimizer"].step()
            elif reaction == "break":
                break
    assert (watcher.diagnosis.step, watcher.diagnosis.module) == (2, "0")


def test_raise(watch):
    job = overflowing_job()
    with pytest.raises(ampinspect.TrainingFailure, match="overflow in 0") as raised:
        train(job, functools.partial(watch, on_failure="raise"))
    assert raised.value.capture.is_file() and isinstance(raised.value, ampinspect.Error)
    assert pickle.loads(pickle.dumps(raised.value)).diagnosis.step == 2
    assert all(weight.isfinite().all() for weight in job["model"].parameters())


@pytest.mark.parametrize("name", ["wav2vec_conv_drift", "attention_logit_creep"])
def test_it_warns_once_before_the_failure(name, tmp_path, caplog):
    _, watcher = watched_case(name, tmp_path)
    kinds = [warning.kind for warning in watcher.warnings]
    assert "low_headroom" in kinds and all(warning.step < watcher.diagnosis.step for warning in watcher.warnings)
    assert CASES[name].EXPECT["module"] in [warning.module for warning in watcher.warnings]
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * len(kinds) + [logging.ERROR] * 2


@pytest.mark.parametrize(
    "broken",
    [
        "capture.files._writable",
        "diagnose.examine.explain",
        "watching.recorder.gradient_norm",
        "watching.sampler._without_masks",
    ],
)
def test_a_fault_of_ours_is_reported_and_alters_nothing(watch, broken, monkeypatch, caplog):
    def fail(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(f"ampinspect.{broken}", fail)
    watcher, state = train(overflowing_job(), watch)
    assert_same(state, train(overflowing_job())[1])
    assert "No space left on device" in caplog.text
    if "capture" in broken:
        assert (watcher.diagnosis.module, watcher.capture) == ("0", None)


def test_a_replay_that_differs_is_reported(watch):
    factors = iter([1, 1, torch.nan])
    job = healthy_job()
    job["model"].append(Apply(lambda x: x * next(factors, 1)))
    diagnosis = train(job, watch)[0].diagnosis
    assert (diagnosis.step, diagnosis.cause) == (2, None) and "the replay did not show it" in str(diagnosis)


def test_nothing_is_left_behind_or_follows_a_copy(watch):
    job = healthy_job()
    job["model"].append(nn.GRU(3, 3))
    scaler, backward = torch.amp.GradScaler("cpu"), torch.autograd.backward
    before = [set(vars(thing)) for thing in (*job["model"].modules(), scaler)]
    first = watch(job["model"], job["optimizer"], scaler)
    other = watch(healthy_job()["model"])
    second = watch(job["model"], job["optimizer"], scaler)  # the cell is run again
    copied, _ = pickle.loads(pickle.dumps(copy.deepcopy((job["model"], scaler))))
    copied(torch.full((2, 4), torch.nan))[0].sum().backward()
    other.close()
    second.close()
    assert first.history == second.history == [] and torch.autograd.backward is backward
    assert before == [set(vars(thing)) for thing in (*job["model"].modules(), scaler)]


def test_an_inspector_on_a_watched_model_is_not_taken_for_training(watch):
    job = overflowing_job()
    with watch(job["model"], job["optimizer"]) as watcher:
        assert Inspector(**job).run(4).module == "0"
    assert (watcher.history, watcher.diagnosis) == ([], None)


def test_no_batch_is_kept_alive(watch):
    def batches_alive():
        gc.collect()
        return sum(type(thing) is torch.Tensor and thing.shape == (6, 4) for thing in gc.get_objects())

    job, counts = healthy_job(), []
    before = batches_alive()
    watcher, _ = train(job, watch, steps=6, between=lambda _: counts.append(batches_alive() - before))
    assert len(watcher.history) == 6 and max(counts) == 1  # the latest, whose graph the loop's `loss` still holds


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(model="net"), "torch.nn.Module"),
        (dict(optimizer=3), "optimizer must be"),
        (dict(on_failure="stop"), "on_failure"),
        (dict(max_captures=-1), "max_captures"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ampinspect.Error, match=message):
        ampinspect.watch(**dict(model=nn.Linear(1, 1)) | arguments)


@pytest.mark.parametrize("sign", [1, -1])
def test_half_weights_that_turn_infinite_either_way_but_not_a_mask(sign, tmp_path):
    model = nn.Linear(1, 1, bias=False).half()
    model.mask = nn.Parameter(torch.tensor([0, -torch.inf]).half())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-7, momentum=0.9)
    with ampinspect.watch(model, optimizer, out=tmp_path) as watcher:
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.tensor([sign * 2e4]).half()).float().sum().backward()
            optimizer.step()
    assert (watcher.diagnosis.step, watcher.diagnosis.phase) == (3, "optimizer")
    assert "in weight" in str(watcher.diagnosis) and "mask" not in str(watcher.diagnosis)


def test_a_loop_that_goes_round_its_scaler_is_told_so(tmp_path):
    job, scaler = healthy_job(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    with ampinspect.watch(job["model"], job["optimizer"], scaler, out=tmp_path) as watcher:
        with torch.autocast("cpu", torch.float16):
            loss = classify(job["model"], job["batches"][0])
        scaler.scale(loss).backward()
        job["optimizer"].step()
    assert watcher.diagnosis.phase == "backward" and "scaler.step(optimizer)" in watcher.diagnosis.advice


def test_loss_code_that_cannot_be_taped_gets_no_cause_and_no_all_clear(tmp_path):
    job = healthy_job()
    with ampinspect.watch(job["model"], job["optimizer"], out=tmp_path) as watcher:
        torch.ops.aten.log(-job["model"](job["batches"][0][0]).abs()).sum().backward()
    assert watcher.diagnosis.cause is None and "loss code that cannot be replayed" in str(watcher.diagnosis)
    fix = Inspector.from_capture(watcher.capture, healthy_job()["model"]).suggest_fix()
    assert (fix.modules, fix.verified_steps) == ((), 0) and "loss_fn" in fix.advice


def test_a_diverging_run_is_told_so(tmp_path):
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=100)
    with ampinspect.watch(model, optimizer, out=tmp_path) as watcher:
        for _ in range(30):
            optimizer.zero_grad()
            model(torch.ones(1)).square().sum().backward()
            optimizer.step()
    assert "The loss had risen" in str(watcher.diagnosis) and "Upcast" not in watcher.diagnosis.advice


def test_an_input_that_cannot_be_looked_into_does_not_break_a_call_without_gradients(watch):
    class Unlisted(dict):
        def items(self):
            raise NotImplementedError

    class Model(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"])

    with watch(model := Model(2, 3)), torch.no_grad():
        assert model(Unlisted(x=torch.ones(2))).shape == (3,)
