"""Attention fills its padding with -1e9, which torch refuses to convert to half.

Pattern of https://github.com/sktime/pytorch-forecasting/issues/285 (fix: a constant that fits fp16)
"""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 6
RAISES = "RuntimeError"
EXPECT = dict(cause="overflow", phase="forward", module="attend", op="masked_fill", fp32_fixes=True)


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(16, 1)

    def forward(self, states, padding):
        scores = self.score(states)[..., 0]
        scores = scores.masked_fill(padding, -1e9)  # origin
        return (scores.softmax(-1)[..., None] * states).sum(1)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.attend, self.head = nn.Linear(3, 16), Attend(), nn.Linear(16, 1)

    def forward(self, series, padding):
        return self.head(self.attend(self.lift(series).tanh(), padding))


def loss_fn(model, batch):
    series, padding, future = batch
    return F.mse_loss(model(series, padding), future)


def build():
    model = Forecaster()
    batches = [
        (torch.randn(4, 7, 3), torch.arange(7) >= torch.randint(3, 8, (4, 1)), torch.randn(4, 1)) for _ in range(3)
    ]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    return dict(model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision="fp16-mixed")
