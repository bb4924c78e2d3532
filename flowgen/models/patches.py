"""Between latents `[B, C, F, h, w]` and the values of their tokens, `[B, F, S, 4C]`.

Both models read a patch as (channel, dy, dx) and write it as (dy, dx, channel).
"""

from torch import Tensor

from flowgen.models.geometry import PATCH


def to_patches(latents: Tensor) -> Tensor:
    cells = latents.unflatten(4, (-1, PATCH)).unflatten(3, (-1, PATCH))
    # (B, channel, frame, row, dy, column, dx) -> (B, frame, row, column, channel, dy, dx)
    return cells.permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(2, 3)


def from_patches(patches: Tensor, rows: int) -> Tensor:
    """`rows` is the number of rows of tokens in a frame."""
    cells = patches.unflatten(3, (PATCH, PATCH, -1)).unflatten(2, (rows, -1))
    # (B, frame, row, column, dy, dx, channel) -> (B, channel, frame, row, dy, column, dx)
    return cells.permute(0, 6, 1, 2, 4, 3, 5).flatten(5).flatten(3, 4)
