"""A residual branch starts at zero and is under spectral norm, so its weight is divided by a singular value of 0.

The division is in torch's own code; the marked line is the last of the user's.
Pattern of https://github.com/pytorch/pytorch/issues/20192 (no precision named; remedy: a non-zero initial weight)
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

STEPS = 4
EXPECT = dict(
    cause="invalid_op",
    phase="forward",
    op="div",
    fp32_fixes=False,
    module=("blocks.1.out", "blocks.1.out.parametrizations.weight.0"),
)


class Block(nn.Module):
    def __init__(self, start_at_zero):
        super().__init__()
        out = nn.Conv2d(4, 4, 1)
        if start_at_zero:
            nn.init.zeros_(out.weight)
        self.conv, self.out = spectral_norm(nn.Conv2d(4, 4, 3, padding=1)), spectral_norm(out)

    def forward(self, x):
        hidden = F.leaky_relu(self.conv(x), 0.2)
        return x + self.out(hidden)  # origin


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(False), Block(True)), spectral_norm(nn.Linear(4, 1))

    def forward(self, images):
        return self.head(self.blocks(images).mean((2, 3)))


def loss_fn(model, real):
    return F.relu(1 - model(real)).mean() + F.relu(1 + model(torch.randn_like(real))).mean()


def build():
    model = Critic()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-4)
    batches = [torch.rand(4, 4, 6, 6) for _ in range(4)]
    return dict(model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision="fp16-mixed")
