"""Gates and alerts: --strict, on_finding, and the figures that a tracker gets."""

import json
import math
from pathlib import Path

import lightning
import pytest
import spiking_jobs
import torch
from helpers import healthy_job, overflowing_job
from launched import OUT, OVERFLOWS, launching  # noqa: F401
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from trainer_jobs import InOrder, Model, trainer_of
from transformers.integrations import TensorBoardCallback
from usual_loop import train

import ampinspect
from ampinspect.integrations import lightning as for_lightning
from ampinspect.integrations import transformers as for_transformers

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def test_a_failure_is_told_at_once_and_again_with_its_cause():
    heard = []
    watcher = train(overflowing_job(), lambda *parts: ampinspect.watch(*parts, on_finding=heard.append))[0]
    assert [(one.step, one.cause) for one in heard] == [(2, None), (2, "overflow")] and heard[-1] == watcher.diagnosis
    assert watcher.metrics()["amp/failures"] == 1 and watcher.metrics()["amp/skipped_steps"] == 1


def test_a_healthy_run_has_zeros_and_no_alarm():
    watcher = train(healthy_job(), lambda *parts: ampinspect.watch(*parts, on_finding=pytest.fail))[0]
    assert [watcher.metrics()[f"amp/{name}"] for name in ("failures", "spikes", "skipped_steps")] == [0, 0, 0]


def test_a_spike_is_told_and_counted():
    heard = []
    with ampinspect.watch(on_finding=heard.append) as watcher:
        spiking_jobs.train(spiking_jobs.other_units())
    assert [one.source for one in heard if one.kind == "spike"] == [None, "batch"]
    assert watcher.metrics()["amp/spikes"] == 1


def test_an_alarm_that_raises_does_not_end_the_run(caplog):
    watcher = train(overflowing_job(), lambda *parts: ampinspect.watch(*parts, on_finding=lambda _: 1 / 0))[0]
    assert watcher.diagnosis.module == "0" and len(watcher.history) == 4 and "on_finding function raised" in caplog.text
    with pytest.raises(ampinspect.Error, match="on_finding must be a function"):
        ampinspect.watch(on_finding="print")


SPIKES = "import spiking_jobs\nspiking_jobs.train(spiking_jobs.other_units())\n"


@pytest.mark.parametrize(
    ("code", "status"),
    [("train(model, batch())\n", 0), (OVERFLOWS, 1), (SPIKES, 1), (OVERFLOWS + "sys.exit(3)", 3)],
    ids=["healthy", "failure", "finding", "own status"],
)
def test_strict(code, status, launch):
    assert launch(code, strict=True) == status


def test_the_files_are_fit_to_share(launch):
    arguments = ["--data", f"{Path.cwd()}/data", "--hf_token", "s3cret", "api_key=s3cret", "--out=/home/me/runs"]
    assert launch(OVERFLOWS, arguments=arguments) == 0
    report = (OUT / "report.html").read_text()
    assert "train.py --data data --hf_token HIDDEN api_key=HIDDEN --out=runs" in report
    assert "ampinspect run --patch ampinspect-out/precision.json train.py" in report and "repro.py shows" in report
    for name in ("report.html", "diagnosis.json", "repro.py"):
        text = (OUT / name).read_text()
        assert not any(private in text for private in (str(Path.cwd()), str(Path(__file__).parents[1]), "s3cret"))


def test_the_users_own_repro_is_left_alone(launch):
    OUT.mkdir()
    (OUT / "repro.py").write_text("print('mine')")
    launch(OVERFLOWS)
    assert (OUT / "repro.py").read_text() == "print('mine')" and "another file" in (OUT / "report.html").read_text()


def test_the_launchers_fix_cures_every_failure(launch):
    code = """
class Two(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = loud_model(), loud_model()
    def forward(self, x):
        return self.a(x[0]) + self.b(x[1])
quiet, loud = batch(), batch(loud=True)
train(Two(), *[torch.stack(pair) for pair in [(loud, quiet), (quiet, quiet), (quiet, loud)]])
"""
    launch(code)
    assert {name[0] for name in json.loads((OUT / "precision.json").read_text())["modules"]} == {"a", "b"}


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: {one.step: one.value for one in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


class InHalf(Model):
    def forward(self, x, labels=None):
        with torch.autocast(x.device.type, torch.float16):
            return super().forward(x, labels)


BATCHES = overflowing_job()["batches"]


@pytest.mark.filterwarnings("ignore")
def test_what_the_trainers_tensorboard_gets_during_an_overflow():
    heard = []
    data = [dict(x=x, labels=label) for batch in BATCHES for x, label in zip(*batch, strict=True)]
    callbacks = [TensorBoardCallback(SummaryWriter("tb")), for_transformers.WatchCallback(on_finding=heard.append)]
    options = dict(per_device_train_batch_size=len(BATCHES[0][0]), gradient_accumulation_steps=1, logging_steps=1)
    trainer_of(InHalf(), InOrder, data, callbacks, max_steps=4, save_strategy="no", **options).train()
    logged = scalars("tb")
    assert [math.isnan(loss) for loss in logged["train/loss"].values()] == [False, False, True, True]
    assert list(logged["train/amp/failures"].values()) == [0, 0, 1, 1] and heard[-1].module == "net.0"
    assert list(logged["train/amp/headroom_bits"].values()) == pytest.approx([8.55, 0, 0], abs=0.1)


@pytest.mark.filterwarnings("ignore")
def test_what_lightnings_tensorboard_gets_during_an_overflow():
    class Task(InHalf, lightning.LightningModule):
        def training_step(self, batch):
            return self(*batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    heard = []
    logger = lightning.pytorch.loggers.TensorBoardLogger("tb")
    quiet = dict(enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False, accelerator="cpu")
    callbacks = [for_lightning.WatchCallback(on_finding=heard.append)]
    trainer = lightning.Trainer(logger=logger, callbacks=callbacks, max_steps=4, log_every_n_steps=1, **quiet)
    trainer.fit(Task(), torch.utils.data.DataLoader(BATCHES, batch_size=None))
    logged = scalars(logger.log_dir)
    assert list(logged["amp/failures"].values()) == [0, 0, 1, 1] and heard[-1].module == "net.0"
    assert list(logged["amp/headroom_bits"].values()) == pytest.approx([8.55, 0, 0], abs=0.1)


CONTRASTIVE = """
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
scaler = torch.amp.GradScaler("cpu", init_scale=1)
for size in {sizes}:
    with torch.autocast("cpu", torch.float16):
        scores = model(torch.ones(64, 2)) * 0 + size
        odds = scores.exp()
        loss = odds.sum().log()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""


def test_the_first_failure_keeps_its_capture_when_a_later_one_is_traced_to_the_same_line(launch):
    launch(CONTRASTIVE.format(sizes=[1, 12, 1, 1, 12, 12, 12, 12]))
    assert json.loads((OUT / "diagnosis.json").read_text())["step"] == 1
    assert len(list(OUT.glob("capture-step1-*"))) == 1 and "scores.float().exp()" in (OUT / "fix.diff").read_text()


def test_the_fix_covers_an_overflow_that_was_only_traced(launch):
    launch(CONTRASTIVE.format(sizes=[1, 9, 1, 1, 9, 9, 12, 12]))
    assert "scores.float().exp()" in (OUT / "fix.diff").read_text()
