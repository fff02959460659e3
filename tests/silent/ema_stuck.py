"""The averaged copy, the one that ships, is cast with the model. Its steps of 0.2% round away. Training looks fine.

Judge it by `metric`. The edit is to hold the weights in fp32.
Pattern of https://github.com/d8ahazard/sd_dreambooth_extension/pull/1417
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 1200
EXPECT = None
SILENT = dict(kind="lost_update", module=("average.0", "average.2"), phase="optimizer")


class Averaged(nn.Module):
    def __init__(self):
        super().__init__()
        self.live = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
        self.average = copy.deepcopy(self.live).requires_grad_(False)

    @torch.no_grad()
    def follow(self):
        for slow, fast in zip(self.average.parameters(), self.live.parameters(), strict=True):
            slow.lerp_(fast.to(slow.dtype), 0.002)  # origin


def loss_fn(model, batch):
    x, label = batch
    model.follow()
    return F.cross_entropy(model.live(x).float(), label)


def metric(model, batch):
    return F.cross_entropy(model.average(batch[0]), batch[1])


def build(fixed=False):
    model = Averaged()
    x = torch.randn(100, 32, 8)
    batches = list(zip(x, (x @ torch.randn(8, 4) + torch.randn(100, 32, 4)).argmax(-1), strict=True))
    optimizer = torch.optim.Adam(model.live.parameters(), lr=2e-2)
    precision = "bf16-mixed" if fixed else "bf16-true"
    return dict(model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision=precision)
