"""Small jobs whose loss spikes once, each for another reason. `train` runs one as a plain loop."""

import torch
from torch import nn
from torch.nn import functional as F

SPIKE = 40


class Pool(nn.Module):
    def forward(self, hidden, group):
        sizes = hidden.new_zeros(4).index_add_(0, group, hidden.new_ones(len(hidden)))  # a bf16 count stops at 256
        return torch.zeros(4, hidden.shape[1]).index_add_(0, group, hidden.float()) / sizes[:, None]


class Documents(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 16)
        self.pool = Pool()
        self.head = nn.Linear(16, 1)

    def forward(self, x, group):
        return self.head(self.pool(self.embed(x), group))


def regression_loss(model, batch):
    *inputs, target = batch
    return F.mse_loss(model(*inputs).float(), target)


def job_of(model, batches, lr, schedule=lambda _: 1):
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    return dict(model=model, batches=batches, loss_fn=regression_loss, optimizer=optimizer, lr_scheduler=scheduler)


def long_documents():
    batches = []
    for step in range(SPIKE + 5):
        group = torch.arange(4).repeat_interleave(8192 if step == SPIKE else 16)
        centre = torch.randn(4, 8)
        batches.append((centre[group] + 0.1 * torch.randn(len(group), 8), group, centre[:, :1]))
    return job_of(Documents(), batches, 1e-2)


def regression(schedule=lambda _: 1):
    truth = torch.randn(8, 1) / 3
    batches = [(x, x @ truth + 0.1 * torch.randn(32, 1)) for x in torch.randn(SPIKE + 5, 32, 8)]
    return job_of(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1)), batches, 3e-3, schedule)


def other_units():
    job = regression()
    job["batches"][SPIKE][1][[5, 20]] = torch.tensor([[900.0], [-200.0]])
    return job


def whole_batch_scaled():
    job = regression()
    job["batches"][SPIKE][1].add_(100)
    return job


def rate_leaps():
    return regression(lambda step: 500 if step == SPIKE - 1 else 1)


def train(job, steps=None, before_step=lambda step: None, closure=False):
    losses = []

    def backward(batch):
        job["optimizer"].zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = job["loss_fn"](job["model"], batch)
        loss.backward()
        losses.append(loss.item())

    for step, batch in enumerate(job["batches"][:steps]):
        before_step(step)
        if closure:
            job["optimizer"].step(lambda batch=batch: backward(batch))
        else:
            backward(batch)
            job["optimizer"].step()
        job["lr_scheduler"].step()
    return losses


class Attention(nn.Module):
    def __init__(self, is_normalised):
        super().__init__()
        self.qkv = nn.Linear(48, 144)
        self.proj = nn.Linear(48, 48)
        self.norm = nn.LayerNorm(24, elementwise_affine=False) if is_normalised else nn.Identity()

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 24)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(self.norm(query), self.norm(key), value, is_causal=True)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Recall(nn.Module):
    def __init__(self, is_normalised):
        super().__init__()
        self.embed = nn.Embedding(16, 48)
        self.position = nn.Parameter(torch.randn(12, 48))
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(48), Attention(is_normalised)) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 16))

    def forward(self, tokens):
        x = self.embed(tokens) + self.position
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def runaway_logits(is_normalised=False):
    """Queries and keys grow as the learning rate warms up, and the loss climbs back with no single jump."""

    def loss_fn(model, batch):
        tokens, targets = batch
        return F.cross_entropy(model(tokens)[:, 2:].float().transpose(1, 2), targets)

    batches = []
    for tokens in torch.randint(16, (260, 16, 12)):
        batches.append((tokens, torch.where(torch.rand(16, 10) < 0.1, torch.randint(16, (16, 10)), tokens[:, :-2])))
    job = job_of(Recall(is_normalised), batches, 0.08, lambda step: min(1, (step + 1) / 140))
    job["optimizer"].param_groups[0]["weight_decay"] = 0
    return job | dict(loss_fn=loss_fn)
