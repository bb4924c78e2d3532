"""How keys and values lie in the KV cache, and what a pass does there. It needs no torch."""

import math
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

GROUP = 32  # channels that are quantised on one scale


def group_size(head_dim: int) -> int:
    return math.gcd(head_dim, GROUP)


def row_bytes(head_dim: int, bits: int | None, itemsize: int) -> int:
    """Of one head's key or value. A group's scale takes four."""
    if bits is None:
        return head_dim * itemsize
    return head_dim * bits // 8 + 4 * head_dim // group_size(head_dim)


class Eviction(NamedTuple):
    """The history at the front of a store shrinks, and the rest moves up. All in chunks' worth."""

    finished: int
    kept: int
    capacity: int  # of the store afterwards


class CacheShape(NamedTuple):
    layers: int
    branches: int
    heads: int
    head_dim: int
    frames: int  # latent frames in a chunk
    frame_tokens: int


class CacheAccess(NamedTuple):
    """What one pass does in every layer. Its own chunk is the last that it sees."""

    branches: slice
    seen: slice  # rows
    tokens: "Tensor | None" = None  # of its chunk, in a token step
    eviction: Eviction | None = None  # which happens first, scored by this pass's queries
    keeps_queries: bool = False  # to score an eviction that follows
