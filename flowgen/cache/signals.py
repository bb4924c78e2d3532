"""Measures of change between steps and of motion between frames, for a model's `Probe`."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-8


def relative_change(now: Tensor, before: Tensor) -> float:
    return float((now - before).abs().mean() / (before.abs().mean() + EPSILON))


def hidden_motion(hidden: Tensor) -> Tensor:
    """Hidden states `[F, S, D]` to each frame's relative difference from the last, `[F - 1, S]`."""
    return hidden.diff(dim=0).abs().mean(-1) / (hidden[:-1].abs().mean(-1) + EPSILON)


def latent_motion(latents: Tensor, patch: int) -> Tensor:
    """Latents `[C, F, h, w]` to each frame's absolute difference from the last, `[F - 1, S]`."""
    return F.avg_pool2d(latents.diff(dim=1).abs().mean(0, keepdim=True), patch)[0].flatten(1)


def scale_per_frame(motion: Tensor) -> Tensor:
    """Stretch each row of `[F, S]` to 0..1. A constant row becomes 0."""
    low, high = torch.aminmax(motion, dim=1, keepdim=True)
    return (motion - low) / (high - low + EPSILON)
