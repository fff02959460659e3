"""Run by test_audited_ranks.py under torchrun. Each rank writes what its audit saw under each kind of parallelism."""

import contextlib
import json
import sys
from pathlib import Path

import torch
from helpers import CPU_FSDP2
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import ampinspect

KINDS = ["ddp", "flat", *(["fsdp"] if CPU_FSDP2 else [])]


class Clock(nn.Module):
    def forward(self, times):
        angles = times @ torch.linspace(0, 1, 8)[None]
        return angles.sin()


class Collectives(TorchDispatchMode):
    """Lists those that come past all other modes."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in op.namespace:
            self.seen.append(str(op))
        return op(*args, **kwargs or {})


def wrapped(kind, model):
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if kind == "flat":
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    return torch.distributed.fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def train(kind, largest, watching):
    torch.manual_seed(0)
    model = wrapped(kind, nn.Sequential(Clock(), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(torch.distributed.get_rank())
    losses = []
    with Collectives() as collectives, watching() as watcher:
        for _ in range(5):
            with torch.autocast("cpu", torch.bfloat16):
                loss = (model(largest * torch.rand(32, 1)).float() - 1).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total = loss.detach().clone()
            torch.distributed.all_reduce(total)
            losses.append(total.item())
    findings = [one.to_dict() for one in watcher.findings] if watcher else []
    return dict(losses=losses, collectives=collectives.seen, findings=findings, text=str(watcher))


def main(out):
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    results = {}
    for kind in KINDS:
        largest = 4000 if rank else 1
        results[kind] = dict(
            bare=train(kind, largest, contextlib.nullcontext),
            audited=train(kind, largest, lambda kind=kind: ampinspect.watch(audit=True, out=out / kind)),
        )
    (out / f"rank{rank}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
