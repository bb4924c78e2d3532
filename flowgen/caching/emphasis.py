"""Plans `auto` by step number under `cache.emphasis`, exactly as the first release did.

Its calibrated presets and unfinished videos depend on these plans, so they must not change.
A chunk computes only when all earlier active chunks do. In a *joint iteration* all of them compute.
After its last joint iteration, a chunk may compute its final steps alone.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from statistics import fmean

from flowgen.caching.costs import WindowCosts

Depths = list[int]  # for each iteration, how many of its chunks compute, oldest first
RATES = (1e-15, 1e15)  # the search range of the Lagrange multiplier, in error per window's FLOPs


def step_weights(emphasis: Sequence[float], sigmas: Sequence[float]) -> list[float]:
    """Return the weight of an error in each step. `sigmas` end with 0.

    A term is added since the velocity curves most where a step removes much of the noise left.
    """
    from numpy import interp, linspace

    shares = [1 - after / before for before, after in pairwise(sigmas)]
    known, wanted = linspace(0, 1, len(emphasis)), linspace(0, 1, len(shares))
    weights, large = interp(wanted, known, emphasis).tolist(), 2 * fmean(shares)
    return [weight + (share / large) ** 2 for weight, share in zip(weights, shares, strict=True)]


class GapErrors:
    """Estimates the error of predicting a chunk's skipped steps between two computed ones."""

    def __init__(self, weights: Sequence[float]) -> None:
        self.steps, total = len(weights), sum(weights)
        self.weights = [weight / total for weight in weights]
        self.error = cache(self._error)

    def _error(self, before: int, after: int) -> float:
        """Sum each skipped step's error: the product of its distances to the line's two points.

        `before` is -1 if no step was computed before, and `after` is `steps` if none is after.
        The second point then lies on the same side as the first, and as far again.
        """
        length = after - before
        first, second = (after, after + length) if before < 0 else (before, after)
        if after == self.steps:
            second = before - length
        skipped = range(before + 1, after)
        return sum(self.weights[step] * abs((step - first) * (step - second)) for step in skipped)


