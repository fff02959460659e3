"""Run by test_ranks.py under torchrun. Each rank writes what it saw in each scenario. `flat` is FSDP1."""

import contextlib
import datetime
import json
import sys
import time

import torch
from helpers import CASES, CPU_FSDP2
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import ampinspect
from ampinspect.patch.config import config_of

if CPU_FSDP2:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

MOE, RARE_TOKEN = CASES["moe_gate_exp_overflow"], 11


def build():
    """The mixture of experts, with a gate that overflows on one rare token."""
    torch.manual_seed(0)
    model = MOE.Translator()
    with torch.no_grad():
        usual, rare = model.encoder.below(torch.arange(12)).split([11, 1])
        model.encoder.moe.gate.weight[0] = torch.linalg.pinv(torch.cat([usual, rare])) @ (
            14 * torch.eye(12)[RARE_TOKEN]
        )
    return model


class Talkative(nn.Module):
    def forward(self, x):
        torch.distributed.all_reduce(torch.ones(1))
        return x


def train(kind, out, faulty_rank=1, watching=(0, 1), give="all", init_scale=128.0, **options):
    rank, model, heals = torch.distributed.get_rank(), build(), options.get("on_failure") == "heal"
    if kind == "fsdp":
        mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.float16, torch.float32)
        for part in (model.encoder.moe, model):
            fully_shard(part, mesh=mesh, mp_policy=policy)
    elif kind.startswith("flat"):
        wrapping = dict(auto_wrap_policy=ModuleWrapPolicy([type(model.encoder.moe)]), use_orig_params="orig" in kind)
        half = MixedPrecision(torch.float16, torch.float32)
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), mixed_precision=half, **wrapping)
    else:
        model.encoder.above.extend([Talkative()] * (kind == "talkative"))
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, losses, raised = torch.optim.SGD(model.parameters(), lr=1e-4), [], False
    is_sharded, watcher = kind == "fsdp" or kind.startswith("flat"), None
    scaler = torch.amp.GradScaler("cpu", init_scale=init_scale, enabled=not is_sharded)
    if rank in watching:
        given = dict(all=[model, optimizer, scaler], inner=[model.module if kind == "flat" else model, optimizer])
        watcher = ampinspect.watch(*given.get(give, []), out=out, **options)
    try:
        with watcher or contextlib.nullcontext():
            for step in range(5):
                optimizer.zero_grad()
                for part in range(2):
                    tokens = (torch.arange(8) + step + rank) % RARE_TOKEN
                    tokens[3] = (
                        RARE_TOKEN
                        if step >= 3 and (part, rank) == (0, faulty_rank) and (step == 3 or heals)
                        else tokens[3]
                    )
                    local = model.no_sync() if not (is_sharded or part) else contextlib.nullcontext()
                    with local:
                        with torch.autocast("cpu", torch.float16, enabled=not is_sharded):
                            losses.append(loss := MOE.loss_fn(model, tokens))
                        scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
    except ampinspect.TrainingFailure:
        raised = True
    found = watcher and watcher.diagnosis
    return dict(
        losses=repr([loss.item() for loss in losses]),
        found=found and [found.step, found.rank, found.module, found.op],
        text=str(found),
        capture=found and watcher.capture and str(watcher.capture),
        raised=raised,
        kept=config_of(model).patch.modules,
        last_loss=losses[-2].item(),
    )


def on_one_rank(kind, out):
    """Rank 1 fails where rank 0 sees nothing of it: in validation, or after rank 0 has run out of data."""
    rank, model = torch.distributed.get_rank(), nn.parallel.DistributedDataParallel(build())
    optimizer, rare = torch.optim.SGD(model.parameters(), lr=1e-4), torch.arange(8) + 4
    with ampinspect.watch(model, optimizer, out=out) as watcher:
        with Join([model], enable=kind == "joined"):
            for step in range(2 + 2 * rank * (kind == "joined")):
                with torch.autocast("cpu", torch.float16):
                    MOE.loss_fn(model, rare if step == 3 else torch.arange(8)).backward()
                optimizer.step()
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            model.module.eval()(rare if (kind, rank) == ("validation", 1) else torch.arange(8))
        torch.distributed.barrier()
    return dict(found=[[found.rank, found.module, found.op] for found in watcher.failures])


def with_a_short_timeout(out):
    """Rank 1 fails in validation, and each replay is slow. Rank 0 waits in a collective that would give up."""
    rank, model = torch.distributed.get_rank(), build()
    group = torch.distributed.new_group(timeout=datetime.timedelta(seconds=6))
    model.register_forward_pre_hook(lambda *_: time.sleep(0.7))
    with ampinspect.watch(model, out=out, on_failure="heal") as watcher:
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            model.eval()(torch.arange(8) + 4 * rank)
        torch.distributed.barrier(group)
    return dict(failures=len(watcher.failures), capture=bool(watcher.capture))


def with_a_closure(out):
    """As under Lightning, backward runs inside the optimizer's step. Rank 1 takes the root of 0 in step 2."""
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def closure():
        optimizer.zero_grad()
        gain = 0 if (step, torch.distributed.get_rank()) == (2, 1) else 1
        (model(torch.ones(2)) * gain).square().sqrt().backward()

    with ampinspect.watch(out=out) as watcher:
        for step in range(4):  # noqa: B007 - the closure reads it
            optimizer.step(closure)
    return dict(found=[[found.step, found.rank, found.op, found.cause] for found in watcher.failures])


SCENARIOS = {
    "ddp unwatched": dict(kind="ddp", watching=()),
    "ddp": dict(kind="ddp"),
    "ddp rank 0": dict(kind="ddp", faulty_rank=0, on_failure="raise"),
    "ddp own scaler": dict(kind="ddp", give="inner"),
    "ddp back-off": dict(kind="ddp", faulty_rank=None, init_scale=2.0**22),
    "ddp talkative": dict(kind="talkative"),
    "ddp found": dict(kind="ddp", give=None),
    "ddp heals": dict(kind="ddp", on_failure="heal"),
    "flat unwatched": dict(kind="flat", watching=()),
    "flat": dict(kind="flat"),
    "flat orig": dict(kind="flat orig"),
    "flat inner": dict(kind="flat", give="inner"),
    "flat found": dict(kind="flat", give=None),
    "flat heals": dict(kind="flat", on_failure="heal"),
    "flat orig heals": dict(kind="flat orig", on_failure="heal"),
    "fsdp heals": dict(kind="fsdp", on_failure="heal"),
    "fsdp unwatched": dict(kind="fsdp", watching=()),
    "fsdp": dict(kind="fsdp"),
    "fsdp raise": dict(kind="fsdp", on_failure="raise"),
    "fsdp one watcher": dict(kind="fsdp", watching=(1,)),
}
SCENARIOS = {name: options for name, options in SCENARIOS.items() if CPU_FSDP2 or options["kind"] != "fsdp"}

if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    results = {name: train(out=f"{sys.argv[1]}/{name}", **options) for name, options in SCENARIOS.items()}
    results |= {kind: on_one_rank(kind, f"{sys.argv[1]}/{kind}") for kind in ("validation", "joined")}
    results["closure"] = with_a_closure(f"{sys.argv[1]}/closure")
    results["short timeout"] = with_a_short_timeout(f"{sys.argv[1]}/short timeout")
    with open(f"{sys.argv[1]}/rank{torch.distributed.get_rank()}.json", "w") as file:
        json.dump(results, file)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
