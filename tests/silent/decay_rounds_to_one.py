"""A linear recurrence takes its forget gate in bf16. Above 0.998 that is exactly 1, and the gate stops learning.

Pattern of https://github.com/osaurus-ai/vmlx-swift/pull/433, moved to training.
"""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 120
EXPECT = None
SILENT = dict(kind="rounding", module="memory", phase="forward")
LENGTH = 1024


class Memory(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed, self.gate, self.value = fixed, nn.Linear(2, 4), nn.Linear(2, 4)
        nn.init.constant_(self.gate.bias, 7.5)

    def forward(self, x):
        logits = self.gate(x)
        keep = (logits.float() if self.fixed else logits).sigmoid()  # origin
        logs = keep.log().cumsum(1)
        return ((logs[:, -1:] - logs).exp() * self.value(x)).sum(1) / 16


class Reader(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.memory, self.head = Memory(fixed), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.memory(x))[:, 0]


def loss_fn(model, batch):
    x, y = batch
    return F.mse_loss(model(x).float(), y)


def build(fixed=False):
    model = Reader(fixed)
    x = torch.randn(STEPS, 16, LENGTH, 2) * 0.5
    y = x[..., 0] @ 0.997 ** torch.arange(LENGTH).flip(0) / 8 + 0.1 * torch.randn(STEPS, 16)
    batches = list(zip(x, y, strict=True))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-2)
    return dict(model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision="bf16-mixed")
