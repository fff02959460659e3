"""Run by test_deepspeed.py on two ranks. Each writes what it saw in each scenario."""

import contextlib
import json
from pathlib import Path

import deepspeed
import torch
from torch import nn

import ampinspect
from ampinspect.patch.config import config_of


def step(engine):
    try:
        engine.step()
    except Exception as error:
        if "already at minimum" not in str(error):
            raise
        return False
    return True


def train(stage, give=None, fault="forward", patch=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1))
    model[1].weight.data *= 500
    if patch:
        ampinspect.apply(model, "patch.json")
    optimizer, rank = torch.optim.Adam(model.parameters(), 1e-3), torch.distributed.get_rank()
    early = ampinspect.watch(model, optimizer, **options) if give == "before" else None
    zero = dict(stage=stage, reduce_bucket_size=1000, allgather_bucket_size=1000)
    sizes = dict(train_micro_batch_size_per_gpu=4, gradient_accumulation_steps=2, steps_per_print=1000)
    config = sizes | dict(fp16=dict(enabled=True), zero_optimization=zero, gradient_clipping=1.0)
    engine, wrapper, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    given = dict(engine=[engine], inner=[model, wrapper], found=[]).get(give)
    watcher, losses = early or (None if given is None else ampinspect.watch(*given, **options)), []
    with watcher or contextlib.nullcontext():
        for batch in range(99 if fault == "backward" else 32):
            x = torch.randn(4, 8, generator=torch.Generator().manual_seed(batch + 100 * rank))
            is_bad = rank == 1 and batch in (20, 30)
            y = engine((x * (1000 if is_bad and fault == "forward" else 1)).half()).float()
            loss = y.square().mean() + ((y * 0).sqrt().sum() if (rank, fault) == (1, "backward") and batch >= 20 else 0)
            engine.backward(loss)
            gave_up = not step(engine)
            losses.append(loss.item())
            if watcher and (batch == 21 or gave_up):
                torch.distributed.barrier()
                watcher.failures  # noqa: B018 - a real step takes long enough for the other rank's news to arrive
            if gave_up:
                break
    found = watcher and watcher.diagnosis
    return dict(
        losses=list(map(str, losses)),
        weights=str([weight.sum().item() for weight in model.parameters()]),
        found=found and [found.step, found.rank, found.module, found.phase, found.op],
        scales=watcher and [record.scale for record in watcher.history],
        last_scale=engine.optimizer.loss_scale,
        kept=config_of(model).patch.modules,
        text=str(watcher),
    )


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    scenarios = {f"{stage} {give}": dict(stage=stage, give=give) for stage in (1, 2, 3) for give in (None, "engine")}
    scenarios |= {f"2 {give}": dict(stage=2, give=give) for give in ("inner", "before", "found")}
    scenarios |= {f"{stage} patched": dict(stage=stage, patch=True) for stage in (1, 2, 3)}
    scenarios |= {f"{stage} heals": dict(stage=stage, give="engine", on_failure="heal") for stage in (1, 2)}
    scenarios |= {f"2 {fault}": dict(stage=2, give="engine", fault=fault) for fault in ("backward", "healthy")}
    # Stage 3 goes last, because it replaces torch's linear for good.
    results = {name: train(**options) for name, options in sorted(scenarios.items())}
    Path(f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
