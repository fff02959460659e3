"""Healthy: a GAN whose critic has its own optimizer and scaler, stepped inside the loss. Both start too high."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

STEPS = 24
EXPECT = None


def build():
    maker = nn.Sequential(weight_norm(nn.Linear(4, 16)), nn.SiLU(), nn.Linear(16, 6))
    critic = nn.Sequential(spectral_norm(nn.Linear(6, 16)), nn.LeakyReLU(0.2), spectral_norm(nn.Linear(16, 1)))
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=2e-3)
    critic_scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)

    def loss_fn(model, real):
        made = model["maker"](torch.randn(len(real), 4))
        critic_optimizer.zero_grad()
        with torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"), cache_enabled=False):
            wrong = F.softplus(-model["critic"](real)).mean() + F.softplus(model["critic"](made.detach())).mean()
        with torch.autocast("cpu", enabled=False):
            critic_scaler.scale(wrong).backward()
            critic_scaler.step(critic_optimizer)
            critic_scaler.update()
        return F.softplus(-model["critic"](made)).mean()

    model = nn.ModuleDict(dict(maker=maker, critic=critic))
    optimizer = torch.optim.Adam(maker.parameters(), lr=2e-3)
    batches = [1 + torch.randn(8, 6) for _ in range(4)]
    return dict(
        model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision="fp16-mixed", init_scale=2.0**24
    )
