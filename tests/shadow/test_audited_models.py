"""The live audit on published models and in real trainers."""

import json
import os
import subprocess
import sys

import lightning
import plain_loop
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import TESTS, need
from rounding_programs import bf16, mlp

import ampinspect

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
TEXTS = plain_loop.load(TESTS / "real/distilgpt2.py").TEXTS


def assert_quiet(model, loss_of, predict):
    """Fine-tune under bf16 autocast, and then evaluate."""
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    with ampinspect.watch(audit=True) as watcher:
        for step in range(4):
            with bf16():
                loss = loss_of(step)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
        model.eval()
        with torch.no_grad(), bf16():
            predict().argmax(-1).tolist()
    print(watcher)
    assert watcher.findings == [] and "has no finding" in str(watcher) and "over 4 updates" in str(watcher)


def downloading(name):
    return pytest.param(name, marks=pytest.mark.download(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", [downloading("distilbert/distilgpt2"), downloading("HuggingFaceTB/SmolLM2-135M")])
def test_a_language_model_is_quiet(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(TEXTS, truncation=True, max_length=16, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    batches = tokens.split(2)
    assert_quiet(model, lambda at: model(batches[at % 3], labels=batches[at % 3]).loss, lambda: model(tokens).logits)


@pytest.mark.slow
@pytest.mark.parametrize("name", [downloading("openai/whisper-tiny")])
def test_whisper_is_quiet(name):
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32).train()
    times = torch.arange(32000) / 16000
    sound = (0.3 * (2000 * times * (1 + times)).sin() + 0.02 * torch.randn(len(times))).numpy()
    features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    labels = [processor.tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]
    assert_quiet(
        model, lambda at: model(features, labels=labels[at]).loss, lambda: model(features, labels=labels[5]).logits
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [downloading("microsoft/resnet-50")])
def test_a_resnet_is_quiet(name):
    model = transformers.ResNetForImageClassification.from_pretrained(name).eval()  # with its norms' statistics frozen
    images = F.interpolate(torch.randn(40, 3, 8, 8), size=64, mode="bicubic").split(8)
    labels = torch.randint(1000, [4, 8])
    assert_quiet(model, lambda at: model(images[at], labels=labels[at]).loss, lambda: model(images[4]).logits)


LLAMA = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
torch.manual_seed(0)
sizes = dict(vocab_size=16, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model = LlamaForCausalLM(LlamaConfig(**sizes, max_position_embeddings=64, use_cache=False))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for step in range(40):
    tokens = torch.randint(16, (16, 16))
    positions = torch.randint(8000, (16, 1)) + torch.arange(16)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(input_ids=tokens, position_ids=positions).logits
    loss = torch.nn.functional.cross_entropy(logits[:, 1:].float().transpose(1, 2), tokens[:, :-1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.packaging
@pytest.mark.parametrize(("version", "is_faulty"), [("4.38.1", True), ("4.38.2", False)])
def test_the_rotary_angles_of_llama_in_transformers(version, is_faulty, tmp_path):
    """4.38.2 takes them out of autocast: https://github.com/huggingface/transformers/pull/29285"""
    target = tmp_path / "site-packages"
    packages = [f"transformers=={version}", "tokenizers==0.15.2", "huggingface_hub==0.24.7"]
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:", f"--target={target}"]
    installed = subprocess.run([*install, *packages], capture_output=True, text=True)
    need(installed.returncode == 0, f"cannot install transformers {version}: {installed.stderr[-300:]}")
    (tmp_path / "train.py").write_text(LLAMA)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(target), str(TESTS.parent)])}
    command = [sys.executable, "-m", "ampinspect", "run", "--audit", "train.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    print(done.stderr)
    assert done.returncode == 0 and ("has no finding" in done.stderr) != is_faulty
    if is_faulty:
        worst = json.loads((tmp_path / "ampinspect-out/findings.json").read_text())[0]
        assert worst["module"].endswith("rotary_emb") and "inv_freq_expanded @ position_ids_expanded" in done.stderr


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("largest", [1, 4000])
def test_lightning_whose_step_is_a_closure(largest):
    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, times):
            angles = times @ torch.linspace(0, 1, 8)[None]
            return (self.net(angles.sin()) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    options = dict(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = lightning.Trainer(precision="bf16-mixed", max_epochs=1, accumulate_grad_batches=2, **options)
    with ampinspect.watch(audit=True) as watcher:
        trainer.fit(Lit(), torch.utils.data.DataLoader(largest * torch.rand(320, 1), batch_size=32))
    assert [one._source.split()[0] for one in watcher.findings] == ["angles"] * (largest > 1)
    assert "over 5 updates" in str(watcher)
