"""Padding rows of the vocabulary get -inf on purpose. Cross entropy copes; the entropy bonus computes 0 * -inf.

Pattern of https://github.com/NovaSky-AI/SkyRL/pull/2259 (fix: clamp the logits before the product)
"""

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

STEPS = 4
EXPECT = dict(cause="invalid_op", phase="forward", module=None, op="mul", fp32_fixes=False)
REAL_WORDS = 27


def loss_fn(model, tokens):
    logits = model(tokens[:, :-1]).logits.float()
    logits = logits.masked_fill(torch.arange(logits.shape[-1], device=logits.device) >= REAL_WORDS, -torch.inf)
    probs = logits.softmax(-1)
    weighted = probs * logits  # origin
    entropy = logits.logsumexp(-1) - weighted.sum(-1)
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) - 0.01 * entropy.mean()


def build():
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=32,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            use_cache=False,
        )
    )
    batches = [torch.randint(REAL_WORDS, (4, 9)) for _ in range(4)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return dict(model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision="bf16-mixed")
