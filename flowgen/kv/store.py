"""The keys and values that chunks leave for each other."""

import torch
from torch import Tensor


class KVStore:
    """Allocated once and written by position, so a chunk and its history are one view.

    Each layer has `[branches, heads, tokens, head_dim]` keys, stored after their norm and
    rotation, and values of the same shape.
    """

    def __init__(
        self, layers: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.layers = [torch.empty(2, *shape, dtype=dtype, device=device) for _ in range(layers)]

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
