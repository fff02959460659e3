"""The published distilgpt2 weights, fine-tuned under bf16 autocast on a few sentences. Nothing is wrong with it."""

import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

NAME = "distilbert/distilgpt2"
TEXTS = [
    "The ferry left the harbour at dawn, and by noon the coast was a thin grey line behind the gulls.",
    "To make the soup, fry two onions in butter until they are soft, and then add the stock and the peas.",
    "The council voted on Tuesday to repair the old bridge, which has been closed since last winter.",
    "A prime number has exactly two divisors, and there are infinitely many of them, as Euclid showed.",
    "She tuned the cello, opened the window, and played the same four bars until the street went quiet.",
    "Most of the rain falls on the western side of the mountains, so the valleys to the east stay dry.",
]

STEPS = 20
EXPECT = None


def loss_fn(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


def build():
    tokens = AutoTokenizer.from_pretrained(NAME)(TEXTS, truncation=True, max_length=16, return_tensors="pt").input_ids
    model = GPT2LMHeadModel.from_pretrained(NAME, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    return dict(model=model, batches=tokens.split(2), loss_fn=loss_fn, optimizer=optimizer, precision="bf16-mixed")
