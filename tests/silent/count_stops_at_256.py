"""Mean pooling counts the members of each group in the activations' dtype. In bf16 a count stops at 256.

Pattern of https://github.com/pytorch/pytorch/pull/198199 and https://github.com/NVIDIA/Megatron-LM/pull/7081
"""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 120
EXPECT = None
SILENT = dict(kind="rounding", module="pool", phase="forward")


class MeanPool(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x, group):
        ones = x.new_ones(len(x), dtype=torch.float32 if self.fixed else x.dtype)
        sizes = ones.new_zeros(8).index_add_(0, group, ones)  # origin
        totals = F.one_hot(group, 8).to(x.dtype).T @ x
        return totals / sizes[:, None]


class SetRegressor(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.member, self.pool, self.head = nn.Sequential(nn.Linear(2, 8), nn.GELU()), MeanPool(fixed), nn.Linear(8, 1)

    def forward(self, x, group):
        return self.head(self.pool(self.member(x), group))[:, 0]


def loss_fn(model, batch):
    x, group, y = batch
    return F.mse_loss(model(x, group).float(), y)


def build(fixed=False):
    model, batches = SetRegressor(fixed), []
    for _ in range(STEPS):
        centres, group = torch.randn(8, 2), torch.arange(8).repeat_interleave(torch.randint(50, 700, (8,)))
        batches.append(
            (centres[group] + 0.3 * torch.randn(len(group), 2), group, centres.sum(1) + 0.1 * torch.randn(8))
        )
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    return dict(model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision="bf16-mixed")
