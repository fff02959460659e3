"""What `ampinspect run` costs a script, beside the bare script: at start-up, and where the script's own work is small.

Each script reports the CPU time of its steady part itself. The start-up is the whole process's, for a single step.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HEAD = """
import time
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters())

def update(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

def timed(work, warm_up, rounds):
    for _ in range(warm_up):
        work()
    start = time.process_time()
    for _ in range(rounds):
        work()
    print((time.process_time() - start) / rounds)
"""
ONE_STEP = "update(model(torch.randn(8, 16)).mean())"
DEEP = """
model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256)) for _ in range(40))).bfloat16()
optimizer = torch.optim.Adam(model.parameters())
x = torch.randn(128, 256).bfloat16()

def step():
    update(model(x).square().mean())
"""
SCRIPTS = {
    "an episode of 150 small calls": """
def episode():
    chosen = []
    for _ in range(150):
        policy = torch.distributions.Categorical(logits=model(torch.randn(16)))
        chosen.append(policy.log_prob(policy.sample()))
    update((torch.stack(chosen) * torch.randn(150)).mean())

timed(episode, warm_up=3, rounds=30)
""",
    "a rollout, and 16 updates with PPO's loss, after 80 such rounds": """
def policy_of(states):
    return torch.distributions.Categorical(logits=model(states))

def rollout_and_updates():
    states = torch.randn(128, 4, 16)
    with torch.no_grad():
        actions = torch.stack([policy_of(state).sample() for state in states])
        before = policy_of(states).log_prob(actions)
    for rows in torch.randint(128, (16, 32)):
        policy = policy_of(states[rows])
        ratio = (policy.log_prob(actions[rows]) - before[rows]).exp()
        advantage = torch.randn_like(ratio)
        gain = torch.min(advantage * ratio, advantage * ratio.clamp(0.8, 1.2))
        update(-gain.mean() - 0.01 * policy.entropy().mean())

timed(rollout_and_updates, warm_up=80, rounds=100)
""",
    "a batch of 128 samples, each of many small ops": """
class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        clip = torch.randn(64)
        for _ in range(4):
            clip = (clip - clip.mean()) / (clip.std() + 1e-5)
            clip = clip.roll(1).clamp(-3, 3)
        return clip[:16]

batches = iter(torch.utils.data.DataLoader(Clips(), batch_size=128))
timed(lambda: update(model(next(batches)).square().mean()), warm_up=3, rounds=30)
""",
    "40 layers in bf16": DEEP + "timed(step, warm_up=20, rounds=100)",
    "the same, with all but the last frozen": DEEP + "model[:-1].requires_grad_(False)\ntimed(step, 20, 100)",
    "the same, with an optimizer for each weight, which steps in backward": DEEP
    + """
for weight in model.parameters():
    def update_one(_, own=torch.optim.Adam([weight])):
        own.step()
        own.zero_grad()

    weight.register_post_accumulate_grad_hook(update_one)
del optimizer
timed(lambda: model(x).square().mean().backward(), warm_up=20, rounds=100)
""",
    "a tiny step, among the first 1,000": f"timed(lambda: {ONE_STEP}, warm_up=5, rounds=1000)",
    "a tiny step, after 4,000": f"timed(lambda: {ONE_STEP}, warm_up=4000, rounds=2000)",
}


def run(code, launcher):
    """The wall seconds of a script, and what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(HEAD + code)
        command = [sys.executable, *launcher, "train.py"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True)
        return time.perf_counter() - start, done.stdout


def race(measure, rounds):
    """The best of some rounds for the bare script, and for the launched one. They take turns."""
    pairs = [(measure([]), measure(["-m", "ampinspect", "run"])) for _ in range(rounds)]
    return map(min, zip(*pairs, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    rounds = parser.parse_args().rounds
    bare, launched = race(lambda launcher: run(ONE_STEP, launcher)[0], rounds)
    print(f"start-up and one step: {bare:.2f} s bare, {launched:.2f} s launched, {launched / bare:.2f}x", flush=True)
    for name, code in SCRIPTS.items():
        bare, launched = race(lambda launcher, code=code: float(run(code, launcher)[1]), rounds)
        print(f"{name}: {bare * 1e3:.2f} ms bare, {launched * 1e3:.2f} ms launched, {launched / bare:.2f}x", flush=True)