class EmphasisPlanner:
    """Chooses the steps of one window to compute, for the least error within a FLOP budget."""

    def __init__(self, window: WindowCosts, emphasis: Sequence[float], max_gap: int) -> None:
        self.window, self.gaps = window, GapErrors(step_weights(emphasis, window.sigmas))
        self.max_gap, self.count = max_gap, len(window.iterations)
        self.chunks = [list(iteration.steps) for iteration in window.iterations]
        self.starts = {c: it.index - s for it in window.iterations for c, s in it.steps.items()}
        # The FLOPs of each iteration, by its depth.
        self.prices = [
            [full.idle, *(full.flops - sum(by_chunk[d + 1 :]) for d in range(len(by_chunk)))]
            for full in window.full_costs
            for by_chunk in [list(full.prices.values())]
        ]
        self.most = sum(prices[-1] for prices in self.prices)
        self.edges = [list(self._edges_into(index)) for index in range(self.count + 1)]
        self.least = self.cost(self._shortest_path(RATES[1]))

    def cost(self, depths: Depths) -> int:
        return sum(prices[depth] for prices, depth in zip(self.prices, depths, strict=True))

    def computed(self, flops: float) -> list[frozenset[int]]:
        """Return the chunks that compute in each iteration, for a cost near `flops`."""
        depths = zip(self.chunks, self.plan(flops), strict=True)
        return [frozenset(chunks[:depth]) for chunks, depth in depths]

    def plan(self, flops: float) -> Depths:
        """Return the plan for a budget, by bisecting the rate at which error trades for FLOPs."""
        low, high = RATES
        dense, sparse = list(map(len, self.chunks)), self._shortest_path(high)
        while high > 1.02 * low:
            rate = math.sqrt(low * high)
            if self.cost(depths := self._shortest_path(rate)) > flops:
                low, dense = rate, depths
            else:
                high, sparse = rate, depths
        # Both are optimal at this rate, as is a switch between them at a shared joint iteration.
        spare, switch = flops - self.cost(sparse), 0
        extra = accumulate(p[d] - p[s] for p, d, s in zip(self.prices, dense, sparse, strict=True))
        for index, spent in enumerate(extra, start=1):
            shared = index == self.count or dense[index] == sparse[index] == len(self.chunks[index])
            switch = index if shared and spent <= spare else switch
        return self._spend_remainder(dense[:switch] + sparse[switch:], flops)

    def _edges_into(self, index: int) -> Iterator[tuple[int, float, list[int]]]:
        """Yield each possible previous joint iteration, the gap's error and chunks ending in it."""
        for before in reversed(range(max(index - self.max_gap, 0), index)):
            error, ending = 0.0, []
            for chunk in range(self.chunks[before][0], self.chunks[index - 1][-1] + 1):
                start = self.starts[chunk]
                if index - start < self.gaps.steps:
                    error += self.gaps.error(max(before - start, -1), index - start)
                else:
                    ending.append(chunk)
            yield before, error, ending
            if before in self.window.anchors:
                return

    def _shortest_path(self, rate: float) -> Depths:
        """Minimise `error + rate * cost`, as a shortest path through the joint iterations."""
        rate /= self.most
        tails = {chunk: self._tails(chunk, rate) for chunk in self.starts}
        best: list[tuple[float, int, list[int]]] = [(0, 0, [])]
        for index in range(1, self.count + 1):
            price = self.prices[index][-1] - self.prices[index][0] if index < self.count else 0
            total, before, ending = min(
                (best[at][0] + error + sum(tails[c][at][0] for c in ends), at, ends)
                for at, error, ends in self.edges[index]
            )
            best.append((total + rate * price, before, ending))
        depths, index = [0] * self.count, self.count
        while index:
            _, index, ending = best[index]
            depths[index] = len(self.chunks[index])
            for solo in (solo for chunk in ending for solo in tails[chunk][index][1]):
                depths[solo] = 1
        return depths

    def _tails(self, chunk: int, rate: float) -> dict[int, tuple[float, list[int]]]:
        """Map each possible last joint iteration of a chunk to the best solo iterations after."""
        start, steps = self.starts[chunk], self.gaps.steps
        best: dict[int, tuple[float, list[int]]] = {}
        for step in reversed(range(steps - self.max_gap, steps)):
            options: list[tuple[float, list[int]]] = [(self.gaps.error(step, steps), [])]
            for index, (rest, later) in best.items():
                if self.window.independent and self.chunks[index][0] == chunk:
                    price = self.prices[index][1] - self.prices[index][0]
                    error = self.gaps.error(step, index - start)
                    options.append((error + rate * price + rest, [index, *later]))
            best[start + step] = min(options)
        return best

    def _spend_remainder(self, depths: Depths, flops: float) -> Depths:
        """Greedily spend the leftover budget on the steps that remove the most error per FLOP."""
        while True:
            spare, candidates = flops - self.cost(depths), []
            for index, (depth, chunks) in enumerate(zip(depths, self.chunks, strict=True)):
                deeper = min(depth + 1, len(chunks)) if self.window.independent else len(chunks)
                price = self.prices[index][deeper] - self.prices[index][depth]
                if 0 < price < 2 * spare:  # it brings the cost nearer to the budget
                    gain = sum(self._gain(depths, index, chunk) for chunk in chunks[depth:deeper])
                    candidates.append((gain / price, index, deeper))
            if not candidates:
                return depths
            _, index, depths[index] = max(candidates)

    def _gain(self, depths: Depths, index: int, chunk: int) -> float:
        start, steps, error = self.starts[chunk], self.gaps.steps, self.gaps.error

        def computes(step: int) -> bool:
            return chunk in self.chunks[start + step][: depths[start + step]]

        step = index - start
        before = next(filter(computes, reversed(range(step))), -1)
        after = next(filter(computes, range(step, steps)), steps)
        return error(before, after) - error(before, step) - error(step, after)
