"""Rotary angles come from a matmul, which autocast narrows. Far into a packed row, neighbours get the same angle.

The task is to repeat the previous token. Pattern of https://github.com/huggingface/transformers/pull/29285
"""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 150
EXPECT = None
SILENT = dict(kind="rounding", module="rotary", phase="forward")


class Rotary(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("rates", 100 ** -torch.linspace(0, 1, 8)[None])

    def forward(self, positions):
        device = positions.device.type
        mixed = torch.is_autocast_enabled(device) and not self.fixed
        with torch.autocast(device, torch.get_autocast_dtype(device), enabled=mixed):
            angles = positions[..., None].float() @ self.rates  # origin
        return angles.cos(), angles.sin()


def turn(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Decoder(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.embed, self.rotary = nn.Embedding(16, 32), Rotary(fixed)
        self.qkv, self.out, self.head = nn.Linear(32, 48), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, tokens, positions):
        x = self.embed(tokens)
        cos, sin = self.rotary(positions)
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = turn(q, cos, sin) @ turn(k, cos, sin).mT / 4
        weights = (scores + torch.full(scores.shape[1:], -torch.inf, device=scores.device).triu(1)).softmax(-1)
        x = x + self.out(weights @ v)
        return self.head(x)


def loss_fn(model, batch):
    tokens, positions = batch
    return F.cross_entropy(model(tokens, positions)[:, 1:].flatten(0, 1).float(), tokens[:, :-1].flatten())


def build(fixed=False):
    model = Decoder(fixed)
    batches = [(torch.randint(16, (16, 16)), torch.randint(2048, (16, 1)) + torch.arange(16)) for _ in range(STEPS)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return dict(model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision="bf16-mixed")
