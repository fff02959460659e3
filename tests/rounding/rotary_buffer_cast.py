"""Casting a Llama to bf16 also rounds its rotary frequencies.

It trains well on those, but they are not in the checkpoint, so the reloaded model has other angles between far-apart
positions, and is much worse.
Pattern of https://github.com/NVIDIA-NeMo/Automodel/pull/2549 (remedy: keep the frequency buffer in fp32).
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

EXPECT = dict(kind="silent", module="model.rotary_emb")
FIXED = "--fixed" in sys.argv
CONFIG = dict(
    vocab_size=16,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    max_position_embeddings=2**20,
    use_cache=False,
)


def recall_loss(model, size):
    """Tokens lie far apart, as in skip-wise training for long contexts. Each must name the one before it."""
    tokens = torch.randint(16, (size, 12))
    positions = 90000 * torch.arange(12).expand(size, -1)
    logits = model(input_ids=tokens, position_ids=positions, attention_mask=torch.ones_like(tokens)).logits
    return torch.nn.functional.cross_entropy(logits[:, 1:].float().transpose(1, 2), tokens[:, :-1])


def main():
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**CONFIG))
    frequencies = model.model.rotary_emb.inv_freq.clone()
    model.to(torch.bfloat16)  # origin
    if FIXED:
        model.model.rotary_emb.inv_freq = frequencies
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.0)
    for step in range(120):
        loss = recall_loss(model, 16)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 30 == 29:
            print(f"step {step} loss {loss.item():.4f}")
    reloaded = LlamaForCausalLM(LlamaConfig(**CONFIG)).eval()
    reloaded.load_state_dict(model.state_dict())
    with torch.no_grad():
        print(f"score {recall_loss(reloaded, 128).item():.4f}")


if __name__ == "__main__":
    main()
