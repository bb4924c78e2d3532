"""A video's noise, a chunk at a time.

A seed means one draw `[16, F, h, w]` on the CPU, so that it is the same on every device. That
draw would grow with the length, so each channel has a generator that stands at its place in it.
"""

import torch
from torch import Tensor

from flowgen.models.geometry import LATENT_CHANNELS
from flowgen.models.magi.config import CHUNK

BLOCK = 16  # torch makes this many normal values at once, so draws of whole blocks join up
MOST = BLOCK * 2**14  # values drawn at once to be skipped


class Reader:
    def __init__(self, state: Tensor, drawn: int = 0) -> None:
        self.generator, self.drawn = torch.Generator("cpu").set_state(state), drawn

    def skip_to(self, position: int) -> None:
        """To the start of the block that holds it."""
        while count := min(position - position % BLOCK - self.drawn, MOST):
            self.drawn += len(torch.randn(count, generator=self.generator))

    def peek(self, start: int, count: int) -> Tensor:
        """Later calls may not start before this one."""
        self.skip_to(start)
        copy, offset = Reader(self.generator.get_state()), start - self.drawn
        values = torch.randn(-(-(offset + count) // BLOCK) * BLOCK, generator=copy.generator)
        return values[offset : offset + count]


class Noise:
    def __init__(self, seed: int, chunks: int, size: tuple[int, int]) -> None:
        self.shape, self.values = (CHUNK, *size), CHUNK * size[0] * size[1]
        self.starts = [channel * chunks * self.values for channel in range(LATENT_CHANNELS)]
        scout, self.readers = Reader(torch.Generator("cpu").manual_seed(seed).get_state()), []
        for start in self.starts:
            scout.skip_to(start)
            self.readers.append(Reader(scout.generator.get_state(), scout.drawn))

    def __call__(self, chunk: int) -> Tensor:
        """`[16, 6, h, w]`, for chunks in rising order."""
        channels = [
            reader.peek(start + chunk * self.values, self.values).view(self.shape)
            for reader, start in zip(self.readers, self.starts, strict=True)
        ]
        return torch.stack(channels)
