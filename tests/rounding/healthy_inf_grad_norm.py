"""The logged mean gradient norm is inf in most epochs, all through the run.

The scaler keeps probing a higher scale and skips one step each time, while the loss falls as it should.
Pattern of https://github.com/MzeroMiko/VMamba/issues/252 (remedy: none is needed while the scale recovers).
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = dict(kind=None, module=None)
ACCUMULATE = 2


def main():
    torch.manual_seed(0)
    x = torch.randn(1792, 24)
    y = (x @ torch.randn(24, 6) + torch.randn(1792, 6)).argmax(1)
    loader = DataLoader(TensorDataset(x[:1536], y[:1536]), batch_size=32, shuffle=True)
    model = nn.Sequential(nn.Linear(24, 48), nn.LayerNorm(48), nn.GELU(), nn.Dropout(0.1), nn.Linear(48, 6))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    scaler = torch.amp.GradScaler("cpu", growth_interval=10)
    for epoch in range(8):
        model.train()
        norms = []
        for index, (features, labels) in enumerate(loader):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = nn.functional.cross_entropy(model(features), labels, label_smoothing=0.1)
            scaler.scale(loss / ACCUMULATE).backward()
            if (index + 1) % ACCUMULATE == 0:
                scaler.unscale_(optimizer)
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 5.0).item())
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        schedule.step()
        model.eval()
        with torch.no_grad():
            score = nn.functional.cross_entropy(model(x[1536:]), y[1536:]).item()
        print(f"epoch {epoch} val {score:.4f} grad_norm {sum(norms) / len(norms):.3f} scale {scaler.get_scale():g}")
    print(f"score {score:.4f}")


if __name__ == "__main__":
    main()
