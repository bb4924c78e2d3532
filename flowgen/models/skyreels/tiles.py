"""Cutting a frame into tiles whose margins hide the cuts from a stack of convolutions."""

import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple


class Band(NamedTuple):
    """A tile along one axis, in latent cells."""

    start: int
    stop: int
    before: int  # the margins, whose results are thrown away
    after: int

    def read(self, scale: int = 1) -> slice:
        return slice((self.start - self.before) * scale, (self.stop + self.after) * scale)

    def kept(self, scale: int = 1) -> slice:
        """Of what is made from `read`."""
        return slice(self.before * scale, (self.before + self.stop - self.start) * scale)

    def place(self, scale: int = 1) -> slice:
        return slice(self.start * scale, self.stop * scale)

    @property
    def size(self) -> int:
        return self.before + self.stop - self.start + self.after


def reach(blocks: int) -> int:
    """How many cells away the decoder's convolutions see, with this many blocks at each of its
    four sizes. The encoder's see less far.
    """
    return math.ceil(2 * blocks + (2 * blocks + 1) * (1 / 2 + 1 / 4 + 1 / 8) + 1 / 8)


def tiles(rows: int, columns: int, side: int, margin: int) -> list[tuple[Band, Band]]:
    """Even tiles of at most `side` cells, without their margins. A side of 0 gives one tile."""

    def bands(length: int) -> Iterator[Band]:
        count = math.ceil(length / side) if side else 1
        for start, stop in pairwise(length * n // count for n in range(count + 1)):
            yield Band(start, stop, min(margin, start), min(margin, length - stop))

    return list(product(bands(rows), bands(columns)))
