"""Cosine annealing with warm restarts, in Lightning's bf16-mixed.

The loss jumps to two or three times its value at each restart, by design, and each cycle ends lower than the one
before.
Pattern of https://github.com/wandb/senpai/pull/593 (remedy: none is needed).
"""

import logging

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = dict(kind=None, module=None)


class Surrogate(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 48), nn.GELU(), nn.Linear(48, 48), nn.GELU(), nn.Linear(48, 3))
        self.losses = []

    def training_step(self, batch, index):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

    def on_train_epoch_end(self):
        print(f"epoch {self.current_epoch} worst {max(self.losses):.5f} last {self.losses[-1]:.5f}")
        self.losses.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 2e-2)
        restarts = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 64)
        return [optimizer], [dict(scheduler=restarts, interval="step")]


def main():
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.manual_seed(0)
    x = torch.randn(1280, 4)
    y = torch.tanh(x @ torch.randn(4, 3) / 2)
    train = DataLoader(TensorDataset(x[:1024], y[:1024]), batch_size=32, shuffle=True)
    model = Surrogate()
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = L.Trainer(accelerator="cpu", precision="bf16-mixed", max_epochs=8, **quiet)
    trainer.fit(model, train, DataLoader(TensorDataset(x[1024:], y[1024:]), batch_size=128))
    with torch.no_grad():
        print(f"score {nn.functional.mse_loss(model.net(x[1024:]), y[1024:]).item():.5f}")


if __name__ == "__main__":
    main()
