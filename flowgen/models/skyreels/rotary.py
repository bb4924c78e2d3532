"""Rotary positions over frame, row and column. The frame position restarts in each window."""

import torch
from torch import Tensor


def rotary_table(frames: int, rows: int, columns: int, head_dim: int) -> Tensor:
    """`[frames, rows * columns, head_dim]`: a cosine and a sine for each channel pair."""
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
    return torch.stack([angles.cos(), angles.sin()], dim=-1).float().flatten(-2).flatten(1, 2)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn adjacent channel pairs of float32 `[B, F, S, D]` by a table `[F, S, head_dim]`."""
    pairs = x.unflatten(-1, (-1, rotation.shape[-1] // 2, 2))
    turns = rotation.unflatten(-1, (1, -1, 2))
    if torch.compiler.is_compiling():  # it cannot fuse complex numbers with their neighbours
        (a, b), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-3)
    turned = torch.view_as_complex(pairs) * torch.view_as_complex(turns)
    return torch.view_as_real(turned).flatten(-3)
