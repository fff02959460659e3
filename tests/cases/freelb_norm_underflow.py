"""Adversarial training: a gradient norm taken in fp16 is 0, and so is its 1e-8 floor, so the ascent step is 0/0.

The origin lies outside every module, between two backward passes of one step. Pattern of the FreeLB report:
fine for a while, NaN once the loss is very small, fine in fp32.
"""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 60
EXPECT = dict(cause="underflow", phase="forward", module=None, op="div", fp32_fixes=True)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(8, 16)
        self.body = nn.Sequential(nn.Linear(16, 32), nn.ReLU(inplace=True), nn.Linear(32, 2))

    def forward(self, embeddings):
        return self.body(embeddings.mean(1))


def loss_fn(model, batch):
    tokens, labels = batch
    delta = torch.zeros_like(model.embed(tokens))
    for _ in range(2):
        delta.requires_grad_()
        yield F.cross_entropy(model(model.embed(tokens) + delta).float(), labels) / 2
        norm = delta.grad.flatten(1).norm(dim=1).clamp(min=1e-8).view(-1, 1, 1)
        delta = (delta + 0.01 * delta.grad / norm).detach()  # origin


def build():
    model = Classifier()
    labels = torch.arange(8) % 2
    tokens = torch.randint(4, (8, 6)) + 4 * labels[:, None]
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-2)
    return dict(
        model=model,
        batches=[(tokens, labels)],
        loss_fn=loss_fn,
        optimizer=optimizer,
        precision="fp16-master",
        init_scale=128.0,
    )
