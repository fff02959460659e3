"""The callbacks and `watch` under the real trainers, whose fp16 needs CUDA."""

import csv
from pathlib import Path

import lightning
import plain_loop
import pytest
import torch
import transformers
from accelerate import Accelerator, GradScalerKwargs
from helpers import TESTS, classify, fp32_set, overflowing_job
from loops import batch, loud_model, square_loss
from trainer_jobs import WO, InOrder, Model, Task, peft, t5, trainer_of, trains_in_fp16, with_lora

import ampinspect
from ampinspect import Inspector
from ampinspect.integrations.lightning import WatchCallback as LightningCallback
from ampinspect.integrations.transformers import WatchCallback

# The trainers have their own advice on workers, pinned memory and more.
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("fresh_accelerate", "one_gpu")]


def accelerator_at(scale):
    return Accelerator(mixed_precision="fp16", kwargs_handlers=[GradScalerKwargs(init_scale=scale)])


def named(diagnosis):
    return diagnosis and (diagnosis.step, diagnosis.cause, diagnosis.module)


def assert_caught(watcher):
    found = watcher.diagnosis
    assert (found.step, found.module, found.cause, found.fp32_fixes) == (2, "net.0", "overflow", True)
    assert [record.step for record in watcher.history][:3] == [0, 1, 2]
    assert ampinspect.Inspector.from_capture(watcher.capture, Model()).diagnosis.module == "net.0"


def test_accelerate(tmp_path):

    accelerator, model = accelerator_at(128.0), Model()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    with ampinspect.watch(model, optimizer, out=tmp_path) as watcher:
        for x, labels in overflowing_job()["batches"]:
            accelerator.backward(model(x.cuda(), labels.cuda())["loss"])
            accelerator.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    assert_caught(watcher)
    assert [record.scale for record in watcher.history] == [128, 128, 128, 64]


def test_the_hugging_face_trainer(tmp_path):

    class Logger(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            logged.append(dict(logs))

    class Listed(transformers.Trainer):
        def get_train_dataloader(self):
            return [dict(x=x, labels=labels) for x, labels in overflowing_job()["batches"]]

    logged, callback = [], WatchCallback()
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=4, logging_steps=1, fp16=True, report_to=[], save_strategy="no"
    )
    trainer = Listed(Model(), arguments, callbacks=[Logger(), callback])
    trainer.train()
    assert_caught(callback.watcher)
    scales = [entry["amp/loss_scale"] for entry in logged[:4]]
    assert scales[0] == 65536 and scales[3] == scales[2] / 2
    assert 0 < trainer.state.log_history[1]["amp/headroom_bits"] < 16


def test_lightning(tmp_path):

    class System(lightning.LightningModule, Model):
        forward = Model.forward

        def training_step(self, batch):
            self.log("loss", loss := classify(self, batch))
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    callback, logger = LightningCallback(), lightning.pytorch.loggers.CSVLogger(tmp_path)
    quiet = dict(enable_checkpointing=False, enable_progress_bar=False, log_every_n_steps=1, default_root_dir=tmp_path)
    trainer = lightning.Trainer(max_epochs=1, precision="16-mixed", callbacks=[callback], logger=logger, **quiet)
    trainer.fit(System(), torch.utils.data.DataLoader(overflowing_job()["batches"], batch_size=None))
    assert_caught(callback.watcher)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert (
        float(rows[1]["amp/loss_scale"]) == callback.watcher.history[1].scale > 128
        and 0 < float(rows[1]["amp/headroom_bits"]) < 16
    )


def test_a_trainer_that_has_trained_is_inspected_in_another_precision():
    trainer = trainer_of(t5(), max_steps=1, fp16=True)
    trainer.train()
    assert Inspector.from_trainer(trainer, precision="bf16-mixed").run(2) is None
    assert Inspector.from_trainer(trainer, precision="fp16-mixed").run(2).module == WO


@pytest.mark.parametrize(("precision", "module"), [("fp16-mixed", "0"), ("bf16-mixed", None), ("fp32", None)])
def test_what_accelerate_has_prepared(precision, module):
    job = overflowing_job(precision=precision)
    parts = job["model"], job["optimizer"], torch.optim.lr_scheduler.LinearLR(job["optimizer"])
    job["model"], job["optimizer"], job["lr_scheduler"] = Accelerator(mixed_precision="fp16").prepare(*parts)
    found = Inspector(**job).run(4)
    assert (found and found.module) == module and parts[2].last_epoch == (2 if found else 4)


def test_the_trainers_callback_heals_saves_the_patch_and_restores_it():
    def train(out, **resume):
        data = [dict(x=x, labels=y) for batch in overflowing_job()["batches"] for x, y in zip(*batch, strict=True)]
        callback = WatchCallback(on_failure="heal")
        trainer = trainer_of(Model(), InOrder, data, [callback], max_steps=12, save_steps=6, fp16=True)
        trainer.args.output_dir = out
        trainer.train(**resume)
        return list(fp32_set(trainer.model)), len(callback.watcher.failures)

    assert train("out") == (["net.0"], 1)
    if torch.__version__ < "2.6":
        pytest.skip("transformers resumes from no checkpoint on this torch")
    assert train("elsewhere", resume_from_checkpoint="out/checkpoint-6") == (["net.0"], 0)


