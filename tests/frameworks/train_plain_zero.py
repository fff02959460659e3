"""A script for the `deepspeed` command that knows nothing of ampinspect. Rank 1's batches overflow from step 3 on."""

import sys

import deepspeed
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 8)
        self.down = nn.Linear(8, 8)
        self.head = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 1))
        self.down.weight.data *= 500

    def forward(self, x):
        hidden = self.down(self.up(x))  # origin
        return self.head(hidden)


deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = Net()
zero = dict(stage=int(sys.argv[-1]), reduce_bucket_size=1000, allgather_bucket_size=1000)
fp16 = dict(enabled=True, initial_scale_power=7)
config = dict(
    train_micro_batch_size_per_gpu=4, fp16=fp16, zero_optimization=zero | dict(stage3_prefetch_bucket_size=1000)
)
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
for step in range(8):
    x = torch.randn(4, 8) * (1000 if step >= 3 and torch.distributed.get_rank() == 1 else 1)
    engine.backward(engine(x.half()).float().square().mean())
    engine.step()
torch.distributed.barrier()
