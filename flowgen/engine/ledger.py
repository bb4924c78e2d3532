"""The account of a run's work, as forecast or as done."""

from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """One iteration."""

    flops: int
    shares: dict[int, float]  # of each active chunk's tokens computed, averaged over branches


class Ledger:
    def __init__(self, setup_flops: int = 0) -> None:
        self.flops = setup_flops
        self.totals: list[int] = []  # `flops` after each iteration
        self.shares: dict[tuple[int, int], list[float]] = defaultdict(list)

    def add(self, window: int, entry: Entry) -> None:
        self.flops += entry.flops
        self.totals.append(self.flops)
        for chunk, share in entry.shares.items():
            self.shares[window, chunk].append(share)

    def reuse(self) -> dict[str, Any]:
        return {
            "computed_fraction": fmean(share for row in self.shares.values() for share in row),
            "chunks": [
                {"window": window, "chunk": chunk, "computed": shares}
                for (window, chunk), shares in self.shares.items()
            ],
        }
