"""Where `auto` puts a window's computed steps: the plan with the least error at a given cost.

A chunk computes only when all earlier active chunks do, so the keys that it reads are never stale.
On a *beat* all of them compute. After its last beat a chunk may take *closing* steps alone.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

from flowgen.cache.auto import AutoSettings
from flowgen.cache.rehearsal import Course

Depths = list[int]  # for each iteration, how many of its chunks compute, oldest first
RATES = (1e-15, 1e15)  # the range that is searched of the error that a whole window's FLOPs buy


class Gaps:
    """The error of predicting the steps between two computed ones, for one chunk."""

    def __init__(self, effects: Sequence[float]) -> None:
        self.steps, total = len(effects), sum(effects)
        self.effects = [effect / total for effect in effects]
        self.error = cache(self._error)

    def _error(self, before: int, after: int) -> float:
        """A line through two points of a curve is off by the product of the distances to them.

        `before` is -1 if no step was computed before, and `after` is `steps` if none is after.
        The second point then lies on the same side as the first, and as far again.
        """
        length = after - before
        first, second = (after, after + length) if before < 0 else (before, after)
        if after == self.steps:
            second = before - length
        skipped = range(before + 1, after)
        return sum(self.effects[step] * abs((step - first) * (step - second)) for step in skipped)


class Placement:
    def __init__(self, settings: AutoSettings, course: Course) -> None:
        self.course, self.gaps = course, Gaps(settings.effects(course.levels))
        self.reach, self.count = settings.reach(self.gaps.steps), len(course.iterations)
        self.chunks = [list(iteration.steps) for iteration in course.iterations]
        self.starts = {c: it.index - s for it in course.iterations for c, s in it.steps.items()}
        # The FLOPs of each iteration, by its depth.
        self.prices = [
            [entry.idle, *(entry.flops - sum(own[depth + 1 :]) for depth in range(len(own)))]
            for entry in course.entries
            for own in [list(entry.prices.values())]
        ]
        self.most = sum(prices[-1] for prices in self.prices)
        self.links = [list(self._links(beat)) for beat in range(self.count + 1)]
        self.least = self.cost(self._cheapest(RATES[1]))

    def cost(self, depths: Depths) -> int:
        return sum(prices[depth] for prices, depth in zip(self.prices, depths, strict=True))

    def plan(self, flops: float) -> Depths:
        """Bisects for the exchange rate between error and FLOPs at which the best plan fits."""
        low, high = RATES
        dense, sparse = list(map(len, self.chunks)), self._cheapest(high)
        while high > 1.02 * low:
            rate = math.sqrt(low * high)
            if self.cost(depths := self._cheapest(rate)) > flops:
                low, dense = rate, depths
            else:
                high, sparse = rate, depths
        # Both are best at that rate, and so is one that changes over on a beat that they share.
        spare, change = flops - self.cost(sparse), 0
        extra = accumulate(p[d] - p[s] for p, d, s in zip(self.prices, dense, sparse, strict=True))
        for index, spent in enumerate(extra, start=1):
            shared = index == self.count or dense[index] == sparse[index] == len(self.chunks[index])
            change = index if shared and spent <= spare else change
        return self._topped_up(dense[:change] + sparse[change:], flops)

    def _links(self, beat: int) -> Iterator[tuple[int, float, list[int]]]:
        """Each beat that may come before this one, the error between, and the chunks that end."""
        for before in reversed(range(max(beat - self.reach, 0), beat)):
            error, ending = 0.0, []
            for chunk in range(self.chunks[before][0], self.chunks[beat - 1][-1] + 1):
                start = self.starts[chunk]
                if beat - start < self.gaps.steps:
                    error += self.gaps.error(max(before - start, -1), beat - start)
                else:
                    ending.append(chunk)
            yield before, error, ending
            if before in self.course.anchors:
                return

    def _cheapest(self, rate: float) -> Depths:
        """The plan with the least error plus `rate` times its cost: a shortest path over beats."""
        rate /= self.most
        closings = {chunk: self._closings(chunk, rate) for chunk in self.starts}
        best: list[tuple[float, int, list[int]]] = [(0, 0, [])]
        for beat in range(1, self.count + 1):
            price = self.prices[beat][-1] - self.prices[beat][0] if beat < self.count else 0
            total, before, ending = min(
                (best[at][0] + error + sum(closings[c][at][0] for c in ends), at, ends)
                for at, error, ends in self.links[beat]
            )
            best.append((total + rate * price, before, ending))
        depths, beat = [0] * self.count, self.count
        while beat:
            _, beat, ending = best[beat]
            depths[beat] = len(self.chunks[beat])
            for index in (index for chunk in ending for index in closings[chunk][beat][1]):
                depths[index] = 1
        return depths

    def _closings(self, chunk: int, rate: float) -> dict[int, tuple[float, list[int]]]:
        """For each iteration that may be a chunk's last beat, the best way on from there."""
        start, steps = self.starts[chunk], self.gaps.steps
        ways: dict[int, tuple[float, list[int]]] = {}
        for step in reversed(range(steps - self.reach, steps)):
            options: list[tuple[float, list[int]]] = [(self.gaps.error(step, steps), [])]
            for index, (rest, later) in ways.items():
                if self.course.apart and self.chunks[index][0] == chunk:
                    price = self.prices[index][1] - self.prices[index][0]
                    error = self.gaps.error(step, index - start)
                    options.append((error + rate * price + rest, [index, *later]))
            ways[start + step] = min(options)
        return ways

    def _topped_up(self, depths: Depths, flops: float) -> Depths:
        """Spends what is left, a chunk's step at a time, where it removes most error per FLOP."""
        while True:
            spare, offers = flops - self.cost(depths), []
            for index, (depth, chunks) in enumerate(zip(depths, self.chunks, strict=True)):
                deeper = min(depth + 1, len(chunks)) if self.course.apart else len(chunks)
                price = self.prices[index][deeper] - self.prices[index][depth]
                if 0 < price < 2 * spare:  # it brings the cost nearer
                    gain = sum(self._gain(depths, index, chunk) for chunk in chunks[depth:deeper])
                    offers.append((gain / price, index, deeper))
            if not offers:
                return depths
            _, index, depths[index] = max(offers)

    def _gain(self, depths: Depths, index: int, chunk: int) -> float:
        start, steps, error = self.starts[chunk], self.gaps.steps, self.gaps.error

        def computes(step: int) -> bool:
            return chunk in self.chunks[start + step][: depths[start + step]]

        step = index - start
        before = next(filter(computes, reversed(range(step))), -1)
        after = next(filter(computes, range(step, steps)), steps)
        return error(before, after) - error(before, step) - error(step, after)
