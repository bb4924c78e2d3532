"""Projections of one input as one matrix product, although checkpoints store them apart."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from flowgen.engine.operations import Linear, linear


class Fused(Linear):
    """`parts` has each projection's name, as its sibling module would be called, and its width."""

    def __init__(self, width: int, parts: dict[str, int], bias: bool = True) -> None:
        super().__init__(width, sum(parts.values()), bias)
        self.parts = parts

    def apart(self, x: Tensor, wanted: slice | None = None) -> tuple[Tensor, ...]:
        """Views of each projection, or of those `wanted` alone."""
        widths = list(self.parts.values())
        if wanted is None:
            return self(x).split(widths, dim=-1)
        start = sum(widths[: wanted.start or 0])
        rows = slice(start, start + sum(widths[wanted]))
        with torch.inference_mode(False):  # in which torchao cannot slice an FP8 matrix
            weight, bias = self.weight[rows], None if self.bias is None else self.bias[rows]
        return linear(x, weight, bias).split(widths[wanted], dim=-1)


def stored_apart(network: nn.Module) -> dict[str, Tensor]:
    """Its `state_dict` as a checkpoint has it."""
    state = network.state_dict()
    for name, parts in _parts(network).items():
        state |= zip(parts, state.pop(name).split(list(parts.values())), strict=True)
    return state


def joining(network: nn.Module, read: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """From a reader of a checkpoint's tensors, by name, makes one of the network's."""
    fused = _parts(network)

    def joined(name: str, *place: object) -> Tensor:
        if name not in fused:
            return read(name, *place)
        return torch.cat([read(part, *place) for part in fused[name]])

    return joined


def _parts(network: nn.Module) -> dict[str, dict[str, int]]:
    """For each fused tensor, the name and rows of its parts."""
    return {
        f"{path}.{kind}": {
            f"{path.rpartition('.')[0]}.{part}.{kind}": rows for part, rows in module.parts.items()
        }
        for path, module in network.named_modules()
        if isinstance(module, Fused)
        for kind, _ in module.named_parameters()
    }
