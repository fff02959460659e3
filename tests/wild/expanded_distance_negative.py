"""Distances are taken as sqrt(x^2 + y^2 - 2xy). Autocast rounds the product, so a near pair's square is negative.

Pattern of https://github.com/lucidrains/vector-quantize-pytorch/issues/106 (moved to fp16; fix: clamp before the sqrt)
"""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 8
UNJUDGED = ["cause"]  # more than one answer is fair
EXPECT = dict(cause="underflow", phase="forward", module="distance", op="sqrt", fp32_fixes=True)


class Distance(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(8 * torch.randn(6, 16))

    def forward(self, z):
        cross = z @ self.codes.T
        squared = z.pow(2).sum(1, keepdim=True) + self.codes.pow(2).sum(1) - 2 * cross
        return squared.sqrt()  # origin


class Assigner(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.distance = nn.Linear(16, 16), Distance()

    def forward(self, x):
        return -self.distance(x + 0.001 * self.shift(x)) / 10


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def build():
    model, labels = Assigner(), torch.arange(6)
    codes = model.distance.codes.detach()
    batches = [(codes + spread * torch.randn(6, 16), labels) for spread in (2, 2, 2, 2, 0.06, 2, 2, 2)]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    return dict(
        model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision="fp16-mixed", init_scale=1024.0
    )
