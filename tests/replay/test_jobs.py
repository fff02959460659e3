"""Several models, several optimizers and gradient accumulation, each against a loop written by hand."""

import contextlib
import functools
import math

import plain_loop
import pytest
import torch
import torch.nn.functional as F
from gans import gan, gan_state
from helpers import assert_same, classify, healthy_job, losses, overflowing_job, state_of
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from usual_loop import train

import ampinspect
from ampinspect import Inspector


def train_gan(job, steps, around=None, scaled=True, generator_every=1):
    """The loop of torch's own example, with clipping and schedules if the job has them."""
    scaler, history = torch.amp.GradScaler("cpu", init_scale=job["init_scale"], enabled=scaled), []
    schedulers = {scheduler.optimizer: scheduler for scheduler in job.get("lr_scheduler", [])}
    watching = around(job["model"], job["optimizer"], scaler) if around else contextlib.nullcontext()
    with plain_loop.cuda_op_lists(), watching as watcher:
        for step in range(steps):
            pairs, total, scale = job["loss_fn"](job["model"], job["batches"][step % 8]), 0, scaler.get_scale()
            for _ in range(1 if (step + 1) % generator_every else 2):
                with torch.autocast("cpu", torch.float16):
                    loss, optimizer = next(pairs)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                weights = optimizer.param_groups[0]["params"]
                finite = all(weight.grad.isfinite().all() for weight in weights)
                if "clip_norm" in job:
                    nn.utils.clip_grad_norm_(weights, job["clip_norm"])
                scaler.step(optimizer)
                if finite and optimizer in schedulers:
                    schedulers[optimizer].step()
                total += loss.item()
            scaler.update()
            history.append((total, scale, scaler.get_scale() < scale))
    return history, watcher


@pytest.mark.parametrize("init_scale", [128.0, 2.0**21], ids=["steady", "backing off"])
def test_a_gan_trains_bit_for_bit_as_its_own_loop(init_scale):
    def build():
        job = gan(init_scale=init_scale, clip_norm=0.5)
        return job | dict(lr_scheduler=[torch.optim.lr_scheduler.StepLR(one, 2, 0.5) for one in job["optimizer"]])

    expected, _ = train_gan(plain := build(), 12)
    plain_state = gan_state(plain)
    inspector = Inspector(**(job := build()))
    for _ in range(12):
        inspector.step(), inspector.headroom(), inspector.replay()
    assert [(record.loss, record.scale, record.skipped) for record in inspector.history] == expected
    assert_same(gan_state(job), plain_state)
    assert any(skipped for *_, skipped in expected) == (init_scale > 128) and not inspector.diagnosis
    assert "unrestored_state" not in [warning.kind for warning in inspector.warnings]


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master", "fp16-true"])
@pytest.mark.parametrize("form", ["precision.json", "fix.py"])
def test_a_gan_from_its_failure_to_an_exported_fix(precision, form, tmp_path):
    healthy = gan(4, precision=precision)
    Inspector(**healthy).run(4)
    expected = gan_state(healthy)
    with Inspector(**(job := gan(4, precision=precision))) as inspector:
        found = inspector.run(8)
        assert (found.step, found.module, found.cause, found.fp32_fixes) == (4, "g.1", "overflow", True)
        assert_same(gan_state(job), expected)
        inspector.keep_fp32(*inspector.suggest_fix(4).modules)
        assert "g.1" in inspector.fp32_modules and inspector.run(8) is None
        path = inspector.export(tmp_path / form)
    fresh, namespace = gan(4), {}
    if form == "fix.py":
        exec(path.read_text(), namespace)
    assert namespace.get("apply", functools.partial(ampinspect.apply, path=path))(fresh["model"]) is fresh["model"]
    assert all(math.isfinite(loss) for loss, *_ in train_gan(fresh, 8)[0])


