"""The figures in docs/performance.md. Run it as `make bench`, or name parts: steps, search, dashboard."""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import plain_loop
import torch
from helpers import TESTS
from lab import KERNEL_IDLE, notebook_page, run_next_cell
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from ampinspect import Inspector
from ampinspect.precision.cuda_on_cpu import cuda_numerics
from ampinspect.precision.patch import set_fp32

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def seconds(work):
    start = time.perf_counter()
    work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def bare_step(job, dtype=None):
    job["optimizer"].zero_grad()
    with torch.autocast(DEVICE.type, dtype) if dtype else contextlib.nullcontext():
        loss = job["loss_fn"](job["model"], job["batches"][0])
    loss.backward()
    job["optimizer"].step()


def gpt2(layers, width, shape):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=2048, n_layer=layers, n_embd=width, n_head=4, bos_token_id=0, eos_token_id=0, use_cache=False)
    model, tokens = GPT2LMHeadModel(config).to(DEVICE), torch.randint(2048, shape, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    return dict(model=model, batches=[tokens], loss_fn=lambda model, x: model(x, labels=x).loss, optimizer=optimizer)


def steps():
    """Mean of 50 steps, taken in turn so that each contender meets the same machine."""
    for name, size in dict(wide=(4, 384, (8, 128)), deep=(24, 64, (2, 32))).items():
        bare, patched, inspector = gpt2(*size), gpt2(*size), Inspector(**gpt2(*size), precision="bf16-mixed")
        set_fp32(patched["model"], {"transformer.h.0.mlp.c_proj": ""})
        contenders = [lambda job=job: bare_step(job, torch.bfloat16) for job in (bare, patched)] + [inspector.step]
        with cuda_numerics(DEVICE):
            times = [[seconds(work) for work in contenders] for _ in range(53)][3:]
        base, with_patch, observed = map(statistics.mean, zip(*times, strict=True))
        print(
            f"{name}: bare step {base * 1e3:.0f} ms, patched {with_patch / base:.2f}x, Inspector.step {observed / base:.2f}x"
        )


def search():
    case = plain_loop.load(TESTS / "real/flan_t5_small.py")
    job = case.build()
    job["model"].to(DEVICE)
    job["batches"] = [{name: tensor.to(DEVICE) for name, tensor in job["batches"][0].items()}]
    base = statistics.mean([seconds(lambda: bare_step(job)) for _ in range(12)][2:])
    torch.manual_seed(0)
    inspector = Inspector(**case.build())
    print(
        f"flan-t5-small: fp32 step {base:.2f} s, run to a diagnosis {seconds(lambda: inspector.run(1)) / base:.0f} steps"
    )
    for count in (8, 20):
        print(f"  suggest_fix({count}): {seconds(lambda count=count: inspector.suggest_fix(count)) / base:.0f} steps")


def large_inspector():
    """2,001 modules, three steps in."""
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(500))
    model = nn.Sequential(*blocks)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inspector = Inspector(model, [torch.randn(4, 8)], lambda model, x: model(x).mean(), optimizer, init_scale=1)
    inspector.run(3)
    return inspector


def dashboard():
    """As a user sees it: from the key press or click in JupyterLab until the page has changed."""
    setup = (
        f"import sys; sys.path.append({str(Path(__file__).parent)!r})\nfrom run import *\ninspector = large_inspector()"
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        notebook_page(Path(folder), [setup, "inspector", "_ = inspector.step()"]) as page,
    ):
        live = page.locator(".amp.widget-vbox")

        def until(text, action):
            page.wait_for_function(KERNEL_IDLE)
            script = "text => document.querySelector('.amp.widget-vbox')?.textContent.includes(text)"
            return seconds(lambda: (action(), page.wait_for_function(script, arg=text)))

        run_next_cell(page)
        print(f"dashboard, 2,001 modules: appears in {until('gradient norm', lambda: run_next_cell(page)):.2f} s")
        print(f"  next page {until('13 to 24', live.get_by_role('button', name='Next').click):.2f} s")
        print(f"  filter {until('of 4', lambda: live.get_by_placeholder('Filter').fill('499')):.2f} s")
    inspector = large_inspector()
    inspector._repr_mimebundle_()
    print(
        f"  redraw of every panel, in the kernel {statistics.median(seconds(inspector._dashboard) for _ in range(5)):.2f} s"
    )
    print(f"  a step and its redraw {seconds(inspector.step):.2f} s")


if __name__ == "__main__":
    print(
        f"torch {torch.__version__} on {torch.cuda.get_device_name() if DEVICE.type == 'cuda' else f'{os.cpu_count()} CPU cores'}"
    )
    for part in sys.argv[1:] or ["steps", "search", "dashboard"]:
        {"steps": steps, "search": search, "dashboard": dashboard}[part]()
