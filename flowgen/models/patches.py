"""Between latents `[B, C, F, h, w]` and the values of their tokens, `[B, F, S, 4C]`.

Both models read a patch as (channel, dy, dx) and write it as (dy, dx, channel).
"""

from torch import Tensor

from flowgen.models.geometry import PATCH


def to_patches(latents: Tensor) -> Tensor:
    cells = latents.unflatten(4, (-1, PATCH)).unflatten(3, (-1, PATCH))
    # (B, channel, frame, row, dy, column, dx) -> (B, channel, dy, dx, frame, row, column). Two
    # copies along long axes are three times as fast as one along dx.
    planes = cells.permute(0, 1, 4, 6, 2, 3, 5).contiguous()
    return planes.flatten(5).flatten(1, 3).movedim(1, -1).contiguous()


def from_patches(patches: Tensor, rows: int) -> Tensor:
    """`rows` is the number of rows of tokens in a frame."""
    cells = patches.unflatten(3, (PATCH, PATCH, -1)).unflatten(2, (rows, -1))
    # (B, frame, row, column, dy, dx, channel) -> (B, channel, frame, row, dy, column, dx)
    return cells.permute(0, 6, 1, 2, 4, 3, 5).flatten(5).flatten(3, 4)
