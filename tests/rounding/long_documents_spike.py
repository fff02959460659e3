"""A bf16 loss and grad-norm spike with no NaN, which fp32 does not have."""

import sys

import torch
from torch import nn

EXPECT = dict(kind="spike", source="precision", step=60, module="pool")


class Pool(nn.Module):
    def forward(self, h, group):  # mean over each document; a bf16 count stops at 256
        ones = h.new_ones(len(h))
        sizes = ones.new_zeros(4).index_add_(0, group, ones)  # origin
        sums = torch.zeros(4, h.shape[1]).index_add_(0, group, h.float())
        return sums / sizes[:, None]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.pool, self.head = nn.Linear(16, 32), Pool(), nn.Linear(32, 1)

    def forward(self, x, group):
        return self.head(self.pool(self.embed(x), group)).squeeze(-1)


torch.manual_seed(0)
model = Net()
opt = torch.optim.AdamW(model.parameters(), 1e-2)
for step in range(70):
    n = 8192 if step == 60 else 64  # one batch of long documents
    centre = torch.randn(4, 16)
    group = torch.arange(4).repeat_interleave(n)
    x = centre[group] + 0.1 * torch.randn(4 * n, 16)
    with torch.autocast("cpu", torch.bfloat16, enabled="--fixed" not in sys.argv):
        loss = (model(x, group).float() - centre[:, 0]).square().mean()
    opt.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    if step in (58, 59, 60, 61):
        print(f"step {step} loss {loss.item():.4g} grad_norm {norm.item():.4g}")
