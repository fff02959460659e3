"""What a diagnosis and a fix cost on flan-t5-small, in its fp32 steps."""

import statistics

import torch
from common import DEVICE, bare_step, seconds
from real import flan_t5_small

from ampinspect import Inspector

if __name__ == "__main__":
    job = flan_t5_small.build()
    job["model"].to(DEVICE)
    job["batches"] = [{name: tensor.to(DEVICE) for name, tensor in job["batches"][0].items()}]
    base = statistics.mean([seconds(lambda: bare_step(job)) for _ in range(12)][2:])
    torch.manual_seed(0)
    inspector = Inspector(**flan_t5_small.build())
    diagnosing = seconds(lambda: inspector.run(1))
    print(f"flan-t5-small: fp32 step {base:.2f} s; run to a diagnosis {diagnosing / base:.0f} steps")
    for count in (8, 20):
        print(f"  suggest_fix({count}): {seconds(lambda count=count: inspector.suggest_fix(count)) / base:.0f} steps")
