"""Between frames, uint8 `[T, H, W, 3]`, and a VAE's pixels, `[3, T, H, W]` in [-1, 1]."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flowgen.errors import RunError

if TYPE_CHECKING:
    from numpy import ndarray


def to_pixels(frames: "ndarray | None", device: torch.device) -> Tensor | None:
    if frames is None:
        return None
    return torch.from_numpy(frames).to(device).permute(3, 0, 1, 2) / 127.5 - 1


def to_frames(pixels: Tensor) -> Tensor:
    """Truncated, not rounded, as both models' own code does."""
    if pixels.isnan().any():
        raise RunError("The VAE produced NaN pixels. Check that its weights are intact.")
    levels = (pixels / 2).add_(0.5).mul_(255).clamp_(0, 255)
    return levels.to(torch.uint8).permute(1, 2, 3, 0).contiguous().cpu()
