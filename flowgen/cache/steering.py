"""`--speedup`: choosing a policy's threshold, and moving it during the run, to land on a cost."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

from flowgen.cache.policy import Decisions, Iteration, Policy, Probe
from flowgen.cache.rehearsal import Course, Observer, Rehearsal
from flowgen.engine.ledger import Ledger
from flowgen.errors import InputError
from flowgen.settings.schema import Settings

ALWAYS, NEVER = -math.inf, math.inf  # thresholds
LOWEST, HIGHEST = 1e-5, 1e3  # of those that are searched
MARGIN = 1.03  # by which a speedup may lie outside what can be reached
# The forecast may be this far from the target at a window's start, and at its end. Late steps
# matter most to the picture, so they are not bent to save the last percent.
TOLERANCE = (0.01, 0.03)


class Budget:
    """Shares a video's FLOPs out among its windows, each as far between its least and its most."""

    def __init__(self, settings: Settings, courses: Sequence[Course], setup: int, plain: int):
        assert settings.speedup is not None
        self.cache, self.courses = settings.cache, courses

        @cache  # most windows are alike
        def cost(course: Course, threshold: float) -> float:
            return Rehearsal(self.cache.start(), course).costs(0, threshold)[-1]

        least, most = ([cost(course, limit) for course in courses] for limit in (NEVER, ALWAYS))
        slowest, fastest = plain / (setup + sum(most)), plain / (setup + sum(least))
        if not slowest / MARGIN <= settings.speedup <= fastest * MARGIN:
            raise InputError(
                f"--speedup {settings.speedup:g} is out of reach. With these settings "
                f"{settings.policy} gives from {slowest:.2f}, reusing nothing, to {fastest:.2f}, "
                "computing only its forced steps."
            )
        spare = (plain / settings.speedup - setup - sum(least)) / (sum(most) - sum(least) or 1)
        self.allowances = [
            low + spare * (high - low) for low, high in zip(least, most, strict=True)
        ]
        self.targets = [setup + total for total in accumulate(self.allowances)]

    def policy(self, window: int, ledger: Ledger) -> Policy:
        """What one window leaves over or overspends goes to the next."""
        return Steered(self, window, ledger)


class Steered:
    def __init__(self, budget: Budget, window: int, ledger: Ledger) -> None:
        self.window, self.ledger, self.policy = window, ledger, budget.cache.start()
        self.target, self.allowance = budget.targets[window], budget.allowances[window]
        self.rehearsal = Rehearsal(budget.cache.start(), budget.courses[window])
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
        self.rehearsal.follow(iteration, decisions)
        return decisions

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
