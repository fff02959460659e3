"""Hugging Face, PEFT, Accelerate and Lightning, as their users hold them."""

import json
import warnings
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from helpers import assert_same, classify, fp32_set, losses, overflowing_job
from loops import in_fp16
from test_integrations import Model

import ampinspect
from ampinspect import Inspector
from ampinspect.integrations.lightning import WatchCallback as LightningCallback
from ampinspect.integrations.transformers import WatchCallback

with warnings.catch_warnings(action="ignore"):  # on older releases its import warns
    import peft

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_a_new_folder", "fresh_accelerate")]
WO = "encoder.block.0.layer.1.DenseReluDense.wo"
TOKENS = torch.randint(1, 32, (16, 4), generator=torch.Generator().manual_seed(0))


def t5(loud=True):
    torch.manual_seed(0)
    sizes = dict(d_model=8, d_ff=8, d_kv=4, num_heads=2, num_layers=1, vocab_size=32, dropout_rate=0.0)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    for name in (WO, WO.replace(".wo", ".wi")) * loud:
        model.get_submodule(name).weight.data *= 3000
    return model


def with_lora(model, *targets, **options):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=list(targets or ["q"]), **options))


def trainer_of(model, kind=transformers.Trainer, data=None, callbacks=None, **options):
    labels = TOKENS.where(torch.arange(4) <= torch.arange(16)[:, None] % 3, -100)  # of unequal lengths
    data = data or [dict(input_ids=x, labels=y) for x, y in zip(TOKENS, labels, strict=True)]
    options = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, use_cpu=True, report_to=[]) | options
    return kind(model, transformers.TrainingArguments("out", **options), train_dataset=data, callbacks=callbacks)


def trains_in_fp16(model):
    with torch.autocast("cpu", torch.float16):
        return bool(model(input_ids=TOKENS, labels=TOKENS).loss.isfinite())


def config(*modules):
    Path("precision.json").write_text(json.dumps(dict(version=1, modules=modules)))
    return "precision.json"


def gpt2():
    torch.manual_seed(0)
    sizes = dict(n_layer=1, n_embd=8, n_head=2, vocab_size=32, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class Penalised(InOrder):
    def compute_loss(self, model, inputs, **options):
        return super().compute_loss(model, inputs, **options) + next(model.parameters()).square().sum()


@pytest.mark.parametrize("kind", [InOrder, Penalised])
@pytest.mark.parametrize("build", [gpt2, lambda: t5(loud=False)])
def test_an_inspector_trains_as_the_trainer_does(kind, build):
    options = dict(
        max_steps=6, learning_rate=0.01, warmup_steps=2, weight_decay=0.1, max_grad_norm=0.5, logging_steps=1
    )
    theirs, ours = (trainer_of(build(), kind, **options) for _ in range(2))
    theirs.train()
    with Inspector.from_trainer(ours) as inspector:
        assert inspector.run(6) is None and inspector.precision == "fp32"
    assert losses(inspector) == pytest.approx([entry["loss"] for entry in theirs.state.log_history[:6]], abs=1e-3)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), atol=1e-4, rtol=0)
    assert ours.optimizer is None and "backward" not in vars(ours.accelerator)


def test_from_a_trainer_with_lora_to_the_base_model():
    with Inspector.from_trainer(trainer_of(with_lora(t5(), "wo")), precision="fp16-mixed") as inspector:
        assert inspector.run(2).module.endswith(f"{WO}.base_layer")
        inspector.keep_fp32(*inspector.suggest_fix(2).modules)
        inspector.export("precision.json"), inspector.export("snippet.py")
    assert not trains_in_fp16(t5()) and trains_in_fp16(ampinspect.apply(t5(), "precision.json"))
    exec(Path("snippet.py").read_text(encoding="utf-8"), snippet := {"__name__": "snippet"})
    assert trains_in_fp16(snippet["apply"](t5()))


def test_a_trainer_that_has_trained_is_inspected_in_another_precision():
    in_fp16((trainer := trainer_of(t5(), max_steps=1)).accelerator)
    trainer.train()
    assert Inspector.from_trainer(trainer, precision="bf16-mixed").run(2) is None
    assert Inspector.from_trainer(trainer, precision="fp16-mixed").run(2).module == WO


