"""Hugging Face, PEFT, Accelerate and Lightning, as their users hold them."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import assert_same, losses, overflowing_job
from trainer_jobs import WO, InOrder, Task, gpt2, t5, trainer_of, trains_in_fp16, with_lora

import ampinspect
from ampinspect import Inspector
from ampinspect.errors import no_warnings

with no_warnings():  # on older releases its import warns
    pass

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_a_new_folder", "fresh_accelerate")]


def config(*modules):
    Path("precision.json").write_text(json.dumps(dict(version=1, modules=modules)))
    return "precision.json"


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
    assert trains_in_fp16(snippet["apply"](t5())) and trains_in_fp16(snippet["apply"](with_lora(t5(), "wo")))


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
