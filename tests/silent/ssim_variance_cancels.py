"""An SSIM loss takes local variances as E[x^2] - E[x]^2. Autocast narrows the blur, and on bright signals they cancel.

Judge it by its loss in fp32. Pattern of https://github.com/Lightning-AI/torchmetrics/issues/1290
"""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 150
EXPECT = None
SILENT = dict(kind="rounding", module=None, phase="forward")


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(1, 8, 5, padding=2), nn.GELU(), nn.Conv1d(8, 1, 5, padding=2))

    def forward(self, x):
        return x + 0.05 * self.body((x - 0.8) * 20)


def ssim(x, y, fixed):
    window = torch.full((5, 1, 7), 1 / 7, device=x.device)
    powers = torch.cat([x, y, x * x, y * y, x * y], 1)
    device = x.device.type
    mixed = torch.is_autocast_enabled(device) and not fixed
    with torch.autocast(device, torch.get_autocast_dtype(device), enabled=mixed):
        local = F.conv1d(powers, window, groups=5)  # origin
    mx, my, xx, yy, xy = local.float().unbind(1)
    spread = (xx - mx * mx).clamp(min=0) + (yy - my * my).clamp(min=0)
    structure = (2 * (xy - mx * my) + 9e-4) / (spread + 9e-4)
    return (structure * (2 * mx * my + 1e-4) / (mx * mx + my * my + 1e-4)).mean()


def build(fixed=False):
    def loss_fn(model, batch):
        noisy, clean = batch
        return 1 - ssim(model(noisy), clean, fixed)

    model = Denoiser()
    clean = 0.8 + 0.05 * (torch.arange(64) * 0.3 + 7 * torch.rand(STEPS, 8, 1, 1)).sin()
    batches = list(zip(clean + 0.04 * torch.randn_like(clean), clean, strict=True))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    return dict(model=model, batches=batches, loss_fn=loss_fn, optimizer=optimizer, precision="bf16-mixed")
