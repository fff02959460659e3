"""The rollout takes log-probabilities from bf16 logits, and the loss takes them from the same logits in fp32.

On-policy ratios are then not 1, and the narrow clip of a sequence-level objective throws away or skews much of the
signal.
Pattern of https://github.com/InternLM/xtuner/pull/1108 (remedy: upcast the logits on the rollout side too).
"""

import sys

import torch
from torch import nn

EXPECT = dict(kind="silent", module=None)
FIXED = "--fixed" in sys.argv
VOCAB, LENGTH, GROUP, CLIP = 48, 4, 8, 3e-4


def logits_of(policy, prompts):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return policy(prompts)


@torch.no_grad()
def rollout(policy, prompts):
    logits = logits_of(policy, prompts)
    answers = torch.multinomial(logits.float().softmax(-1).flatten(0, 1), 1).view(*prompts.shape, 1)
    logp = (logits.float() if FIXED else logits).log_softmax(-1)  # origin
    return answers, logp.gather(-1, answers).float()


def main():
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Embedding(16, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, VOCAB))
    wanted = torch.randint(VOCAB, (16,))
    optimizer = torch.optim.SGD(policy.parameters(), 1.0)
    for step in range(60):
        prompts = torch.randint(16, (8, LENGTH)).repeat_interleave(GROUP, 0)
        answers, old_logp = rollout(policy, prompts)
        rewards = (answers[..., 0] == wanted[prompts]).float().mean(1).view(-1, GROUP)
        adv = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
        logp = logits_of(policy, prompts).float().log_softmax(-1).gather(-1, answers)
        ratio = (logp - old_logp).mean((1, 2)).exp()
        loss = -torch.min(ratio * adv, ratio.clamp(1 - CLIP, 1 + CLIP) * adv).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 15 == 0:
            outside = ((ratio - 1).abs() > CLIP).float().mean().item()
            print(f"step {step} reward {rewards.mean().item():.3f} outside the clip {outside:.2f}")
    with torch.no_grad():
        print(f"score {1 - policy(torch.arange(16)).softmax(-1)[torch.arange(16), wanted].mean().item():.4f}")


if __name__ == "__main__":
    main()
