"""The callbacks and `watch`, against the real trainers. On a CPU those drop fp16, so each is handed it directly."""

import csv

import pytest
import torch
from helpers import classify, overflowing_job
from loops import in_fp16
from torch import nn

import ampinspect

pytestmark = pytest.mark.filterwarnings("ignore")  # the trainers' own advice on workers, pinned memory and more


def assert_caught(watcher):
    found = watcher.diagnosis
    assert (found.step, found.module, found.cause, found.fp32_fixes) == (2, "net.0", "overflow", True)
    assert [record.step for record in watcher.history][:3] == [0, 1, 2]
    assert ampinspect.Inspector.from_capture(watcher.capture, Model()).diagnosis.module == "net.0"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = overflowing_job()["model"]

    def forward(self, x, labels=None):
        logits = self.net(x)
        return (
            logits
            if labels is None
            else {"loss": nn.functional.cross_entropy(logits.float(), labels), "logits": logits}
        )


def test_accelerate(tmp_path, fresh_accelerate):
    from accelerate import Accelerator

    accelerator, model = in_fp16(Accelerator(cpu=True), 128.0), Model()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    with ampinspect.watch(model, optimizer, out=tmp_path) as watcher:
        for x, labels in overflowing_job()["batches"]:
            accelerator.backward(model(x, labels)["loss"])
            accelerator.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    assert_caught(watcher)
    assert [record.scale for record in watcher.history] == [128, 128, 128, 64]


def test_the_hugging_face_trainer(tmp_path, fresh_accelerate):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from ampinspect.integrations.transformers import WatchCallback

    class Logger(TrainerCallback):
        def on_log(self, *_, logs, **__):
            logged.append(dict(logs))

    class InOrder(Trainer):
        def get_train_dataloader(self):
            return [dict(x=x, labels=labels) for x, labels in overflowing_job()["batches"]]

    logged, callback = [], WatchCallback()
    arguments = TrainingArguments(
        tmp_path, max_steps=4, logging_steps=1, use_cpu=True, report_to=[], save_strategy="no"
    )
    trainer = InOrder(Model(), arguments, callbacks=[Logger(), callback])
    in_fp16(trainer.accelerator, 128.0)
    trainer.train()
    assert_caught(callback.watcher)
    assert [entry["amp/loss_scale"] for entry in logged[:4]] == [128, 128, 128, 64]
    assert 0 < trainer.state.log_history[1]["amp/headroom_bits"] < 16


@pytest.mark.parametrize("scaled", [True, False])
def test_lightning(tmp_path, scaled):
    import lightning
    from lightning.pytorch.loggers import CSVLogger
    from lightning.pytorch.plugins import MixedPrecision

    from ampinspect.integrations.lightning import WatchCallback

    class System(lightning.LightningModule, Model):
        forward = Model.forward

        def training_step(self, batch):
            self.log("loss", loss := classify(self, batch))
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=128.0))
    plugin.scaler = plugin.scaler if scaled else None
    callback, logger = WatchCallback(), CSVLogger(tmp_path)
    quiet = dict(enable_checkpointing=False, enable_progress_bar=False, log_every_n_steps=1, default_root_dir=tmp_path)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, plugins=[plugin], callbacks=[callback], logger=logger, **quiet
    )
    trainer.fit(System(), torch.utils.data.DataLoader(overflowing_job()["batches"], batch_size=None))
    assert_caught(callback.watcher)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert float(rows[1]["amp/loss_scale"]) == (128 if scaled else 1) and 0 < float(rows[1]["amp/headroom_bits"]) < 16
