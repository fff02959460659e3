"""Odds-ratio preference training on one-token answers. Once the model is sure, exp(logp) is 1 in bf16.

The -inf of log1p(-1) is absorbed by the log-sigmoid, so the loss is finite; its derivative is 0/0.
Pattern of https://github.com/huggingface/trl/issues/2564 (remedy: a stable log(1 - exp(x)), in fp32)
"""

import torch
import torch.nn.functional as F
from transformers import Qwen2Config, Qwen2ForCausalLM

STEPS = 60
UNJUDGED = ["phase"]  # more than one answer is fair
EXPECT = dict(cause="underflow", phase="backward", module=None, op="log1p", fp32_fixes=True)


def log_odds(logp):
    p = logp.exp()
    return logp - torch.log1p(-p)  # origin


def loss_fn(model, batch):
    prompts, answers = batch
    logps = model(prompts).logits[:, -1].log_softmax(-1)
    chosen, rejected = logps.gather(1, answers[:, None]), logps.gather(1, 1 - answers[:, None])
    return -chosen.mean() - 0.1 * F.logsigmoid(log_odds(chosen) - log_odds(rejected)).mean()


def build():
    model = Qwen2ForCausalLM(
        Qwen2Config(
            vocab_size=16,
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=2,
            use_cache=False,
        )
    )
    prompts = torch.randint(2, 16, (6, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return dict(
        model=model,
        batches=[(prompts, prompts[:, -1] % 2)],
        loss_fn=loss_fn,
        optimizer=optimizer,
        precision="bf16-true",
    )
