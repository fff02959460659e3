"""The Hugging Face Trainer logs a NaN loss as 0. The weights are in fp16, since a CPU has no `fp16=True`."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
config = GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
with torch.no_grad():  # a massive activation, as some published models have
    model.transformer.h[1].mlp.c_fc.weight *= 1e4
    model.transformer.h[1].mlp.c_proj.weight *= 1e5
dataset = [dict(input_ids=tokens, labels=tokens) for tokens in torch.randint(16, (16, 6))]

with tempfile.TemporaryDirectory() as folder:
    quiet = dict(save_strategy="no", report_to="none", disable_tqdm=True)
    arguments = TrainingArguments(folder, max_steps=2, logging_steps=1, optim="sgd", use_cpu=True, **quiet)
    Trainer(model.half(), arguments, train_dataset=dataset).train()
