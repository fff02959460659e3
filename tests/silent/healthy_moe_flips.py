"""Healthy: a top-2 mixture of experts. Rounding sends a few tokens to another expert, which moves its gradient."""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 150
EXPECT = None
SILENT = None


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 8), nn.Linear(16, 128)

    def forward(self, x):
        top, choice = self.router(x).topk(2)
        outputs = F.gelu(self.experts(x)).unflatten(-1, (8, 16))
        picked = outputs.gather(1, choice[..., None].expand(-1, -1, 16))
        return x + (picked * top.softmax(-1)[..., None]).sum(1)


def loss_fn(model, batch):
    x, label = batch
    return F.cross_entropy(model(x).float(), label)


def build(fixed=False):
    model = nn.Sequential(nn.Linear(8, 16), MoE(), nn.LayerNorm(16), MoE(), nn.Linear(16, 4))
    x = torch.randn(STEPS, 64, 8)
    labels = ((x @ torch.randn(8, 4)).abs() + 0.5 * torch.randn(STEPS, 64, 4)).argmax(-1)
    batches = list(zip(x, labels, strict=True))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    return dict(
        model=model,
        batches=batches,
        loss_fn=loss_fn,
        optimizer=optimizer,
        precision="bf16-mixed",
    )
