"""What a patch of one module costs under autocast, on the deep model of steps.py. The contenders take turns."""

import statistics

import torch
from common import MACHINE, bare_step, seconds
from steps import SIZES, gpt2

from ampinspect.patch.runtime import apply_patch
from ampinspect.patch.snippets import short_snippet

KEPT = {"transformer.h.0.mlp.c_proj": ""}
STEPS = 100


def with_snippet(model):
    namespace = {}
    exec(short_snippet(KEPT), namespace)
    namespace["apply"](model)


PATCHES = {
    "no patch": lambda model: None,
    "the config": lambda model: apply_patch(model, KEPT),
    "the snippet": with_snippet,
}


def compare(title, dtype, patches, cast=None):
    jobs = {name: gpt2(*SIZES["deep"][:3]) for name in patches}
    for name, job in jobs.items():
        PATCHES[name](job["model"].to(cast))
    times = {name: [] for name in jobs}
    for _ in range(STEPS):
        for name, job in jobs.items():
            times[name].append(seconds(lambda job=job: bare_step(job, dtype)))
    print(f"{title}, {1000 * statistics.median(times['no patch']):.1f} ms a step with no patch")
    for name in patches[1:]:
        ratios = [own / bare for own, bare in zip(times[name], times["no patch"], strict=True)]
        print(f"  {name}: {statistics.median(ratios):.3f}x")


if __name__ == "__main__":
    print(f"{MACHINE}, torch {torch.__version__}")
    compare("bf16 autocast", torch.bfloat16, list(PATCHES))
    compare("bf16 weights", None, ["no patch", "the config"], cast=torch.bfloat16)
