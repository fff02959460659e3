"""A small GAN, as a job."""

import torch
import torch.nn.functional as F
from helpers import state_of
from torch import nn


def gan(loud_at=None, **changes):
    """Layer `g.1` overflows on the batch `loud_at`."""
    torch.manual_seed(0)
    g = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.1), nn.Linear(8, 2))
    g[1].weight.data *= 500
    models = dict(g=g, d=nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)))
    optimizers = [torch.optim.Adam(models[name].parameters(), 1e-2, eps=1e-4) for name in "dg"]
    batches = [torch.randn(4, 8) * (1000 if n == loud_at else 1) for n in range(8)]

    def loss_fn(models, x):
        fake = models["g"](x)
        yield models["d"](fake.detach()).float().square().mean(), optimizers[0]
        yield F.softplus(-models["d"](fake).float()).mean(), optimizers[1]

    return dict(model=models, batches=batches, loss_fn=loss_fn, optimizer=optimizers, init_scale=128.0) | changes


def gan_state(job):
    return state_of(dict(model=nn.ModuleDict(job["model"]))), [state_of(dict(optimizer=o)) for o in job["optimizer"]]
