"""Rotary positions over frame, row and column. The frame position restarts in each window."""

import torch
from torch import Tensor


def rotary_table(frames: int, rows: int, columns: int, head_dim: int) -> Tensor:
    """Unit complex numbers `[frames, rows * columns, head_dim / 2]`, one per channel pair."""
    spatial = head_dim // 6
    pairs = (head_dim // 2 - 2 * spatial, spatial, spatial)
    axes = (torch.arange(size, dtype=torch.float64) for size in (frames, rows, columns))
    angles = torch.cat(
        [
            position[..., None] * 10000 ** (-torch.arange(count, dtype=torch.float64) / count)
            for position, count in zip(torch.meshgrid(*axes, indexing="ij"), pairs, strict=True)
        ],
        dim=-1,
    )
    return torch.complex(angles.cos().float(), angles.sin().float()).flatten(1, 2)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn adjacent channel pairs of float32 `[B, F, S, D]` by a table `[F, S, head_dim / 2]`."""
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, rotation.shape[-1], 2)))
    return torch.view_as_real(pairs * rotation[:, :, None]).flatten(-3)