def test_a_failure_after_the_first_update_rolls_that_update_back_too():
    job = gan()

    def loss_fn(models, x):
        yield models["d"](x[:, :2]).float().square().mean(), job["optimizer"][0]
        yield models["d"](models["g"](1000 * x)).float().mean(), job["optimizer"][1]

    before = gan_state(job)
    found = Inspector(**job | dict(loss_fn=loss_fn)).run(1)
    assert_same(gan_state(job), before)
    alone = Inspector(gan()["model"]["g"], job["batches"], lambda g, x: g(1000 * x).float().mean()).run(1)
    assert found.module == "g.1" and found.magnitude == pytest.approx(alone.magnitude)


def test_an_update_that_spoils_a_weight_in_mid_step_is_blamed():
    job = gan(precision="fp16-true")
    job["optimizer"][0].param_groups[0]["eps"] = 1e-8
    job["model"]["d"][2].weight.data *= 1e-4
    found = Inspector(**job).run(3)
    assert (found.phase, found.module, found.fp32_fixes) == ("optimizer", "d.0", True) and "eps" in found.advice


def test_without_rewind_the_replays_of_a_gan_leave_no_trace():
    train_gan(plain := gan(init_scale=2.0**24), 10)
    expected = gan_state(plain)
    job = gan(init_scale=2.0**24)
    assert Inspector(**job, rewind=False).run(10) is None
    assert_same(gan_state(job), expected)


def test_distillation_with_one_loss_and_two_optimizers():
    def build():
        torch.manual_seed(0)
        models = dict(
            train=healthy_job()["model"], values=nn.Linear(4, 3).requires_grad_(False)
        )  # no ModuleDict's keys
        halves = [models["train"][:2].parameters(), models["train"][2:].parameters()]
        optimizers = [torch.optim.SGD(halves[0], 0.1, 0.9), torch.optim.Adam(halves[1])]
        return models, [torch.randn(6, 4) for _ in range(6)], optimizers

    def loss_fn(models, x):
        return F.mse_loss(models["train"](x), models["values"](x))

    (models, batches, optimizers), scaler = build(), torch.amp.GradScaler("cpu", init_scale=64)
    with plain_loop.cuda_op_lists():
        for x in batches:
            models["train"].zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_fn(models, x)
            scaler.scale(loss).backward()
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(models["train"].parameters(), 0.1)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
    expected = models["train"].state_dict()
    models, batches, optimizers = build()
    inspector = Inspector(models, batches, loss_fn, optimizers, init_scale=64, clip_norm=0.1)
    assert inspector.run(6) is None and {"train.0", "values"} <= {row.module for row in inspector.headroom()}
    assert_same(models["train"].state_dict(), expected)
    inspector.keep_fp32("")
    assert inspector.fp32_modules == ["train", "values"] and "train, values" in repr(inspector)


@pytest.mark.parametrize("init_scale", [256.0, 2.0**21], ids=["steady", "backing off"])
def test_accumulation_matches_a_plain_loop_on_a_shuffled_loader(init_scale):
    def build():
        job = healthy_job(init_scale=init_scale)
        data = TensorDataset(*map(torch.cat, zip(*job["batches"], strict=True)))
        return job | dict(batches=DataLoader(data, 5, shuffle=True))  # 4 batches, so epochs end in mid-step

    plain, scaler, expected = build(), torch.amp.GradScaler("cpu", init_scale=init_scale), []
    stream = (batch for _ in range(9) for batch in plain["batches"])
    with plain_loop.cuda_op_lists():
        for _ in range(8):
            plain["optimizer"].zero_grad()
            expected.append(0)
            for _, batch in zip(range(3), stream, strict=False):
                with torch.autocast("cpu", torch.float16):
                    loss = classify(plain["model"], batch) / 3
                scaler.scale(loss).backward()
                expected[-1] += loss.item()
            scaler.step(plain["optimizer"])
            scaler.update()
    plain_state = state_of(plain)
    inspector = Inspector(**(job := build()), accumulate=3)
    for _ in range(4):
        inspector.run(2), inspector.compare(2)
        assert inspector.replay().loss == inspector.history[-1].loss
    assert losses(inspector) == pytest.approx(expected)
    assert_same(state_of(job), plain_state)


