"""The usual training loop, which can be put under a watcher."""

import contextlib

import torch
from torch import nn


def train(job, around=None, *, steps=4, dtype=torch.float16, scaled=True, micro=1, clip=None, call=None, between=None):
    """A usual loop. Returns the watcher and everything that training changed."""
    model, optimizer = job["model"], job["optimizer"]
    scaler = torch.amp.GradScaler("cpu", init_scale=job["init_scale"], enabled=scaled)
    with around(model, optimizer, scaler) if around else contextlib.nullcontext() as watcher:
        for step in range(steps):
            optimizer.zero_grad()
            for part in range(micro):
                with torch.autocast("cpu", dtype):
                    loss = job["loss_fn"](call or model, job["batches"][(step * micro + part) % len(job["batches"])])
                scaler.scale(loss / micro).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            if between:
                between(model)
    return watcher, (model.state_dict(), optimizer.state_dict(), torch.get_rng_state(), scaler.state_dict())
