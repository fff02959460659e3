import sys

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

from ampinspect import Inspector, watch

WORDS = ["<end>", *"abcdefg"]
ROWS = {
    "SFT": dict(prompt=["a b", "c d e"] * 4, completion=[" f g", " a"] * 4),
    "DPO": dict(prompt=["a b", "c d e"] * 4, chosen=[" f g", " a"] * 4, rejected=[" c", " b b"] * 4),
}


@pytest.fixture(autouse=True)
def without_opennmts_stand_in(monkeypatch):
    monkeypatch.delitem(sys.modules, "spacy")  # datasets takes it for the real one


@pytest.fixture(autouse=True)
def without_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # TRL reports each trainer


def llama(gain=1):
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=8)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, bos_token_id=0, eos_token_id=0))
    for layer in model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.down_proj:
        layer.weight.data *= gain
    return model


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")


def trainer_of(kind, gain=1):
    options = dict(per_device_train_batch_size=4, gradient_accumulation_steps=2, max_steps=3, learning_rate=0.01)
    args = getattr(trl, f"{kind}Config")("out", use_cpu=True, bf16=False, report_to=[], logging_steps=1, **options)
    others = dict(ref_model=llama()) if kind == "DPO" else {}
    data = dict(train_dataset=Dataset.from_dict(ROWS[kind]), processing_class=tokenizer())
    return getattr(trl, f"{kind}Trainer")(model=llama(gain), args=args, **data, **others)


@pytest.mark.parametrize("kind", ROWS)
def test_an_inspector_has_the_trainers_losses(kind):
    (theirs := trainer_of(kind)).train()
    assert (inspector := Inspector.from_trainer(trainer_of(kind))).run(3) is None
    logged = [entry["loss"] for entry in theirs.state.log_history[:3]]
    assert [record.loss for record in inspector.history] == pytest.approx(logged, abs=2e-3)


@pytest.mark.parametrize("kind", ROWS)
def test_an_overflow_is_found_and_fixed(kind):
    inspector = Inspector.from_trainer(trainer_of(kind, gain=3e4), precision="fp16-mixed")
    assert inspector.run(2).module == "model.layers.0.mlp.down_proj" and inspector.suggest_fix(2).modules


def grpo_history():
    def reward(completions, **_):
        return [float(text.count("a")) for text in completions]

    rollouts = dict(num_generations=4, max_completion_length=6, per_device_train_batch_size=8, num_iterations=2)
    options = dict(use_cpu=True, bf16=True, report_to=[], logging_steps=1, max_steps=12, learning_rate=0.01)
    data = dict(train_dataset=Dataset.from_dict(dict(prompt=ROWS["SFT"]["prompt"])), processing_class=tokenizer())
    trainer = trl.GRPOTrainer(llama(), reward, trl.GRPOConfig("out", **rollouts, **options), **data)
    trainer.train()
    return [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history[:12]]


def test_an_audit_of_grpo_is_quiet_and_keeps_its_rollouts():
    with watch(audit=True) as watcher:
        audited = grpo_history()
    print(watcher)
    assert watcher.findings == [] and "The gradient's error over" in str(watcher) and audited == grpo_history()
