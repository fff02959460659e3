"""Healthy: a pre-norm transformer in pure bf16. Every op rounds, and some steps of the norms' gains are lost."""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 120
EXPECT = None
SILENT = None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.norm2, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / 4
        weights = scores.masked_fill(scores.new_ones(12, 12).triu(1).bool(), -torch.inf).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        hidden = F.gelu(self.up(self.norm2(x)))
        return x + self.down(hidden)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(16, 32), nn.Parameter(torch.randn(12, 32))
        self.blocks, self.norm, self.head = nn.Sequential(Block(), Block()), nn.LayerNorm(32), nn.Linear(32, 16)

    def forward(self, tokens):
        x = self.blocks(self.embed(tokens) + self.place)
        return self.head(self.norm(x))


def loss_fn(model, batch):
    tokens, targets = batch
    return F.cross_entropy(model(tokens).flatten(0, 1).float(), targets.flatten())


def build(fixed=False):
    model = Decoder()
    tokens = torch.randint(16, (STEPS, 8, 12))
    previous = torch.cat([tokens[..., :1], tokens[..., :-1]], -1)
    targets = torch.where(torch.rand(tokens.shape) < 0.8, previous, torch.randint_like(tokens, 16))
    batches = list(zip(tokens, targets, strict=True))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    return dict(
        model=model,
        batches=batches,
        loss_fn=loss_fn,
        optimizer=optimizer,
        precision="bf16-true",
    )
