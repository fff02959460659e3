"""Small models for the real trainers."""

import lightning
import torch
import transformers
from helpers import classify, overflowing_job
from torch import nn

from ampinspect.errors import no_warnings

with no_warnings():  # on older releases its import warns
    import peft

WO = "encoder.block.0.layer.1.DenseReluDense.wo"
TOKENS = torch.randint(1, 32, (16, 4), generator=torch.Generator().manual_seed(0))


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
    options = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, report_to=[]) | options
    options["use_cpu"] = not torch.cuda.is_available()
    return kind(model, transformers.TrainingArguments("out", **options), train_dataset=data, callbacks=callbacks)


def trains_in_fp16(model):
    with torch.autocast("cpu", torch.float16):
        return bool(model(input_ids=TOKENS, labels=TOKENS).loss.isfinite())


def gpt2():
    torch.manual_seed(0)
    sizes = dict(n_layer=1, n_embd=8, n_head=2, vocab_size=32, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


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
