"""Run by test_parallelism.py under torchrun: one small job, spread over two ranks in several ways, with several faults.

`blocks.0` is the first stage of the pipeline, and rank 0's expert gets the first half of each rank's batch.
"""

import datetime
import json
import logging
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import ampinspect

STEPS = 12


class Scenario(NamedTuple):
    kind: str
    fault: str | None  # on rank 1's batches, from step 3 on
    loop: str = "skips"  # a bad step after backward; or it "stops" before backward, "applies" it, or has a "scaler"
    when: str = "always"  # or "once", or on each rank "in turn"
    trace: bool = False

    def __str__(self):
        return " ".join(map(str, self[:4])) + " traced" * self.trace


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        received = torch.empty_like(x)
        dist.all_to_all_single(received, x.contiguous())
        return received

    backward = forward


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        total = x.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(_, gradient):
        return gradient


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.up = nn.Linear(16, 31, bias=False)  # 31 rows do not split evenly
        self.down = nn.Linear(31, 16, bias=False)
        self.before = Exchange.apply if kind == "experts" else torch.positive
        self.after = {"experts": Exchange.apply, "partial sums": Sum.apply}.get(kind, torch.positive)

    def forward(self, x):
        hidden = nn.functional.leaky_relu(self.up(self.before(x)))
        update = self.down(hidden)  # overflow
        size = update.float().square().sum(-1, keepdim=True).sqrt()  # sqrt
        return x + self.after(update) + size * 1e-3


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.blocks = nn.ModuleDict({"0": Block(kind), "1": Block(kind)})
        self.head = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 1))
        self.blocks["0"].down.weight.data *= 100

    def forward(self, x):
        with torch.autocast("cpu", torch.float16):
            for block in self.blocks.values():
                x = block(x)
            return self.head(x).float()


def line_of(mark):
    lines = Path(__file__).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"  # {mark}"))


def spread(model, kind):
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if kind == "fsdp1":
        wrapping = ModuleWrapPolicy([Block])
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), auto_wrap_policy=wrapping)
    if kind == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        for part in (*model.blocks.values(), model):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    if kind == "pipeline":
        del model.blocks[str(1 - dist.get_rank())]
        model.head = model.head if dist.get_rank() else nn.Identity()
    return model


def pipelined(model):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank = dist.get_rank()
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, lambda output, _: output.square().mean())

    def run(x):
        losses = [torch.zeros(())]
        if rank:
            schedule.step(target=x, losses=losses)
        else:
            schedule.step(x)
        return sum(losses)

    return run


def batch(scenario, step):
    x = torch.randn(8, 16)
    faulty_rank = {"in turn": step % 2}.get(scenario.when, 0 if scenario.kind == "pipeline" else 1)
    is_due = step == 3 if scenario.when == "once" else step >= 3
    if is_due and dist.get_rank() == faulty_rank and scenario.fault:
        x[0] = {"overflow": x[0].sign() * 20_000, "sqrt": 0, "data": torch.nan}[scenario.fault]
    return x


def on_any_rank(tensors):
    """Whether some rank has NaN or inf."""
    shards = [one.to_local() if hasattr(one, "to_local") else one for one in tensors if one is not None]
    is_bad = torch.tensor(float(not all(one.isfinite().all() for one in shards)))
    dist.all_reduce(is_bad)
    return bool(is_bad)


def train(scenario):
    torch.manual_seed(0)
    model = spread(Net(scenario.kind), scenario.kind)
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, enabled=scenario.loop == "scaler")
    run_pipeline = pipelined(model) if scenario.kind == "pipeline" else None
    torch.manual_seed(1 + dist.get_rank())
    losses = []
    for step in range(STEPS):
        x = batch(scenario, step)
        loss = run_pipeline(x) if run_pipeline else model(x).square().mean()
        losses.append(loss.detach())
        if scenario.loop == "stops" and on_any_rank([loss]):
            continue
        if not run_pipeline:
            scaler.scale(loss).backward()
        if not (scenario.loop == "skips" and on_any_rank([loss, *(one.grad for one in model.parameters())])):
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()
    return repr(torch.stack(losses).tolist())


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def watched(scenario, out, printed):
    start = collectives()
    bare = train(scenario)
    middle = collectives()
    printed.clear()
    spy = mock.patch.object(dist, "gather", wraps=dist.gather)
    with spy as gather, ampinspect.watch(out=out, trace=scenario.trace) as watcher:
        losses = train(scenario)
    added = collectives() - middle - (middle - start)
    dist.barrier()
    return dict(
        is_unharmed=losses == bare,
        added_collectives=added,
        has_gathered=any(call.args[1] for call in gather.call_args_list),
        failures=[[one.step, one.rank, one.module, one.line, one.cause] for one in watcher.failures],
        printed=list(printed),
        text=str(watcher),
    )


SCENARIOS = [
    *(Scenario(kind, "overflow") for kind in ("fsdp1", "fsdp2", "experts", "partial sums", "pipeline")),
    *(Scenario(kind, "overflow", when="once", trace=True) for kind in ("ddp", "fsdp2", "experts", "pipeline")),
    Scenario("experts", "overflow", "stops"),
    Scenario("experts", "overflow", "stops", "once", trace=True),
    Scenario("experts", "overflow", when="in turn"),
    Scenario("experts", "overflow", when="once"),
    Scenario("ddp", "overflow", "scaler", "once", trace=True),
    Scenario("pipeline", "overflow", when="once"),
    Scenario("pipeline", "overflow", "applies", "once"),
    *(Scenario(kind, "sqrt", loop, "once") for kind in ("ddp", "fsdp1", "fsdp2") for loop in ("skips", "applies")),
    *(Scenario(kind, "sqrt", "applies", "once", True) for kind in ("ddp", "fsdp1", "fsdp2", "experts", "pipeline")),
    *(Scenario(kind, "data", "applies", "once", trace) for kind in ("ddp", "fsdp2") for trace in (False, True)),
    *(Scenario(kind, None, trace=trace) for kind in ("fsdp2", "experts", "pipeline") for trace in (False, True)),
    Scenario("ddp", None, "scaler"),
    Scenario("ddp", None, "scaler", trace=True),
]
if torch.__version__ < "2.6":  # its FSDP2 needs CUDA, and its pipeline the shapes beforehand
    SCENARIOS = [one for one in SCENARIOS if one.kind not in ("fsdp2", "pipeline")]


def main(out):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    printed = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: printed.append(record.getMessage())
    logging.getLogger("ampinspect").addHandler(handler)
    results = {str(one): watched(one, out / str(one), printed) for one in SCENARIOS}
    (out / f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