@pytest.mark.parametrize("name", [WO, "encoder.block.*.wo"])
@pytest.mark.parametrize("target", ["q", "wo"])
def test_a_base_models_patch_fits_before_and_after_lora(name, target):
    assert trains_in_fp16(ampinspect.apply(with_lora(t5(), target), config(name)))
    assert trains_in_fp16(with_lora(ampinspect.apply(t5(), config(name)), target))


@pytest.mark.parametrize("safe", [True, False])
def test_an_adapter_restores_and_so_does_its_base(safe):
    trained, fresh = (with_lora(t5(loud), modules_to_save=["final_layer_norm"]) for loud in (True, False))
    for parameter in trained.parameters():
        parameter.data += parameter.requires_grad
    trained.save_pretrained("adapter", safe_serialization=safe)
    t5().save_pretrained("base")
    for checkpoint in ("base", "adapter"):
        Inspector(fresh, [{}], checkpoint=checkpoint).close()
    assert_same(fresh.state_dict(), trained.state_dict())
    with pytest.raises(ampinspect.Error, match="LoRA adapter and the model has none"):
        Inspector(t5(), [{}], checkpoint="adapter")
    with pytest.raises(ampinspect.Error, match="does not fit"):
        Inspector(with_lora(t5(), "k"), [{}], checkpoint="adapter")


def test_a_lora_trainers_checkpoint_resumes():
    trainer_of(with_lora(t5(loud=False)), max_steps=2, save_steps=2).train()
    inspector = Inspector.from_trainer(trainer_of(with_lora(t5(loud=False))), checkpoint="out/checkpoint-2")
    assert {"weights", "optimizer state", "step"} <= set(inspector.restored) and inspector.step().step == 2


PUBLISHED = {
    "distilbert/distilgpt2": [transformers.AutoModelForCausalLM, transformers.AutoModel],
    "google-t5/t5-small": [transformers.AutoModelForSeq2SeqLM],
    "google/flan-t5-small": [transformers.AutoModelForSeq2SeqLM],
}


@pytest.mark.download(*PUBLISHED)
@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name, kinds in PUBLISHED.items() for kind in kinds])
def test_a_published_folder_fits_its_own_model(name, kind):
    model = kind.from_pretrained(name)
    expected = {key: values.clone() for key, values in model.state_dict().items()}
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    folder = Path(transformers.utils.cached_file(name, "model.safetensors")).parent
    assert "weights" in Inspector(model, [{}], checkpoint=folder, rewind=False, precision="fp32").restored
    assert_same(dict(model.state_dict()), expected)


def test_a_folder_with_more_layers_is_still_refused():
    (deeper := gpt2()).transformer.h.append(gpt2().transformer.h[0])
    deeper.save_pretrained("deeper")
    with pytest.raises(ampinspect.Error, match=r"Not in the model: transformer\.h\.1"):
        Inspector(gpt2(), [{}], checkpoint="deeper")


@pytest.mark.parametrize(("precision", "module"), [("fp16-mixed", "0"), ("bf16-mixed", None), ("fp32", None)])
def test_what_accelerate_has_prepared(precision, module):
    job = overflowing_job(precision=precision)
    parts = job["model"], job["optimizer"], torch.optim.lr_scheduler.LinearLR(job["optimizer"])
    job["model"], job["optimizer"], job["lr_scheduler"] = in_fp16(Accelerator(cpu=True)).prepare(*parts)
    found = Inspector(**job).run(4)
    assert (found and found.module) == module and parts[2].last_epoch == (2 if found else 4)


def test_the_trainers_callback_heals_saves_the_patch_and_restores_it():
    def train(out, **resume):
        data = [dict(x=x, labels=y) for batch in overflowing_job()["batches"] for x, y in zip(*batch, strict=True)]
        callback = WatchCallback(on_failure="heal")
        trainer = trainer_of(Model(), InOrder, data, [callback], max_steps=12, save_steps=6)
        trainer.args.output_dir = out
        in_fp16(trainer.accelerator)
        trainer.train(**resume)
        return list(fp32_set(trainer.model)), len(callback.watcher.failures)

    assert train("out") == (["net.0"], 1)
    if torch.__version__ < "2.6":
        pytest.skip("transformers resumes from no checkpoint on this torch")
    assert train("elsewhere", resume_from_checkpoint="out/checkpoint-6") == (["net.0"], 0)


