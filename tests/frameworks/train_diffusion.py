"""A latent diffusion loop in the usual shape: a frozen VAE, a UNet, Accelerate. It knows nothing of ampinspect."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DModel

torch.manual_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
# What Accelerate does by itself on a GPU, and refuses to do on a CPU.
accelerator.state._mixed_precision, accelerator.native_amp, accelerator.scaler = (
    "fp16",
    True,
    torch.amp.GradScaler("cpu"),
)

vae = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).requires_grad_(False)
blocks = dict(down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D"))
unet = UNet2DModel(8, 4, 4, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
schedule = DDPMScheduler()
unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), 1e-4))

for step in range(20):
    if step == 10:  # the planted fault
        with torch.no_grad():
            unet.mid_block.resnets[0].conv1.weight.mul_(2e5)
    with accelerator.accumulate(unet):
        latents = vae.encode(torch.randn(2, 3, 8, 8)).latent_dist.sample()
        noise, times = torch.randn_like(latents), torch.randint(1000, (2,))
        loss = F.mse_loss(unet(schedule.add_noise(latents, noise, times), times).sample.float(), noise)
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(f"{loss.item():.6f}")
