"""Train the mini model's VAE: diffusers' Wan VAE at a small width."""

import random
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from torch import Tensor, nn

from flowgen.models.toy import SIZE
from scripts.mini.optimiser import Optimiser
from scripts.mini.precision import mixed_precision
from scripts.mini.progress import Progress, as_psnr
from scripts.mini.scenes import Subject, render

# Batch, frames and size. Small clips are cheap; the long and the wide ones keep the
# convolutions from leaning on their zero padding.
CROPS = [(6, 5, 32), (4, 9, 32), (2, 9, 48), (4, 9, 32), (1, 41, 32), (2, 5, 64), (1, 9, 72)]
# The decoder sees latents with this much noise, so that it forgives the transformer's errors.
LATENT_NOISE = 0.12


def encode(vae: Any, clips: Tensor) -> Tensor:
    """The posterior mean that `vae.encode` gives, for all frames at once, which trains faster."""
    net = vae.encoder
    x = net.conv_in(clips.contiguous(memory_format=torch.channels_last_3d))
    for block in net.down_blocks:
        x = block(x)
        if hasattr(block, "time_conv"):
            x = torch.cat([x[:, :, :1], block.time_conv(x)], dim=2)
    return vae.quant_conv(net.conv_out(F.silu(net.norm_out(net.mid_block(x)))))[:, :16].float()


def decode(vae: Any, latents: Tensor) -> Tensor:
    """What `vae.decode` gives before its clamp, for all frames at once."""
    net = vae.decoder
    x = net.mid_block(net.conv_in(vae.post_quant_conv(latents)))
    for block in net.up_blocks:
        for unit in block.resnets:
            x = unit(x)
        for upsampler in block.upsamplers or ():
            if hasattr(upsampler, "time_conv"):
                pairs = torch.stack(upsampler.time_conv(x[:, :, 1:]).chunk(2, dim=1), dim=3)
                x = torch.cat([x[:, :, :1], pairs.flatten(2, 3)], dim=2)
            x = upsampler(x)
    return net.conv_out(F.silu(net.norm_out(x))).float()


@torch.no_grad()
def initialise(vae: Any) -> None:
    """Start each convolution as a mix of channels in place, and each residual unit near zero.

    The picture then passes through from the first step, which trains about ten times as fast
    as the default.
    """
    for name, conv in vae.named_modules():
        if not isinstance(conv, nn.Conv2d | nn.Conv3d) or conv.bias is None:
            continue
        conv.bias.zero_()
        weight = conv.weight.mul_(0.1)
        if name.endswith(("conv2", "proj")):
            continue
        mix = nn.init.orthogonal_(torch.empty(weight.shape[:2]))
        mix *= 0.3 if name == "decoder.conv_out" else max(1, mix.shape[0] / mix.shape[1]) ** 0.5
        centre = weight.shape[-1] // 2
        if weight.ndim == 5:
            weight[:, :, -1, centre, centre] += mix
        elif conv.stride[0] == 2:
            weight[:, :, :2, :2] += mix[..., None, None] / 4
        else:
            weight[:, :, centre, centre] += mix


def train_vae(folder: Path, steps: int, seed: int) -> None:
    torch.manual_seed(seed)
    rng = random.Random(seed)
    vae: Any = AutoencoderKLWan(base_dim=8, decoder_base_dim=16, num_res_blocks=1)
    initialise(vae)
    optimiser = Optimiser(vae, steps, rate=2.5e-3, decay=0.02)
    progress = Progress("vae", as_psnr)
    for step in range(steps):
        batch, frames, size = CROPS[step % len(CROPS)]
        if step > 0.6 * steps and step % 12 == 0:
            batch, frames, size = 1, 5, SIZE
        clips = torch.stack([render(Subject.draw(rng), frames, rng, size) for _ in range(batch)])
        with mixed_precision():
            latents = encode(vae, clips)
            rebuilt = decode(vae, latents + LATENT_NOISE * torch.randn_like(latents))
        squared = F.mse_loss(rebuilt, clips)
        loss = F.l1_loss(rebuilt, clips) + 2 * squared + 0.01 * latents.square().mean()
        optimiser.step(loss, step)
        progress.add(step, squared.item())

    with torch.no_grad():
        clips = torch.stack([render(Subject.draw(rng), 17, rng) for _ in range(32)])
        latents = torch.cat([encode(vae, clip[None]) for clip in clips])
    mean = latents.mean((0, 2, 3, 4), keepdim=True)
    # One scale for all channels: a scale each would blow up those that the VAE barely uses.
    scale = (latents - mean).std().item()
    vae.register_to_config(latents_mean=mean.flatten().tolist(), latents_std=[scale] * 16)
    vae.to(torch.float16).save_pretrained(folder / "vae")
