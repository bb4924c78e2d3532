"""Choosing a policy's threshold, and moving it during the run, to land on a cost."""

import math
from dataclasses import replace
from itertools import accumulate

from flowgen.cache.policy import Decisions, Iteration, PolicySettings, Probe
from flowgen.cache.rehearsal import Course, Observer, Rehearsal
from flowgen.engine.ledger import NEAR, Ledger
from flowgen.resume.stateful import Stateful

ALWAYS, NEVER = -math.inf, math.inf  # thresholds
LOWEST, HIGHEST = 1e-5, 1e3  # of those that are searched
# The forecast may be this far from the target at a window's start, and at its end. Late steps
# matter most to the picture, so they are not bent to save the last percent.
TOLERANCE = (0.01, 0.03)
MISS = 0.9 * NEAR  # a shortfall for which a step is computed against the policy's will


class Steered(Stateful):
    """`target` is the ledger's total at the window's end, and `allowance` the window's share."""

    saved = ("policy", "rehearsal", "threshold", "next_check", "expected")

    def __init__(
        self,
        settings: PolicySettings,
        course: Course,
        window: int,
        ledger: Ledger,
        target: float,
        allowance: float,
    ) -> None:
        self.window, self.ledger, self.policy = window, ledger, settings.start()
        self.target, self.allowance = target, allowance
        self.rehearsal = Rehearsal(settings.start(), course)
        # The most that can still be spent after each iteration.
        self.after = [*accumulate((e.flops for e in course.entries[:0:-1]), initial=0)][::-1]
        self.threshold: float | None = None
        self.next_check = 0
        self.expected: dict[int, float] = {}  # the FLOPs before each iteration, as last rehearsed

    def decide(self, iteration: Iteration, probe: Probe) -> Decisions:
        index, slack = iteration.index, TOLERANCE[0] * self.allowance
        if index == self.next_check or abs(self.ledger.flops - self.expected[index]) > slack:
            # Ever more often, as less is left to steer with.
            self.next_check = index + max((iteration.count - index) // 6, 1)
            if (threshold := self._solve(iteration)) != self.threshold:
                self.threshold = threshold
                self.ledger.thresholds.append((self.window, index, max(threshold, 0)))
        iteration = replace(iteration, threshold=self.threshold)
        decisions = self.policy.decide(iteration, Observer(probe, iteration, self.rehearsal))
        if all(chosen is False for chosen in decisions.values()) and self._last_chance(index):
            decisions = dict.fromkeys(decisions, True)
        self.rehearsal.follow(iteration, decisions)
        return decisions

    def _last_chance(self, index: int) -> bool:
        """Whether a reuse now, which the rehearsal did not foresee, could never be made up for."""
        entry = self.rehearsal.course.entries[index]
        short = self.target - (self.ledger.flops + entry.idle + self.after[index])
        return short > max(MISS * self.allowance, (entry.flops - entry.idle) / 2)

    def _solve(self, iteration: Iteration) -> float:
        """Bisects for a threshold that lands within the tolerance, or else nearest."""
        progress = iteration.index / iteration.count
        tolerance = self.allowance * (TOLERANCE[0] + progress * (TOLERANCE[1] - TOLERANCE[0]))
        traces: dict[float, list[float]] = {}

        def error(threshold: float) -> float:
            if threshold not in traces:
                costs = self.rehearsal.costs(iteration.index, threshold)
                traces[threshold] = [self.ledger.flops + cost for cost in costs]
            return traces[threshold][-1] - self.target

        low, high = LOWEST, HIGHEST
        trial = min(max(self.threshold or math.sqrt(low * high), low), high)
        while abs(error(trial)) > tolerance and high > 1.01 * low:
            low, high = (trial, high) if error(trial) > 0 else (low, trial)
            # Near the last threshold first: at most twice or half of it.
            middle = math.sqrt(low * high)
            trial = min(max(middle, trial / 2), 2 * trial) if self.threshold else middle
        # A negative signal reuses at any positive threshold.
        short = max(map(error, traces)) < -tolerance
        best = min([*traces, *[ALWAYS] * short], key=lambda threshold: abs(error(threshold)))
        self.expected = dict(enumerate(traces[best], start=iteration.index + 1))
        return best
