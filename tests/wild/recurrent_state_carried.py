"""An LSTM cell with exponential gates has no stabiliser, and its state is carried from chunk to chunk in a plain
attribute. The normaliser grows over several steps until it overflows. (fp32 only lasts longer.)

Pattern of https://github.com/muditbhargava66/PyxLSTM/issues/15 (moved to fp16; fix: add the stabiliser state)
"""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 14
EXPECT = dict(cause="overflow", phase="forward", module="cell", op="mul|add", fp32_fixes=True)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.Linear(8, 24)

    def forward(self, x, state):
        forget, write, value = self.gates(x).chunk(3, -1)
        forget, write = forget.exp(), write.exp()
        memory = forget * state[0] + write * value.tanh()  # origin
        total = forget * state[1] + write  # origin
        return memory / total, (memory, total)


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head, self.state = Cell(), nn.Linear(8, 1), None

    def forward(self, chunk):
        state, outputs = self.state or (torch.zeros_like(chunk[:, 0]),) * 2, []
        for x in chunk.unbind(1):
            out, state = self.cell(x, state)
            outputs.append(out)
        self.state = tuple(s.detach() for s in state)
        return self.head(torch.stack(outputs, 1))


def loss_fn(model, chunk):
    return F.mse_loss(model(chunk).float(), chunk[..., :1].float())


def build():
    model = Stream()
    model.cell.gates.bias.data[:8] = 0.3
    model.cell.gates.bias.data[16:] = 2
    batches = [0.3 * torch.randn(3, 4, 8) for _ in range(14)]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    return dict(
        model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision="fp16-master", init_scale=128.0
    )
