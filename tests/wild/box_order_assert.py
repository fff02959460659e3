"""A decoder's feed-forward layer overflows on one image. The NaN reaches the boxes, and an assert on them fails.

Pattern of https://github.com/Peterande/D-FINE/issues/199 (fix: find the overflow and clamp it)
"""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 8
RAISES = "AssertionError"
EXPECT = dict(cause="overflow", phase="forward", module="decoder.1.down", op="mm|linear", fp32_fixes=True)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(16, 32), nn.Linear(32, 16), nn.LayerNorm(16)

    def forward(self, queries, image):
        hidden = F.relu(self.up(queries + image))
        update = self.down(hidden)  # origin
        return self.norm(queries + update)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries = nn.Parameter(torch.randn(5, 16))
        self.decoder, self.box = nn.ModuleList([Layer(), Layer()]), nn.Linear(16, 4)

    def forward(self, image):
        queries = self.queries
        for layer in self.decoder:
            queries = layer(queries, image)
        centre, size = self.box(queries).sigmoid().chunk(2, -1)
        return torch.cat([centre - size / 2, centre + size / 2], -1)


def loss_fn(model, batch):
    boxes = model(batch[0])
    assert (boxes[..., 2:] >= boxes[..., :2]).all()
    return F.l1_loss(boxes, batch[1])


def build():
    model = Detector()
    model.decoder[1].up.weight.data *= 100
    model.decoder[1].down.weight.data *= 100
    batches = [(torch.randn(3, 1, 16), torch.rand(3, 5, 4)) for _ in range(8)]
    batches[5][0][1] *= 30
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return dict(model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision="fp16-mixed")
