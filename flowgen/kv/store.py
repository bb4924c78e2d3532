"""The keys and values that chunks leave for each other."""

from typing import NamedTuple

import torch
from torch import Tensor

from flowgen.kv.compression import survivors
from flowgen.kv.settings import Eviction, KVSettings


class Shape(NamedTuple):
    layers: int
    branches: int
    heads: int
    head_dim: int
    frames: int  # latent frames in a chunk
    frame_tokens: int


class KVStore:
    """Written by position, so a chunk and its history are one view.

    Each layer has `[branches, heads, tokens, head_dim]` keys, stored after their norm and
    rotation, and values of the same shape. What survived eviction comes first, then whole chunks.
    """

    def __init__(self, shape: Shape, chunks: int, dtype: torch.dtype, device: torch.device):
        self.frame_tokens, self.chunk_tokens = shape.frame_tokens, shape.frames * shape.frame_tokens
        size = (2, shape.branches, shape.heads, chunks * self.chunk_tokens, shape.head_dim)
        self.layers = [torch.empty(size, dtype=dtype, device=device) for _ in range(shape.layers)]

    @property
    def nbytes(self) -> int:
        return sum(layer.untyped_storage().nbytes() for layer in self.layers)

    def write(
        self, layer: int, branches: slice, rows: slice | Tensor, keys: Tensor, values: Tensor
    ) -> None:
        """Keys and values of one branch are copied to all of `branches`."""
        for stored, new in zip(self.layers[layer], (keys, values), strict=True):
            stored[branches, :, rows] = new

    def read(self, layer: int, branches: slice, rows: slice) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer][:, branches, :, rows]
        return keys, values

    def share(self, rows: slice) -> None:
        """Give every branch the first one's keys and values in these rows."""
        for layer in self.layers:
            layer[:, 1:, :, rows] = layer[:, :1, :, rows]

    def compress(
        self, layer: int, eviction: Eviction, queries: Tensor, settings: KVSettings, branches: int
    ) -> None:
        """Keep the best of the history, by queries `[1 or branches, heads, Q, g, head_dim]`.

        `branches` is 1 where all of them hold the same history.
        """
        size = self.chunk_tokens
        keys = self.layers[layer][0, :branches, :, : eviction.finished * size]
        queries = queries.expand(branches, -1, -1, -1, -1)
        kept = [
            survivors(settings, *pair, eviction.kept * size, self.frame_tokens, size)
            for pair in zip(queries, keys, strict=True)
        ]
        stored = self.layers[layer]
        rows = torch.stack(kept)[..., None].expand(*stored.shape[:3], -1, stored.shape[4])
        self._evict(layer, eviction, stored.gather(3, rows))

    def forget(self, eviction: Eviction) -> None:
        """Drop the history's oldest chunks whole, as a bounded range does."""
        for index, layer in enumerate(self.layers):
            self._evict(index, eviction, layer[:, :, :, :0])

    def _evict(self, layer: int, eviction: Eviction, front: Tensor) -> None:
        """Freed rows take later chunks. If none will come, the layer moves to a smaller tensor."""
        size, rows = self.chunk_tokens, eviction.capacity * self.chunk_tokens
        old = new = self.layers[layer]
        if rows != old.shape[3]:
            new = self.layers[layer] = old.new_empty(*old.shape[:3], rows, old.shape[4])
        new[:, :, :, : front.shape[3]] = front
        targets = new[:, :, :, front.shape[3] :]
        sources = old[:, :, :, front.shape[3] + (eviction.finished - eviction.kept) * size :]
        # Chunk by chunk, since one copy would overlap itself.
        for start in range(0, min(targets.shape[3], sources.shape[3]), size):
            targets.narrow(3, start, size).copy_(sources.narrow(3, start, size))