def test_a_failure_in_an_accumulated_step_names_its_batch_and_sample():
    inspector = Inspector(**overflowing_job(), accumulate=4)
    found = inspector.run(3)
    assert (found.step, found.module, found.samples) == (0, "0", (4,)) and "batch 3 of the step" in str(found)
    assert found.magnitude == Inspector(**overflowing_job(optimizer=None)).run(3).magnitude
    inspector.keep_fp32(*inspector.suggest_fix(2).modules)
    assert inspector.fp32_modules == ["0"] and inspector.run(3) is None


def test_an_accumulating_gan_equals_one_on_joined_batches():
    split, joined = gan(precision="fp32"), gan(precision="fp32")
    joined["batches"] = list(torch.cat(joined["batches"]).split(8))
    for job, accumulate in ((split, 2), (joined, 1)):
        job["model"]["g"].eval()
        job["optimizer"][0].param_groups[0]["lr"] = 0  # or the second batch would see a newer discriminator
        Inspector(**job, accumulate=accumulate).run(3)
    for name in ("exp_avg", "step"):
        moments = [[s[name] for o in job["optimizer"] for s in o.state.values()] for job in (split, joined)]
        torch.testing.assert_close(*moments, atol=1e-5, rtol=1e-3)


def test_an_iterator_that_ends_in_mid_step_trains_on_none_of_that_step():
    job = healthy_job()
    inspector = Inspector(**job | dict(batches=iter(job["batches"])), accumulate=2)
    inspector.step()
    before = state_of(job)
    with pytest.raises(ampinspect.Error, match="ran out after 1 step"):
        inspector.step()
    assert_same(state_of(job), before)
    assert inspector.headroom() and inspector.replay() == inspector.history[-1]


def test_a_checkpoint_of_several_models_and_optimizers(tmp_path):
    Inspector(**(trained := gan())).run(3)
    saved = {name: model.state_dict() for name, model in trained["model"].items()} | {"step": 3}
    torch.save(saved | {"optimizers": [one.state_dict() for one in trained["optimizer"]]}, tmp_path / "all.pt")
    inspector = Inspector(**(job := gan()), checkpoint=tmp_path / "all.pt")
    assert inspector.restored == ("weights", "optimizer state", "step")
    assert_same([part[0] for part in gan_state(job)[1]], [part[0] for part in gan_state(trained)[1]])
    assert_same(gan_state(job)[0][0], gan_state(trained)[0][0])
    assert inspector.sweep([tmp_path / "all.pt"]).first_failing is None

    one = Inspector(**gan(), checkpoint=saved | {"optimizer": trained["optimizer"][0].state_dict()}).restored
    assert "1 optimizer, and the job has 2" in one.left_out["optimizer state"]


def twice(job):
    def loss_fn(models, x):
        for _ in range(2):
            yield models["d"](x[:, :2]).sum(), job["optimizer"][0]

    return dict(loss_fn=loss_fn, accumulate=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda job: dict(model={}), "not a dict"),
        (lambda job: dict(model=list(job["model"].values())), "For several, pass a dict"),
        (lambda job: dict(model=job["model"] | {"ema.g": nn.ReLU()}), "without dots"),
        (lambda job: dict(model=job["model"] | {"steps": 3}), "'steps': int"),
        (lambda job: dict(model=job["model"] | {"g": gan()["model"]["g"]}), r"optimizer\[1\] belongs to another"),
        (lambda job: dict(optimizer=job["optimizer"] * 2), "same one twice"),
        (lambda job: dict(optimizer=job["optimizer"][:1]), "Pass them all"),
        (lambda job: dict(optimizer=dict(zip("dg", job["optimizer"], strict=True))), "a list of them"),
        (lambda job: dict(loss_fn=None), "no loss of its own"),
        (lambda job: dict(loss_fn=lambda m, x: (m["g"](x).sum(), job["optimizer"][0])), "no gradient for the param"),
        (lambda job: dict(loss_fn=lambda m, x: (job["optimizer"][1], m["g"](x).sum())), "yield loss, optimizer"),
        (lambda job: dict(accumulate=0), "accumulate must be"),
        (lambda job: dict(accumulate=2.5), "accumulate must be"),
        (twice, "only once"),
    ],
)
def test_mistakes(changes, message):
    arguments = (job := gan()) | changes(job)
    before = gan_state(job)
    with pytest.raises(ampinspect.Error, match=message):
        Inspector(**arguments).step()
    assert_same(gan_state(job), before)


