"""What a probe and the search for a line cost on distilgpt2, in its bare fp32 steps."""

import statistics

import torch
from common import DEVICE, MACHINE, bare_step, seconds
from real import distilgpt2, flan_t5_small

from ampinspect import Inspector
from ampinspect.health.gradient_error import ProbedStep, find_culprit


def add_positions(_, inputs, hidden):
    """A planted fault: autocast rounds these angles."""
    positions = 4000.0 + torch.arange(hidden.shape[1], device=DEVICE)
    angles = positions[:, None] @ torch.linspace(0, 1, hidden.shape[2], device=DEVICE)[None]
    return hidden + 0.1 * angles.sin()


def build(faulty=False):
    torch.manual_seed(0)
    job = distilgpt2.build()
    job["model"].to(DEVICE)
    if faulty:
        job["model"].transformer.drop.register_forward_hook(add_positions)
    return job | dict(batches=[torch.cat(job["batches"]).repeat(1, 4)[:4].to(DEVICE)])


def costs(job, base):
    with Inspector(**job) as inspector, inspector._session.run.trials(from_last=False) as trials:
        found = []
        probing = seconds(lambda: found.extend([step := ProbedStep(trials.first), step.measure(trials.first.batches)]))
        step, measured = found
        print(f"  error {measured.error:.1%}, floor {measured.floor:.1%}: a probe takes {probing / base:.1f} steps")
        if measured.is_harmful:
            naming = seconds(lambda: found.append(find_culprit(step, step.mode.sites, measured.error)))
            print(f"  naming {found[-1].sites[0].source!r} takes {naming / base:.1f} steps")


if __name__ == "__main__":
    job = build()
    base = statistics.mean([seconds(lambda: bare_step(job)) for _ in range(7)][2:])
    print(f"distilgpt2 on {MACHINE}: fp32 step {base:.2f} s")
    for faulty in (False, True):
        costs(job := build(faulty), base)
    with Inspector(**build()) as inspector:
        print(f"  the whole audit of the sound model takes {seconds(inspector.audit) / base:.0f} steps")
    for case in (distilgpt2, flan_t5_small):
        torch.manual_seed(0)
        with Inspector(**case.build() | dict(precision="bf16-mixed")) as inspector:
            print(case.NAME, inspector.audit())
