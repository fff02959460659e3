"""Inference in fp16.

A norm squares its input in fp16, the square overflows, and every logit comes out as a finite 0.
"""

import sys

import torch
from torch import nn

EXPECT = dict(kind="silent", module="1")


class Norm(nn.Module):
    def forward(self, x):
        wide = x.float() if "--fixed" in sys.argv else x
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)  # origin


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), Norm(), nn.Linear(16, 4, bias=False))
model[0].weight.data *= 600
model.half().eval()
with torch.inference_mode():
    for _ in range(4):
        print(model(torch.randn(16, 16).half()).argmax(-1).tolist())
