"""The account of a run's work, as forecast or as done."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from flowgen.resume.stateful import Stateful

if TYPE_CHECKING:
    from torch import Tensor

NEAR = 0.05  # costs that differ by no more than this share count as the same


class TokenPass(NamedTuple):
    chunk: int
    tokens: "Tensor"
    chunk_tokens: int
    weight: float  # its branch's share


class Entry(NamedTuple):
    """One iteration."""

    flops: int
    shares: dict[int, float]  # of each active chunk's tokens computed, averaged over branches
    prices: dict[int, int]  # the FLOPs of each active chunk's own passes
    idle: int  # the FLOPs that are due, now or later, even if every chunk is reused
    token_passes: Sequence[TokenPass] = ()


class Ledger(Stateful):
    saved = ("flops", "totals", "shares", "thresholds", "starts")

    def __init__(self, setup_flops: int = 0) -> None:
        self.flops = setup_flops
        self.totals: list[int] = []  # `flops` after each iteration
        self.shares: dict[tuple[int, int], list[float]] = defaultdict(list)
        self.thresholds: list[tuple[int, int, float]] = []  # window, iteration, value
        self.starts: dict[tuple[int, int], int] = {}  # the iteration of each chunk's first step

    def add(self, window: int, entry: Entry) -> None:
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