@pytest.mark.parametrize("given", [3, 2], ids=["scaler", "optimizers"])
def test_a_watched_gan(given, tmp_path):
    expected, _ = train_gan(plain := gan(4), 7)
    plain_state = gan_state(plain)
    history, watcher = train_gan(job := gan(4), 7, lambda *parts: ampinspect.watch(*parts[:given], out=tmp_path))
    assert repr(history) == repr(expected)
    assert_same(gan_state(job), plain_state)
    assert [(r.step, r.scale, r.skipped) for r in watcher.history] == [(n, *h[1:]) for n, h in enumerate(history)]
    assert watcher.history[0].loss == pytest.approx(history[0][0])
    for found in (watcher.diagnosis, Inspector.from_capture(watcher.capture, gan()["model"]).diagnosis):
        assert (found.step, found.module, found.cause) == (4, "g.1", "overflow")


@pytest.mark.parametrize("generator_every", [1, 3])
def test_a_watched_gan_that_backs_off_is_healthy_and_has_a_step_for_each_batch(generator_every, tmp_path):
    around = functools.partial(ampinspect.watch, out=tmp_path)
    history, watcher = train_gan(gan(init_scale=2.0**21), 12, around, generator_every=generator_every)
    assert watcher.diagnosis is None
    assert [(record.scale, record.skipped) for record in watcher.history] == [step[1:] for step in history]


def test_a_watched_optimizer_that_seldom_steps(tmp_path):
    model = healthy_job()["model"]
    often, seldom = (torch.optim.SGD(part.parameters(), 0.1) for part in (model[:2], model[2:]))
    with ampinspect.watch(model, [often, seldom], out=tmp_path) as watcher:
        for step in range(7):
            model(torch.randn(4, 4)).square().mean().backward()
            for optimizer in [often, seldom][: 1 + (step % 3 == 2)]:
                optimizer.step()
    assert [record.step for record in watcher.history] == list(range(7))


def test_a_loss_that_no_optimizer_uses_is_pointed_out(caplog):
    def loss_fn(models, x):
        yield models["d"](x[:, :2]).float().mean()
        yield from usual(models, x)

    usual = (job := gan())["loss_fn"]
    assert Inspector(**job | dict(loss_fn=loss_fn)).run(3) is None
    assert caplog.text.count("no weight is trained on it") == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_a_watched_teacher_that_overflows_is_blamed_and_not_the_loss(mode, tmp_path):
    def build():
        job, teacher = overflowing_job(), overflowing_job()["model"].requires_grad_(False)
        job["model"][0].weight.data /= 100
        return job | dict(model=dict(student=job["model"], teacher=teacher), loss_fn=distil)

    def distil(models, batch):
        with mode():
            targets = models["teacher"](batch[0])
        return F.mse_loss(models["student"](batch[0]), targets.clone())

    job = build()
    watcher, _ = train(
        job | dict(model=nn.ModuleDict(job["model"])),
        lambda _, *others: ampinspect.watch(job["model"], *others, out=tmp_path),
    )
    found = watcher.diagnosis
    assert (found.step, found.module, found.cause, found.fp32_fixes) == (2, "teacher.0", "overflow", True)
    assert Inspector.from_capture(watcher.capture, build()["model"]).suggest_fix().modules == ("teacher.0",)


def test_a_validation_loop_is_not_taken_for_a_teacher(tmp_path):
    def validate(model):
        with torch.no_grad():
            assert all(model(torch.full((2, 4), torch.nan)).isnan().all() for _ in range(8))

    factors = iter([1, torch.nan])
    job = overflowing_job(loss_fn=lambda model, batch: classify(model, batch) * next(factors))
    watcher, _ = train(job, functools.partial(ampinspect.watch, out=tmp_path), steps=2, between=validate)
    assert [(found.step, found.cause, found.op) for found in watcher.failures] == [
        (1, "bad_input", None),
        (1, "invalid_op", "mul"),
    ]
