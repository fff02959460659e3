"""Models with each kind of Python state."""

import collections
import dataclasses
import random
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn


@dataclasses.dataclass(slots=True)
class Counter:
    value: int = 0


class Pool:
    def __init__(self):
        self.images, self.rng = [], random.Random(0)

    def __call__(self):
        self.images.append(self.rng.random())
        return sum(self.images)


def bump(counter):
    counter.value += 1
    return counter.value


def rotate(cache):
    cache.move_to_end(next(iter(cache)))
    return next(iter(cache))


STATES = {
    "list": (list, lambda held: held.append(1) or len(held)),
    "nested": (
        lambda: {"a": [{"n": 0}]},
        lambda held: held["a"][0].update(n=held["a"][0]["n"] + 1) or held["a"][0]["n"],
    ),
    "deque": (lambda: collections.deque([1], 3), lambda held: held.append(held[-1] + 1) or sum(held)),
    "set": (set, lambda held: held.add(len(held)) or len(held)),
    "order": (lambda: collections.OrderedDict.fromkeys(range(7)), rotate),
    "defaultdict": (lambda: collections.defaultdict(list), lambda held: held[0].append(1) or len(held[0])),
    "tensor in a tuple": (lambda: (torch.zeros(()),), lambda held: held[0].add_(1).item()),
    "array": (lambda: np.zeros(2), lambda held: np.add(held, 1, out=held)[0]),
    "slots": (Counter, bump),
    "namespace": (lambda: SimpleNamespace(value=0), bump),
    "own class": (Pool, lambda held: held()),
    "hidden module": (
        lambda: [nn.BatchNorm1d(1)],
        lambda held: (held[0](torch.ones(2, 1)), held[0].running_mean)[1].item(),
    ),
    "Random": (lambda: random.Random(0), lambda held: held.random()),
    "RandomState": (lambda: np.random.RandomState(0), lambda held: held.rand()),
    "default_rng": (lambda: np.random.default_rng(0), lambda held: held.random()),
    "Generator": (lambda: [torch.Generator()], lambda held: torch.rand((), generator=held[0]).item()),
}


class Stateful(nn.Module):
    def __init__(self, make, use):
        super().__init__()
        self.held, self.use = make(), use

    def forward(self, x):
        return x * (1 + self.use(self.held) / 100)
