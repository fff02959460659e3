"""Half-precision probabilities do not sum to 1 within 1e-6, so Categorical refuses them. No value is non-finite.

Pattern of https://github.com/pytorch/pytorch/issues/110366 (remedy: pass fp32 probabilities)
"""

import torch
from torch import nn
from torch.distributions import Categorical

STEPS = 20
RAISES = "ValueError"
UNJUDGED = ["cause", "op", "line"]  # more than one answer is fair
EXPECT = dict(cause="underflow", phase="forward", module="choose", op="div|sum", fp32_fixes=True)


class Choose(nn.Module):
    def forward(self, scores):
        choice = Categorical(probs=scores.sigmoid())  # origin
        action = choice.sample()
        return action, choice.log_prob(action)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.choose = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 5)), Choose()

    def forward(self, states):
        return self.choose(self.body(states))


def loss_fn(model, states):
    action, logp = model(states)
    return -(((action == 2).float() - 0.2) * logp).mean()


def build():
    model = Agent()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    batches = [torch.randn(8, 8) for _ in range(4)]
    return dict(
        model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision="fp16-master", init_scale=256.0
    )
