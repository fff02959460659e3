"""Jobs that end in a kernel which refuses NaN on a GPU."""

import torch
import torch.nn.functional as F
from helpers import overflowing_job


def cross_entropy(logits):
    with torch.autocast("cuda", enabled=False):
        return F.binary_cross_entropy(logits.float().sigmoid(), torch.zeros_like(logits, dtype=torch.float32))


ASSERTING = {
    "multinomial": lambda logits: logits.gather(1, logits.float().softmax(-1).multinomial(1)).float().mean(),
    "bernoulli": lambda logits: (logits * torch.bernoulli(logits.float().sigmoid().detach())).mean(),
    "binary_cross_entropy": cross_entropy,
}


def job_ending_in(name):
    return overflowing_job(loss_fn=lambda model, batch: ASSERTING[name](model(batch[0])))
