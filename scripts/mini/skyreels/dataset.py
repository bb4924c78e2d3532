"""Clips of the mini world, encoded once by the trained VAE."""

import random
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from scripts.mini.precision import mixed_precision
from scripts.mini.scenes import Subject, render
from scripts.mini.skyreels.train_vae import encode

# Most training steps see the start of a window only, so most clips can be short.
SHORT, LONG = 10, 25
LONG_EVERY = 4


def subjects(count: int, seed: int) -> list[Subject]:
    rng = random.Random(seed)
    return [Subject.draw(rng) for _ in range(count)]


@torch.no_grad()
def encode_clips(folder: Path, count: int, seed: int) -> list[Tensor]:
    """Normalised latents `[16, F, 16, 16]`, one for each of `subjects(count, seed)`."""
    vae: Any = AutoencoderKLWan.from_pretrained(folder / "vae", low_cpu_mem_usage=False).float()
    mean = torch.tensor(vae.config.latents_mean).view(16, 1, 1, 1)
    rng = random.Random(seed + 1)
    clips = []
    for index, subject in enumerate(subjects(count, seed)):
        length = SHORT if index % LONG_EVERY else LONG
        with mixed_precision():
            latents = encode(vae, render(subject, 4 * length - 3, rng)[None])[0]
        clips.append(((latents - mean) / vae.config.latents_std[0]).half())
    return clips
