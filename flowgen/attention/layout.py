"""Describes the KV cache's layout and how a pass accesses it, without importing torch."""

import math
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

GROUP = 32  # channels that are quantised on one scale


def group_size(head_dim: int) -> int:
    return math.gcd(head_dim, GROUP)


def row_bytes(head_dim: int, bits: int | None, itemsize: int) -> int:
    """Return the bytes of one head's key or value. A quantised group's scale takes four."""
    if bits is None:
        return head_dim * itemsize
    return head_dim * bits // 8 + 4 * head_dim // group_size(head_dim)


class Eviction(NamedTuple):
    """Shrinks the history at the front of a KV cache from `finished` chunks' worth to `kept`."""

    finished: int
    kept: int
    capacity: int  # of the cache afterwards, in chunks


class CacheShape(NamedTuple):
    layers: int
    branches: int
    heads: int
    head_dim: int
    frames: int  # latent frames in a chunk
    frame_tokens: int


class CacheAccess(NamedTuple):
    """Says which rows a pass reads and writes in every layer. Its own chunk is the last it sees."""

    branches: slice
    seen: slice  # rows
    tokens: "Tensor | None" = None  # of its chunk, in a token step
    eviction: Eviction | None = None  # which happens first, scored by this pass's queries
    keeps_queries: bool = False  # to score an eviction that follows
