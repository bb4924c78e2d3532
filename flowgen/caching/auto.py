"""`auto`, flowgen's own policy, plans its computed steps beforehand and extrapolates the rest.

The plan is the one with the least expected error at a given cost. A chunk computes only when all
earlier active chunks do, so the keys that it reads are never stale. In a *joint* iteration all of
them compute. After its last joint iteration, a chunk may compute its closing steps alone.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from flowgen.caching.costs import Iteration, WindowCosts
from flowgen.caching.policy import Decisions, Policy, PolicySettings, Signals
from flowgen.caching.predictors import ChunkStepper, ExtrapolatingPredictor, Predictor

Weight = Annotated[float, Field(ge=1e-3, le=1e3)]

Depths = list[int]  # for each iteration, how many of its chunks compute, oldest first
RATES = (1e-15, 1e15)  # the range that is searched of the error that a whole window's FLOPs buy


class AutoSettings(PolicySettings):
    predicts: ClassVar[bool] = True

    method: str = "auto"
    # `last_step` is left out, since a plan need not compute a chunk's last step.
    finished_kv: Literal["exact", "clean"] = Field(
        default="exact",
        description="Where a finished chunk's keys and values come from. `exact` encodes its clean "
        "latent as the plain sampler does, and `clean` encodes it only once",
    )
    extrapolate: bool = Field(
        default=True, description="Extrapolate a skipped step's velocity, or else repeat the last"
    )
    correct: bool = Field(
        default=True, description="Redo skipped steps by interpolation after the next computed one"
    )
    emphasis: list[Weight] = Field(
        default=[2, 1],
        min_length=1,
        max_length=1000,
        description="How much a step matters, at even intervals from a chunk's first to its last",
    )
    max_reuses: int | None = Field(
        default=None,
        ge=1,
        le=1000,
        description="The most skipped steps in a row. If unset, a third of the steps",
    )

    @property
    def reuses(self) -> bool:
        return True

    def start(self) -> Policy:
        raise TypeError("auto has no rule apart from its plan, which a `FlopBudget` makes")

    def predictor(self, stepper: ChunkStepper) -> Predictor:
        return ExtrapolatingPredictor(stepper, self.extrapolate, self.correct)

    def planner(self, costs: WindowCosts) -> "StepPlanner":
        return StepPlanner(self, costs)

    def reach(self, steps: int) -> int:
        """The furthest that one computed step may lie from the next."""
        return min(1 + (self.max_reuses or steps // 3), steps)

    def effects(self, levels: Sequence[float]) -> list[float]:
        """What an error in each step costs. `levels` are those of the noise, and end with 0.

        The sampler's makers spaced its steps by their worth, so the emphasis is nearly even. On top
        of it, a velocity bends most where a step removes a large share of the remaining noise.
        """
        from numpy import interp, linspace

        shares = [1 - after / before for before, after in pairwise(levels)]
        known, wanted = linspace(0, 1, len(self.emphasis)), linspace(0, 1, len(shares))
        weights, large = interp(wanted, known, self.emphasis).tolist(), 2 * fmean(shares)
        return [
            weight + (share / large) ** 2 for weight, share in zip(weights, shares, strict=True)
        ]


class PlannedPolicy(Policy):
    """`depths` says how many of the active chunks compute in each iteration, oldest first."""

    def __init__(self, depths: Sequence[int]) -> None:
        self.depths = depths

    def decide(self, iteration: Iteration, signals: Signals | None = None) -> Decisions:
        stop = min(iteration.steps) + self.depths[iteration.index]
        return {(chunk, branch): chunk < stop for chunk, branch in iteration.pairs()}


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


class StepPlanner:
    def __init__(self, settings: AutoSettings, window_costs: WindowCosts) -> None:
        self.window_costs, self.gaps = window_costs, Gaps(settings.effects(window_costs.levels))
        self.reach, self.count = settings.reach(self.gaps.steps), len(window_costs.iterations)
        self.chunks = [list(iteration.steps) for iteration in window_costs.iterations]
        self.starts = {
            c: it.index - s for it in window_costs.iterations for c, s in it.steps.items()
        }
        # The FLOPs of each iteration, by its depth.
        self.prices = [
            [entry.idle, *(entry.flops - sum(own[depth + 1 :]) for depth in range(len(own)))]
            for entry in window_costs.entries
            for own in [list(entry.prices.values())]
        ]
        self.most = sum(prices[-1] for prices in self.prices)
        self.links = [list(self._links(joint)) for joint in range(self.count + 1)]
        self.least = self.cost(self._cheapest(RATES[1]))

    def cost(self, depths: Depths) -> int:
        return sum(prices[depth] for prices, depth in zip(self.prices, depths, strict=True))

    def policy(self, flops: float) -> Policy:
        return PlannedPolicy(self.plan(flops))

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
        # Both are best at that rate, and so is one that changes over on a joint that they share.
        spare, change = flops - self.cost(sparse), 0
        extra = accumulate(p[d] - p[s] for p, d, s in zip(self.prices, dense, sparse, strict=True))
        for index, spent in enumerate(extra, start=1):
            shared = index == self.count or dense[index] == sparse[index] == len(self.chunks[index])
            change = index if shared and spent <= spare else change
        return self._topped_up(dense[:change] + sparse[change:], flops)

    def _links(self, joint: int) -> Iterator[tuple[int, float, list[int]]]:
        """Each joint that may come before this one, the error between, and the chunks that end."""
        for before in reversed(range(max(joint - self.reach, 0), joint)):
            error, ending = 0.0, []
            for chunk in range(self.chunks[before][0], self.chunks[joint - 1][-1] + 1):
                start = self.starts[chunk]
                if joint - start < self.gaps.steps:
                    error += self.gaps.error(max(before - start, -1), joint - start)
                else:
                    ending.append(chunk)
            yield before, error, ending
            if before in self.window_costs.anchors:
                return

    def _cheapest(self, rate: float) -> Depths:
        """The plan with the least error plus `rate` times its cost: a shortest path over joints."""
        rate /= self.most
        closings = {chunk: self._closings(chunk, rate) for chunk in self.starts}
        best: list[tuple[float, int, list[int]]] = [(0, 0, [])]
        for joint in range(1, self.count + 1):
            price = self.prices[joint][-1] - self.prices[joint][0] if joint < self.count else 0
            total, before, ending = min(
                (best[at][0] + error + sum(closings[c][at][0] for c in ends), at, ends)
                for at, error, ends in self.links[joint]
            )
            best.append((total + rate * price, before, ending))
        depths, joint = [0] * self.count, self.count
        while joint:
            _, joint, ending = best[joint]
            depths[joint] = len(self.chunks[joint])
            for index in (index for chunk in ending for index in closings[chunk][joint][1]):
                depths[index] = 1
        return depths

    def _closings(self, chunk: int, rate: float) -> dict[int, tuple[float, list[int]]]:
        """For each iteration that may be a chunk's last joint, the best way on from there."""
        start, steps = self.starts[chunk], self.gaps.steps
        ways: dict[int, tuple[float, list[int]]] = {}
        for step in reversed(range(steps - self.reach, steps)):
            options: list[tuple[float, list[int]]] = [(self.gaps.error(step, steps), [])]
            for index, (rest, later) in ways.items():
                if self.window_costs.apart and self.chunks[index][0] == chunk:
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
                deeper = min(depth + 1, len(chunks)) if self.window_costs.apart else len(chunks)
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
