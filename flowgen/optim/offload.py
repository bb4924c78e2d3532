"""Copies between the host and a GPU that run beside its arithmetic."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

Index = tuple[slice | int, ...]
HOST = torch.device("cpu")
WHOLE: Sequence[Index] = [()]

ALIGNMENT = 256  # bytes, as a GPU's allocator gives


def host_buffer(size: int, device: torch.device) -> Tensor:
    """Bytes that a GPU can copy by itself. `pin_memory` would round them up to a power of two."""
    buffer = torch.empty(size, dtype=torch.uint8)
    if device.type == "cuda" and size:
        runtime, address = torch.cuda.cudart(), buffer.data_ptr()
        with torch.cuda.device(device):
            refused = int(runtime.cudaHostRegister(address, size, 0))
        if refused:  # some systems pin only a share of their memory
            with suppress(RuntimeError):  # the next kernel reports the error, and clears it
                torch.ones(1, device=device)
            warnings.warn("Memory cannot be pinned, so copies to the GPU are slower.", stacklevel=1)
            return buffer

        def release() -> None:
            torch.cuda.synchronize(device)  # a copy may still be on its way
            runtime.cudaHostUnregister(address)

        weakref.finalize(buffer.untyped_storage(), release).atexit = False
    return buffer


class HostBuffers:
    """Pinning takes far longer than a copy, so a run uses its buffers again."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.held: dict[int, Tensor] = {}

    def get(self, key: int, size: int) -> Tensor:
        if key not in self.held or len(self.held[key]) < size:
            self.held.pop(key, None)
            self.held[key] = host_buffer(size, self.device)
        return self.held[key][:size]


class CopyStream:
    """A queue of copies. Each starts after the arithmetic that was ordered before it."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Any:
        """Each pair is a target and its source. Returns a ticket for `wait`."""
        if self.stream is None:
            for target, source in pairs:
                target.copy_(source)
            return None
        self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))
        with torch.cuda.stream(self.stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
                (target if target.is_cuda else source).record_stream(self.stream)
        return self.stream.record_event()

    def wait(self, ticket: Any) -> None:
        """Later arithmetic waits for those copies. The host does not."""
        if self.stream is not None:
            torch.cuda.current_stream(self.stream.device).wait_event(ticket)


def spread(count: int, layers: int) -> list[int]:
    """The layers to keep on the host: evenly apart, so that the others' time hides each copy."""
    return [layers * (n + 1) // count - 1 for n in range(count)]


class Prefetcher:
    """Brings layers from the host through two slots: one in use, and one filling for the next.

    Every part that is copied must be one stretch of memory, or the host would wait for it.
    """

    def __init__(self, hosted: Mapping[int, Tensor], device: torch.device) -> None:
        self.hosted, self.link = hosted, CopyStream(device)
        slots = [torch.empty_like(layer, device=device) for layer in list(hosted.values())[:2]]
        self.slots = {layer: slots[n % 2] for n, layer in enumerate(hosted)}
        self.coming: tuple[int, Sequence[Index]] | None = None
        self.ticket: Any = None

    def fetch(self, layer: int, parts: Sequence[Index] = WHOLE) -> None:
        """Call it for every layer in turn. It expects the next to want the same parts."""
        if layer in self.hosted:
            self._order(layer, parts)
            self.link.wait(self.ticket)
            self.coming = None
        if (following := next((n for n in self.hosted if n > layer), None)) is not None:
            self._order(following, parts)

    def write_back(self, layer: int, parts: Sequence[Index] = WHOLE) -> None:
        if layer in self.hosted:
            self.link.copy([(self.hosted[layer][part], self.slots[layer][part]) for part in parts])

    def _order(self, layer: int, parts: Sequence[Index]) -> None:
        if self.coming != (layer, parts):
            pairs = [(self.slots[layer][part], self.hosted[layer][part]) for part in parts]
            self.coming, self.ticket = (layer, parts), self.link.copy(pairs)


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

    prefetcher: Prefetcher | None = None

    def prefetched(self) -> Iterator[Any]:
        for index, block in enumerate(self):
            if self.prefetcher:
                self.prefetcher.fetch(index)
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
            self.prefetcher = Prefetcher(hosted, device)
            for index, slot in self.prefetcher.slots.items():
                weights = dict(zip(names, views(slot, tensors), strict=True))
                self[index].load_state_dict(weights, assign=True)
        return {f"blocks.{index}.{name}" for index in hosted for name in names}
