"""A loop whose capture has every kind of part: loss code, a buffer, attributes, random state, options and objects."""

import collections

import torch
import torch.nn.functional as F
from torch import nn

Batch = collections.namedtuple("Batch", "features labels")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.drop, self.first, self.norm = nn.Dropout(0.1), nn.Linear(4, 8), nn.LayerNorm(8)
        self.head = nn.Linear(8, 3)
        self.register_buffer("gain", torch.ones(4))
        self.first.weight.data *= 100
        self.offset, self.calls = torch.zeros(4), 0

    def forward(self, batch, mode):
        self.calls += 1
        x = batch.features * self.gain + self.offset if mode == "loud" else batch.features
        return self.head(self.norm(self.first(self.drop(x))))


def train(model):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", init_scale=128.0)
    for step in range(3):
        batch = Batch(torch.randn(6, 4), torch.randint(3, (6,)))
        model.offset, model.gain = torch.full([4], 100.0 * step), torch.full([4], 50.0**step)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(batch, mode="loud").float(), batch.labels, reduction="sum") / 6
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
