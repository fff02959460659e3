"""Pure bf16 training. Adam's steps of 0.001 are under half the spacing at 1, so the norm's gains stay exactly 1.

The edit is to hold the weights in fp32. Pattern of https://github.com/vllm-project/speculators/pull/765
"""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 500
EXPECT = None
SILENT = dict(kind="lost_update", module="norm", phase="optimizer")


class Drafter(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64, bias=False), nn.Linear(64, 32, bias=False)
        self.norm, self.head = nn.RMSNorm(32, eps=1e-6), nn.Linear(32, 32, bias=False).requires_grad_(False)

    def forward(self, x):
        hidden = self.down(F.silu(self.up(x)))
        return self.head(self.norm(hidden))


def loss_fn(model, batch):
    x, label = batch
    return F.cross_entropy(model(x).float(), label)


def build(fixed=False):
    model = Drafter()
    x = torch.randn(100, 64, 16)
    batches = list(zip(x, (x @ torch.randn(16, 32)).argmax(-1), strict=True))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    precision = "bf16-mixed" if fixed else "bf16-true"
    return dict(model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision=precision)