def test_watch_finds_the_trainers_lora_job():
    trainer = trainer_of(with_lora(t5()), max_steps=3, fp16=True)
    with ampinspect.watch(on_failure="heal") as watcher:
        trainer.train()
    assert watcher.diagnosis.module.endswith(WO) and [one.failed for one in watcher.history] == [True, False, False]
    assert trains_in_fp16(ampinspect.apply(t5(), "ampinspect-out/precision.json"))


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_watch_finds_lightnings_job(precision):
    trainer = lightning.Trainer(max_steps=3, logger=False, precision=precision)
    task = Task(lambda adam: torch.optim.SGD(adam.param_groups[0]["params"], 1e-3))
    with ampinspect.watch() as watcher:
        trainer.fit(task, torch.utils.data.DataLoader(overflowing_job()["batches"], batch_size=None))
    assert (watcher.diagnosis.step, watcher.diagnosis.module, len(watcher.history)) == (2, "net.0", 3)


def test_lightnings_callback_heals_saves_the_patch_and_restores_it():
    def fit(epochs, **resume):
        callback, task = LightningCallback(on_failure="heal"), Task()
        trainer = lightning.Trainer(max_epochs=epochs, logger=False, callbacks=callback, precision="16-mixed")
        trainer.fit(task, torch.utils.data.DataLoader(overflowing_job()["batches"], batch_size=None), **resume)
        return list(fp32_set(task)), len(callback.watcher.failures)

    assert fit(1) == (["net.0"], 1)
    assert fit(2, ckpt_path=next(Path("checkpoints").iterdir())) == (["net.0"], 0)


@pytest.mark.parametrize("bad_step", [0, 1])
def test_accelerate_in_its_first_steps(bad_step):
    accelerator, model = accelerator_at(128.0), loud_model()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    with ampinspect.watch(model, optimizer) as watcher:
        for step in range(bad_step + 1):
            accelerator.backward(square_loss(model, batch(loud=step == bad_step).cuda()))
            optimizer.step()
            optimizer.zero_grad()
    assert named(watcher.diagnosis) == (bad_step, "overflow", "1")


@pytest.mark.parametrize("frozen", [None, torch.bfloat16])
def test_the_trainer_at_its_default_loss_scale(frozen):
    """Back-off at step 0 is normal. With `frozen`, fp32 weights train beside bf16 ones, as in LoRA."""

    class Spoil(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model=None, **_):
            if state.global_step == 10:
                model.transformer.h[0].mlp.c_fc.weight.data *= 1e3
                model.transformer.h[0].mlp.c_proj.weight.data *= 1e5

    sizes = dict(n_embd=16, n_layer=1, n_head=2, vocab_size=64, bos_token_id=0, eos_token_id=0)
    model, callback = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), WatchCallback()
    model.transformer.ln_f.weight.data *= 8
    if frozen:
        model.transformer.h[0].mlp.requires_grad_(False).to(frozen)
    arguments = transformers.TrainingArguments(
        "out", max_steps=13, per_device_train_batch_size=2, fp16=True, report_to=[], save_strategy="no"
    )
    data = [dict(input_ids=x, labels=x) for x in torch.randint(64, (32, 4))]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback, Spoil()])
    trainer.train()
    assert named(callback.watcher.diagnosis) == (10, "overflow", "transformer.h.0.mlp.c_proj")


@pytest.mark.download("google/flan-t5-small")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lora", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_trainer_at_its_default_scale_names_flan_t5_smalls_overflow(lora, tmp_path):

    def with_adapters(model):
        config = peft.LoraConfig(r=4, target_modules=["q", "v"], task_type="SEQ_2_SEQ_LM")
        return peft.get_peft_model(model.bfloat16(), config) if lora else model

    case = plain_loop.load(TESTS / "real/flan_t5_small.py")
    job, callback = case.build(), WatchCallback()
    data = [{key: values[row] for key, values in job["batches"][0].items()} for row in range(3)]
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, fp16=True, report_to=[], save_strategy="no")
    trainer = transformers.Trainer(with_adapters(job["model"]), arguments, train_dataset=data, callbacks=[callback])
    trainer.train()
    again = Inspector.from_capture(callback.watcher.capture, with_adapters(case.build()["model"])).diagnosis
    assert len(callback.watcher.failures) <= 2 and callback.watcher.history[0].scale == 65536
    for found in (callback.watcher.diagnosis, again):
        assert (found.step, found.cause, found.fp32_fixes) == (0, "overflow", True)
        assert found.module.removeprefix("base_model.model.") in case.EXPECT["module"]
