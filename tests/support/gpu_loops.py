"""Small jobs and a plain fp16 loop for the tests in gpu/."""

import contextlib
import os
import subprocess
import sys

import pretend_gpu
import torch
from helpers import Apply, overflowing_job

import ampinspect
from ampinspect.nested import map_tensors


def job_with(wrap, **changes):
    """`overflowing_job`, with `wrap(model)` as its model."""
    job = overflowing_job()
    model = wrap(job["model"])
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return job | dict(model=model, optimizer=torch.optim.AdamW(trained)) | changes


def to(device):
    return Apply(lambda x: x.to(device))


def train(job, move=True, watch=True, **options):
    """Train on each batch once. Returns the watcher."""
    model, optimizer = job["model"].cuda() if move else job["model"], job["optimizer"]
    scaler = torch.amp.GradScaler(init_scale=128)
    with ampinspect.watch(model, optimizer, scaler, **options) if watch else contextlib.nullcontext() as watcher:
        for batch in map_tensors(torch.Tensor.cuda, job["batches"]):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = job["loss_fn"](model, batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return watcher


def child_environment():
    """That of a new process with the same GPUs."""
    return os.environ | (pretend_gpu.environment() if pretend_gpu.counters else {})


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=child_environment(), capture_output=True, text=True)
