"""Measures the change between steps and the motion between frames, for a model's `Signals`."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-8


def relative_change(now: Tensor, before: Tensor) -> float:
    return pooled_change([(now, before)])


def pooled_change(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Return `mean|now - before| / mean|before|` over equal-sized pairs, as if concatenated."""
    means = [
        torch.stack([(now - before).abs_().mean(), before.abs().mean()]) for now, before in pairs
    ]
    change, size = torch.stack(means).mean(0)
    return float(change / (size + EPSILON))


def hidden_motion(hidden: Tensor) -> Tensor:
    """Return the relative difference of consecutive frames: `[F, S, D]` to `[F - 1, S]`."""
    return hidden.diff(dim=0).abs().mean(-1) / (hidden[:-1].abs().mean(-1) + EPSILON)


def latent_motion(latents: Tensor, patch: int) -> Tensor:
    """Return the absolute difference of consecutive frames: `[C, F, h, w]` to `[F - 1, S]`."""
    return F.avg_pool2d(latents.diff(dim=1).abs().mean(0, keepdim=True), patch)[0].flatten(1)


def scale_per_frame(motion: Tensor, constant: float = 0) -> Tensor:
    """Min-max normalise each row of `[F, S]` to 0..1. A flat row becomes `constant`."""
    low, high = torch.aminmax(motion, dim=1, keepdim=True)
    return torch.where(high == low, constant, (motion - low) / (high - low + EPSILON))
