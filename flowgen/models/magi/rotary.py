"""Rotary positions over frame, row and column, at frequencies that the model has learnt."""

import torch
from torch import Tensor

from flowgen.models.magi.config import CHUNK

SIDE = 16  # a frame of any size is laid on a centred grid of this side's area


def rotary_table(bands: Tensor, chunk: int, rows: int, columns: int) -> Tensor:
    """Cosines and sines `[2, tokens, 3 * bands]` for a chunk at its place in the video."""

    def centred(size: int, other: int) -> Tensor:
        extent = SIDE * (size / other) ** 0.5 - 1
        return (torch.arange(size, device=bands.device) - (size - 1) / 2) * extent / (size - 1)

    frames = torch.arange(CHUNK, device=bands.device).float() + CHUNK * chunk
    axes = torch.meshgrid(frames, centred(rows, columns), centred(columns, rows), indexing="ij")
    angles = torch.cat([position.reshape(-1, 1) * bands for position in axes], dim=1)
    return torch.stack([angles.cos(), angles.sin()])


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """Turn `[B, tokens, G, g, d]`. Channel m pairs with m + 3d/8, and the last quarter stays."""
    cos, sin = rotation[..., None, None, :]
    pairs = cos.shape[-1]
    first, second, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
    turned = (first * cos).addcmul_(second, sin, value=-1), (first * sin).addcmul_(second, cos)
    return torch.cat([*turned, rest], dim=-1)
