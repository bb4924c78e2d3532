"""How a run executes either transformer's layers: offloaded, sliced or compiled."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flowgen.engine import compiling
from flowgen.engine.transfers import Conveyor, host_buffer, spread

ALIGNMENT = 256  # bytes, as a GPU's allocator gives


class Execution(NamedTuple):
    slices: int = 1  # of the feed-forward
    call: Callable[..., Any] = compiling.call  # takes a stage of a layer and its arguments


PLAIN = Execution()


def offsets(tensors: Iterable[Tensor]) -> list[int]:
    """Where each would start in one buffer, and then the buffer's size."""
    return list(accumulate((-(-t.nbytes // ALIGNMENT) * ALIGNMENT for t in tensors), initial=0))


def views(buffer: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return [
        buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for start, tensor in zip(offsets(like), like, strict=False)
    ]


class Blocks(nn.ModuleList):
    """An offloaded layer's weights are views of a slot, and right only during its turn."""

    conveyor: Conveyor | None = None

    def in_turn(self) -> Iterator[Any]:
        for index, block in enumerate(self):
            if self.conveyor:
                self.conveyor.bring(index)
            yield block

    def offload(self, count: int, read: Callable[[str], Tensor], device: torch.device) -> set[str]:
        """Fill `count` layers from `read`, which gives CPU tensors. Returns the names it read."""
        hosted, names = {}, list(self[0].state_dict())
        for index in spread(count, len(self)):
            tensors = [read(f"blocks.{index}.{name}") for name in names]
            hosted[index] = host_buffer(offsets(tensors)[-1], device)
            for view, tensor in zip(views(hosted[index], tensors), tensors, strict=True):
                view.copy_(tensor)
        if hosted:
            self.conveyor = Conveyor(hosted, device)
            for index, slot in self.conveyor.slots.items():
                weights = dict(zip(names, views(slot, tensors), strict=True))
                self[index].load_state_dict(weights, assign=True)
        return {f"blocks.{index}.{name}" for index in hosted for name in names}


def in_slices(function: Callable[[Tensor], Tensor], x: Tensor, count: int) -> Tensor:
    """A function of each token alone, on a share of the tokens `[..., n, D]` at a time."""
    if count == 1:
        return function(x)
    return torch.cat([function(part) for part in x.flatten(0, -2).chunk(count)]).view(x.shape)
