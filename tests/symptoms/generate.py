"""A model that is fine in fp32 cannot sample in fp16. The script only infers."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
config = GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=None, pad_token_id=0)
model = GPT2LMHeadModel(config).eval()
with torch.no_grad():  # a massive activation, as some published models have
    model.transformer.h[1].mlp.c_fc.weight *= 1e4
    model.transformer.h[1].mlp.c_proj.weight *= 1e5
model.half()
print(model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=3, do_sample=True))
