"""The jobs and the clock that the benchmarks share."""

import contextlib
import os
import time

import torch
from torch import nn

from ampinspect import Inspector

DEVICE = torch.device(os.environ.get("BENCH_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu"))
MACHINE = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{os.cpu_count()} CPU cores"


def clock():
    """The time, once the device has caught up."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize(DEVICE)
    return time.perf_counter()


def seconds(work):
    start = clock()
    work()
    return clock() - start


def bare_step(job, dtype=None):
    job["optimizer"].zero_grad()
    with torch.autocast(DEVICE.type, dtype) if dtype else contextlib.nullcontext():
        loss = job["loss_fn"](job["model"], job["batches"][0])
    loss.backward()
    job["optimizer"].step()


def stack(blocks):
    """A job of `4 * blocks + 1` tiny modules."""
    layers = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(blocks))
    model, batch = nn.Sequential(*layers).to(DEVICE), torch.randn(4, 8, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    return dict(model=model, batches=[batch], loss_fn=lambda model, x: model(x).mean(), optimizer=optimizer)


def stepped_stack(blocks):
    inspector = Inspector(**stack(blocks), init_scale=1)
    inspector.run(3)
    return inspector
