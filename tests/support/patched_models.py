"""A model that needs the fp32 patch. Run as a script, it is one rank of a two-process test."""

import datetime
import os
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampinspect

KEPT = "blocks.0.ffn"


class Block(nn.Module):
    def __init__(self, graph_break):
        super().__init__()
        self.graph_break, self.norm = graph_break, nn.LayerNorm(8)
        self.ffn = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
        self.ffn.register_buffer("unused", torch.ones(1))

    def forward(self, x):
        residual = x.clone()
        if self.graph_break:
            torch._dynamo.graph_break()
        residual += self.ffn(self.norm(x))
        return residual


class Net(nn.Module):
    """Its first block adds about 500,000 to the residual stream."""

    def __init__(self, loud=True, reentrant=None, graph_break=False):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant, self.embed = reentrant, nn.Linear(8, 8)
        self.blocks = nn.ModuleList(Block(graph_break) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 2)
        for layer in self.blocks[0].ffn[::2] if loud else ():
            layer.weight.data *= 1000

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(self.norm(x))


def run(model, half, cast=True):
    """The output and the first layer's gradient: in a half model, under autocast, or with `None` in fp32."""
    x = torch.linspace(-1, 1, 32).view(4, 8).sin()
    if half:
        x, _ = x.half(), cast and model.half()
    with torch.autocast("cpu", torch.float16, enabled=half is False):
        output = model(x)
    output.float().mean().backward()
    return output.detach(), next(model.parameters()).grad


def one_rank(config, port, rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timeout = datetime.timedelta(seconds=120)
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timeout, 2, int(rank))
    mesh = init_device_mesh("cpu", (2,))

    def sharded(model, half):
        policy = MixedPrecisionPolicy(torch.float16 if half else None, torch.float32)
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh, mp_policy=policy)
        return model

    def check(name, model, half):
        output, gradient = run(model, half, cast=False)
        gradient = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient
        expected = run(ampinspect.apply(Net(), config), half)
        torch.testing.assert_close((output, gradient), expected, atol=2e-3, rtol=2e-3, check_dtype=False)
        print(name, "matches")

    for half in (False, True):
        ddp = nn.parallel.DistributedDataParallel(Net().half() if half else Net())
        check("DDP", ampinspect.apply(ddp, config), half)
        check("FSDP2, patched first", sharded(ampinspect.apply(Net(), config), half), half)
        check("FSDP2, sharded first", ampinspect.apply(sharded(Net(), half), config), half)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
