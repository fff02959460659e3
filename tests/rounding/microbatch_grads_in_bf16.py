"""A bf16 model with fp32 master weights adds hundreds of micro-batch gradients into its bf16 .grad.

The sum stalls, so the source that comes first in each window is under-counted, and the fit is biased towards the
second.
Pattern of https://github.com/linkedin/Liger-Kernel/pull/830 and https://github.com/mlnomadpy/flaxchat/issues/6
(remedy: accumulate in an fp32 buffer).
"""

import copy
import sys

import torch
from torch import nn

EXPECT = dict(kind="silent", module=None)
FIXED = "--fixed" in sys.argv
ACCUMULATE = 768


def window():
    x = torch.randn(ACCUMULATE, 8, 6)
    rater_offset = torch.where(torch.arange(ACCUMULATE) < ACCUMULATE // 2, 1.0, -1.0)
    return x, 0.3 * x.sum(-1, keepdim=True) + rater_offset[:, None, None]


def main():
    torch.manual_seed(0)
    master = nn.Linear(6, 1)
    model = copy.deepcopy(master).bfloat16()
    optimizer = torch.optim.SGD(master.parameters(), 0.4)
    for step in range(6):
        for weight in master.parameters():
            weight.grad = torch.zeros_like(weight)
        running = 0.0
        for index, (x, y) in enumerate(zip(*window(), strict=True)):
            loss = nn.functional.mse_loss(model(x.bfloat16()).float(), y) / ACCUMULATE
            loss.backward()  # origin
            running += loss.item()
            if FIXED or index == ACCUMULATE - 1:
                for weight, half in zip(master.parameters(), model.parameters(), strict=True):
                    weight.grad += half.grad
                    half.grad = None
        optimizer.step()
        model.load_state_dict(master.state_dict())
        print(f"step {step} loss {running:.4f}")
    x = torch.randn(1024, 6)
    with torch.no_grad():
        print(f"score {(master(x) - 0.3 * x.sum(-1, keepdim=True)).abs().mean().item():.4f}")


if __name__ == "__main__":
    main()
