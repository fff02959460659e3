"""Validation adds each batch's bf16 loss to a bf16 total, which stops growing.

The mean then looks the same in each epoch, so early stopping ends the run too soon and keeps an early checkpoint.
Pattern of https://github.com/pytorch/xla/pull/2425 (the early stopping is ours; remedy: add the losses up in fp32).
"""

import copy
import sys

import torch
from torch import nn

EXPECT = dict(kind="silent", module=None)
FIXED = "--fixed" in sys.argv


@torch.no_grad()
def validate(model, x, y):
    total = 0
    for features, label in zip(x.split(1), y.split(1), strict=True):
        loss = nn.functional.cross_entropy(model(features.bfloat16()), label)
        total += loss.float() if FIXED else loss  # origin
    return float(total) / len(x)


def main():
    torch.manual_seed(0)
    x = torch.randn(2800, 16)
    y = (x @ torch.randn(16, 40)).argmax(1)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 40)).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3)
    best, best_model, waited = float("inf"), None, 0
    for epoch in range(12):
        for rows in torch.randperm(2000)[:256].split(64):
            loss = nn.functional.cross_entropy(model(x[rows].bfloat16()).float(), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        val = validate(model, x[2000:], y[2000:])
        print(f"epoch {epoch} train {loss.item():.4f} val {val:.4f}")
        if val < best - 0.02:
            best, best_model, waited = val, copy.deepcopy(model), 0
        elif (waited := waited + 1) == 2:
            print("stopping early")
            break
    with torch.no_grad():
        print(f"score {nn.functional.cross_entropy(best_model.float()(x[2000:]), y[2000:]).item():.4f}")


if __name__ == "__main__":
    main()
