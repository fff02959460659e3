"""Small models and loops for the tests of `watch`."""

import torch
from torch import nn


def half():
    return torch.autocast("cpu", torch.float16)


def loud_model():
    """Module "1" overflows fp16 on inputs of about 1,000, and not on inputs of about 1."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1))
    model[1].weight.data *= 500
    return model


def batch(loud=False):
    return torch.randn(4, 8) * (1000 if loud else 1)


def square_loss(model, x):
    return model(x).float().square().mean()


def tools(model, init_scale=128.0):
    return torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", init_scale=init_scale)


def update(loss, optimizer, scaler):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
