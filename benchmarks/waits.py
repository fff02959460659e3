"""How often the host waits for the device in each mode, counted by the pretend GPUs of the tests.

A count depends on no machine's speed. Nothing here runs on a real GPU.
"""

import contextlib
import functools
import sys

import pretend_gpu
import torch
import transformers
from pretend_gpu import counting

import ampinspect
from ampinspect import Inspector
from ampinspect.session.detail import FIRST_STEPS

STEPS = 50  # enough for the work that `watch` does now and then


def gpt2():
    torch.manual_seed(0)
    words = dict(vocab_size=256, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4, n_embd=64, n_head=4, **words)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=False)
    tokens = torch.randint(256, (4, 16)).cuda()
    return dict(model=model, batches=[tokens], loss_fn=lambda model, x: model(x, labels=x).loss, optimizer=optimizer)


def waits(work):
    with counting() as counted:
        work()
    return counted.syncs


def for_each_step(train, steps=STEPS):
    train(min(steps, FIRST_STEPS))
    return waits(lambda: train(steps)) / steps


def plain_loop(job, scaler, steps):
    for _ in range(steps):
        job["optimizer"].zero_grad()
        with torch.autocast("cuda"):
            loss = job["loss_fn"](job["model"], job["batches"][0])
        scaler.scale(loss).backward()
        scaler.step(job["optimizer"])
        scaler.update()


def in_a_loop(watched=True, steps=STEPS, **options):
    job = gpt2()
    scaler = torch.amp.GradScaler(init_scale=256)
    parts = job["model"], job["optimizer"], scaler
    with ampinspect.watch(*parts, max_captures=0, **options) if watched else contextlib.nullcontext():
        return for_each_step(functools.partial(plain_loop, job, scaler), steps)


def by_the_model():
    job = gpt2()
    return waits(lambda: job["loss_fn"](job["model"], job["batches"][0]).backward())


def by_run(**options):
    with Inspector(**gpt2(), init_scale=256, **options) as inspector:
        return for_each_step(inspector.run)


def by_step():
    with Inspector(**gpt2(), init_scale=256) as inspector:
        return for_each_step(lambda steps: [inspector.step() for _ in range(steps)])


MODES = {
    "the model's own code, which every row includes": by_the_model,
    "a plain loop with a GradScaler": functools.partial(in_a_loop, watched=False),
    "that loop under watch": in_a_loop,
    "under watch(trace=True)": functools.partial(in_a_loop, steps=5, trace=True),
    "under watch(audit=True)": functools.partial(in_a_loop, steps=1, audit=True),
    "Inspector.step": by_step,
    "Inspector.run": by_run,
    "Inspector.run in bf16": functools.partial(by_run, precision="bf16-mixed"),
    "Inspector.run with rewind=False": functools.partial(by_run, rewind=False),
}


def report_actions():
    job = gpt2()
    with Inspector(**job, init_scale=256) as inspector:
        inspector.run(3)
        print(f"  headroom(): {waits(inspector.headroom)}")
        block = job["model"].transformer.h[1].mlp
        block.c_fc.weight.data *= 100
        block.c_proj.weight.data *= 1e6
        print(f"  a failed step and its diagnosis: {waits(lambda: inspector.run(1))}")
        assert inspector.diagnosis.cause == "overflow"
        print(f"  suggest_fix(3): {waits(lambda: inspector.suggest_fix(3))}")


if __name__ == "__main__":
    if pretend_gpu.obstacle():
        print(f"No waits were counted: {pretend_gpu.obstacle()}.")
        sys.exit()
    pretend_gpu.install()
    transformers.logging.set_verbosity_error()
    print("Waits for each step of a 4-layer GPT-2 on a pretend GPU, in fp16 unless the row says otherwise")
    for name, count in MODES.items():
        print(f"  {name}: {count():.2f}", flush=True)
    print("Waits for each action")
    report_actions()