def test_watch_finds_the_trainers_lora_job():
    in_fp16((trainer := trainer_of(with_lora(t5()), max_steps=3)).accelerator)
    with ampinspect.watch(on_failure="heal") as watcher:
        trainer.train()
    assert watcher.diagnosis.module.endswith(WO) and [one.failed for one in watcher.history] == [True, False, False]
    assert trains_in_fp16(ampinspect.apply(t5(), "ampinspect-out/precision.json"))


class Task(lightning.LightningModule):
    def __init__(self, configure=lambda optimizer: optimizer):
        super().__init__()
        self.net, self.configure, self.seen = overflowing_job()["model"], configure, []

    def training_step(self, batch, batch_idx):
        self.seen.append(batch_idx)
        self.log("loss", loss := classify(self.net, batch))
        return dict(loss=loss)

    def configure_optimizers(self):
        self.adam = torch.optim.Adam(self.parameters(), 1e-3)
        return self.configure(self.adam)


SCHEDULERS = torch.optim.lr_scheduler
FORMS = {
    "bare": (lambda one: one, 1e-3),
    "lists": (lambda one: ([one], [SCHEDULERS.ExponentialLR(one, 0.5)]), 1e-3),
    "plateau": (lambda one: dict(optimizer=one, lr_scheduler=dict(scheduler=SCHEDULERS.ReduceLROnPlateau(one))), 1e-3),
    "stepwise": (lambda one: ([one], [dict(scheduler=SCHEDULERS.ExponentialLR(one, 0.5), interval="step")]), 2.5e-4),
}


@pytest.mark.parametrize("form", FORMS)
def test_from_a_lightning_module(form):
    task = Task(FORMS[form][0])
    found = Inspector.from_lightning(task, overflowing_job()["batches"], precision="16-mixed", init_scale=128).run(4)
    assert (found.step, found.module, found.samples) == (2, "net.0", (4,))
    assert task.seen == [0, 1] and task.adam.param_groups[0]["lr"] == FORMS[form][1] and "log" not in vars(task)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_watch_finds_lightnings_job(precision):
    plugins = lightning.pytorch.plugins
    mixed = plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    plugin = mixed if precision == "16-mixed" else plugins.HalfPrecision(precision)
    trainer = lightning.Trainer(max_steps=3, accelerator="cpu", logger=False, plugins=plugin)
    task = Task(lambda adam: torch.optim.SGD(adam.param_groups[0]["params"], 1e-3))
    with ampinspect.watch() as watcher:
        trainer.fit(task, torch.utils.data.DataLoader(overflowing_job()["batches"], batch_size=None))
    assert (watcher.diagnosis.step, watcher.diagnosis.module, len(watcher.history)) == (2, "net.0", 3)


def test_lightnings_callback_heals_saves_the_patch_and_restores_it():
    def fit(epochs, **resume):
        scaler = torch.amp.GradScaler("cpu")
        plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        callback, task = LightningCallback(on_failure="heal"), Task()
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", logger=False, callbacks=callback, plugins=plugin
        )
        trainer.fit(task, torch.utils.data.DataLoader(overflowing_job()["batches"], batch_size=None), **resume)
        return list(fp32_set(task)), len(callback.watcher.failures)

    assert fit(1) == (["net.0"], 1)
    assert fit(2, ckpt_path=next(Path("checkpoints").iterdir())) == (["net.0"], 0)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: Inspector.from_trainer(t5()), "takes a Trainer"),
        (lambda: Inspector.from_lightning(t5(), [1]), "takes a LightningModule"),
        (lambda: Inspector.from_lightning(Task(lambda _: Task().trainer), [1]), "needs a Trainer"),
        (lambda: Inspector.from_lightning(Task(), []), "no batches"),
    ],
)
def test_what_cannot_be_taken_is_said(call, said):
    with pytest.raises(ampinspect.Error, match=said):
        call()
