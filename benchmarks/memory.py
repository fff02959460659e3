"""The memory of a diagnosis and a fix search, above that of plain training, for each parameter.

Each run has a process of its own, and reports the most that was ever resident in it, or allocated on its GPU.
"""

import argparse
import multiprocessing
import resource
import sys

import torch
from common import DEVICE, MACHINE, bare_step
from torch import nn

from ampinspect import Inspector
from ampinspect.numerics.autocast import cuda_numerics

WIDTH = 1024


def job_of(layers, frozen):
    """Its first layer overflows fp16 on the fourth batch, when Adam has its state."""
    torch.manual_seed(0)
    body = [nn.Linear(WIDTH, WIDTH, bias=False, device=DEVICE).requires_grad_(not frozen) for _ in range(layers)]
    blocks = [nn.Sequential(nn.LayerNorm(WIDTH, elementwise_affine=False), layer) for layer in body]
    model = nn.Sequential(nn.Linear(4, WIDTH), *blocks).to(DEVICE)
    model[0].weight.data *= 100
    batches = [torch.randn(8, 4, device=DEVICE) * size for size in (1, 1, 1, 5000)]
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-5)
    return dict(model=model, batches=batches, loss_fn=lambda m, x: m(x).float().square().mean(), optimizer=optimizer)


def peak_bytes(layers, frozen, searching):
    job = job_of(layers, frozen)
    if searching:
        inspector = Inspector(**job, device=DEVICE)
        assert inspector.run(4).cause == "overflow" and inspector.suggest_fix(5).modules
    else:
        with cuda_numerics(DEVICE):
            for _ in range(4):
                bare_step(job, torch.float16)
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=128, help="each has a million parameters")
    layers = parser.parse_args().layers
    print(f"torch {torch.__version__} on {MACHINE}, {layers * WIDTH**2 / 1e6:.0f}M parameters")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind in ("trained", "frozen"):
            plain, ours = (pool.apply(peak_bytes, (layers, kind == "frozen", searching)) for searching in (False, True))
            each = (ours - plain) / (layers * WIDTH**2)
            print(f"  {kind}: {plain / 2**20:,.0f} MiB plain, {ours / 2**20:,.0f} MiB searching: {each:.1f} bytes each")
