"""Train magi-mini's VAE, which codes each patch by itself.

The decoder turns a token's values into the 256 pixels of its patch, so three colours need a width
of 768. Attention at that width would be three times the rest of the weights, and the mini world
does not need it.
"""

import json
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from flowgen.models.magi.config import VaeConfig
from flowgen.models.magi.vae import Decoder, Encoder
from flowgen.optim.operations import FramewiseConvolutions
from scripts.mini.optimiser import Optimiser
from scripts.mini.precision import mixed_precision
from scripts.mini.progress import Progress, as_psnr
from scripts.mini.scenes import Subject, render

CONFIG = VaeConfig(
    embed_dim=768,
    depth=1,
    num_heads=12,
    mlp_ratio=0.5,
    patch_size=8,
    patch_length=4,
    video_size=8,
    video_length=4,
    z_chans=16,
    ln_in_attn=True,
    qkv_bias=True,
    conv_last_layer=True,
    attention=False,
)
# The decoder sees latents with this much noise, so that it forgives the transformer's errors.
LATENT_NOISE = 0.12


def make_vae() -> nn.ModuleDict:
    encoder, decoder = Encoder(CONFIG), Decoder(CONFIG)
    for trunk in (encoder, decoder):
        # A large constant under the final norm makes it nearly linear, so brightness gets through.
        nn.init.normal_(trunk.pos_embed)
    with torch.no_grad():
        decoder.norm.bias.copy_(-decoder.pos_embed[0, 1] / 1.1)
        decoder.last_layer.weight.mul_(0.05)[:, :, 1, 1, 1] += torch.eye(3)
    return nn.ModuleDict({"encoder": encoder, "decoder": decoder})


def encode(vae: nn.ModuleDict, clips: Tensor) -> Tensor:
    with mixed_precision(), FramewiseConvolutions():
        return vae["encoder"](clips)[:, :16].float()


def draw_clip(rng: random.Random) -> Tensor:
    """Now and then a still, as a start image is encoded."""
    clip = render(Subject.draw(rng), 8, rng, 48)
    return clip[:, :1].expand_as(clip) if rng.random() < 0.1 else clip


def train_vae(folder: Path, steps: int, seed: int) -> nn.ModuleDict:
    torch.manual_seed(seed)
    rng, vae = random.Random(seed), make_vae()
    optimiser = Optimiser(vae, steps, rate=2e-3, decay=0.02)
    progress = Progress("vae", as_psnr)
    for step in range(steps):
        clips = torch.stack([draw_clip(rng) for _ in range(10)])
        latents = encode(vae, clips)
        with mixed_precision(), FramewiseConvolutions():
            rebuilt = vae["decoder"](latents + LATENT_NOISE * torch.randn_like(latents)).float()
        squared = F.mse_loss(rebuilt, clips)
        loss = F.l1_loss(rebuilt, clips) + 2 * squared + 0.02 * latents.square().mean()
        optimiser.step(loss, step)
        progress.add(step, squared.item())
    _standardise(vae.requires_grad_(False), rng)
    _save(vae, folder)
    return vae


def _standardise(vae: nn.ModuleDict, rng: random.Random) -> None:
    """Move the latents to zero mean and unit size, so that the model's scale factor is 1."""
    clips = torch.stack([render(Subject.draw(rng), 4, rng) for _ in range(96)])
    latents = encode(vae, clips).movedim(1, -1).flatten(0, -2)
    mean = latents.mean(0)
    scale = (latents - mean).std()
    state = vae.state_dict()
    state["encoder.last_layer.bias"][:16].sub_(mean).div_(scale)
    state["encoder.last_layer.weight"][:16].div_(scale)
    state["decoder.proj_in.bias"].add_(state["decoder.proj_in.weight"] @ mean)
    state["decoder.proj_in.weight"].mul_(scale)


def _save(vae: nn.ModuleDict, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    halved = {name: tensor.half() for name, tensor in vae.state_dict().items()}
    save_file(halved, folder / "diffusion_pytorch_model.safetensors")
    described = {"_class_name": "ViTVAE", "model_type": "vit", "ddconfig": CONFIG.model_dump()}
    (folder / "config.json").write_text(json.dumps(described, indent=2) + "\n")
