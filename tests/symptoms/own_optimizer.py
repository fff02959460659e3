"""An optimizer divides each gradient by its norm. Behind a layer that starts at zero, the first gradient is zero."""

import torch
from torch import nn


class Normalised(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, dict(lr=lr))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                direction = weight.grad / weight.grad.norm()  # origin
                weight.sub_(direction, alpha=group["lr"])


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
nn.init.zeros_(model[2].weight)
optimizer = Normalised(model.parameters(), 0.01)
for step in range(3):
    features = torch.randn(32, 8)
    with torch.autocast("cpu", torch.bfloat16):
        loss = nn.functional.mse_loss(model(features).float(), features[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
