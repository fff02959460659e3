"""Pseudo-labels come from the model in eval mode. There nn.TransformerEncoderLayer takes its fused path, which gives
NaN for rows that a window mask and deep padding leave empty. In train mode the same rows are zeros.

Pattern of https://github.com/pytorch/pytorch/pull/190486 (remedy: switch the fast path off, or leave no row empty)
"""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 6
EXPECT = dict(
    cause="invalid_op",
    phase="forward",
    module=("layer", "layer.self_attn"),
    op="encoder_layer|attention|softmax",
    fp32_fixes=False,
)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(12, 16), nn.Linear(16, 3)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        far = (positions - positions[:, None]).abs() > 2
        hidden = self.embed(tokens)
        hidden = self.layer(hidden, src_mask=far, src_key_padding_mask=tokens == 0)  # origin
        return self.head(hidden)


def loss_fn(model, tokens):
    model.eval()
    with torch.no_grad():
        guess = model(tokens).float().softmax(-1)
    model.train()
    error = F.cross_entropy(model(tokens).float().mT, guess.mT, reduction="none")
    return (error * (tokens != 0)).mean()


def build():
    model = Tagger()
    batches = [torch.randint(1, 12, (4, 10)) for _ in range(6)]
    batches[3][1, 4:] = 0  # a short sentence
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    return dict(model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision="bf16-true")
