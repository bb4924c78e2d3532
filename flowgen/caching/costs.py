"""Iterations of the sampling loop, and what they cost in FLOPs, as forecast or as executed."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from flowgen.state import Stateful

if TYPE_CHECKING:
    from torch import Tensor


NEAR = 0.05  # costs that differ by no more than this share count as the same


@dataclass(frozen=True)
class Iteration:
    """One turn of the sampling loop, in which every active chunk takes one step."""

    index: int
    count: int  # iterations in the window
    steps: dict[int, int]  # the step that each active chunk takes, oldest chunk first
    last_step: int
    branches: int
    threshold: float | None = None  # replaces the settings' one, while a run is steered to a cost

    def pairs(self) -> Iterator[tuple[int, int]]:
        """Yield each (chunk, branch) that needs a decision."""
        return ((chunk, branch) for chunk in self.steps for branch in range(self.branches))


class TokenPass(NamedTuple):
    chunk: int
    tokens: "Tensor"
    chunk_tokens: int
    weight: float  # its branch's share


class IterationCost(NamedTuple):
    """One iteration."""

    flops: int
    shares: dict[int, float]  # of each active chunk's tokens computed, averaged over branches
    prices: dict[int, int]  # the FLOPs of each active chunk's own passes
    idle: int  # the FLOPs that are due, now or later, even if every chunk is reused
    token_passes: Sequence[TokenPass] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class WindowCosts:
    """What a model knows of a window beforehand."""

    iterations: Sequence[Iteration]
    entries: Sequence[IterationCost]  # their cost if nothing is reused
    change: Callable[[Iteration, int | None], float]  # its guess at `Signals.change`
    frames: int  # in a chunk
    levels: Sequence[float]  # of noise, before each step and after the last
    anchors: Container[int] = ()  # iterations, besides the first, that a plan must compute
    apart: bool = True  # whether the oldest chunks can compute without the others
    repeats: bool = False  # a reused step repeats the last computed one's change


def straight_change(before: float, now: float) -> float:
    """A latent's relative change on a straight line between noise and data of equal size."""
    return math.sqrt(2) * abs(now - before) / math.hypot(before, 1 - before)


class RunStats(Stateful):
    saved = ("flops", "totals", "shares", "thresholds", "starts")

    def __init__(self, setup_flops: int = 0) -> None:
        self.flops = setup_flops
        self.totals: list[int] = []  # `flops` after each iteration
        self.shares: dict[tuple[int, int], list[float]] = defaultdict(list)
        self.thresholds: list[tuple[int, int, float]] = []  # window, iteration, value
        self.starts: dict[tuple[int, int], int] = {}  # the iteration of each chunk's first step

    def add(self, window: int, entry: IterationCost) -> None:
        self.flops += entry.flops
        self.totals.append(self.flops)
        for chunk, share in entry.shares.items():
            self.shares[window, chunk].append(share)
            self.starts.setdefault((window, chunk), len(self.totals) - 1)

    def reuse(self) -> dict[str, Any]:
        return {
            "computed_fraction": fmean(share for row in self.shares.values() for share in row),
            "chunks": [
                {"window": window, "chunk": chunk, "computed": shares}
                for (window, chunk), shares in self.shares.items()
            ],
            "thresholds": [
                dict(zip(("window", "iteration", "threshold"), change, strict=True))
                for change in self.thresholds
            ],
        }
