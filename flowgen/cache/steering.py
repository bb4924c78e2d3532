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
            return Rehearsal(self.cache.start(), course).cost(0, threshold)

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

    def decide(self, iteration: Iteration, probe: Probe) -> Decisions:
        if iteration.index == self.next_check:  # ever more often, as less is left to steer with
            self.next_check += max((iteration.count - iteration.index) // 6, 1)
            if (threshold := self._solve(iteration)) != self.threshold:
                self.threshold = threshold
                self.ledger.thresholds.append((self.window, iteration.index, max(threshold, 0)))
        iteration = replace(iteration, threshold=self.threshold)
        decisions = self.policy.decide(iteration, Observer(probe, iteration, self.rehearsal))
        self.rehearsal.follow(iteration, decisions)
        return decisions

    def _solve(self, iteration: Iteration) -> float:
        """Bisects for a threshold that lands within the tolerance, or else nearest."""
        progress = iteration.index / iteration.count
        tolerance = self.allowance * (TOLERANCE[0] + progress * (TOLERANCE[1] - TOLERANCE[0]))
        errors: dict[float, float] = {}
        low, high = LOWEST, HIGHEST
        trial = min(max(self.threshold or math.sqrt(low * high), low), high)
        for _ in range(16):
            cost = self.ledger.flops + self.rehearsal.cost(iteration.index, trial)
            errors[trial] = error = cost - self.target
            if abs(error) <= tolerance or high < 1.01 * low:
                break
            low, high = (trial, high) if error > 0 else (low, trial)
            # Near the last threshold first: at most twice or half of it.
            middle = math.sqrt(low * high)
            trial = min(max(middle, trial / 2), 2 * trial) if self.threshold else middle
        if max(errors.values()) < -tolerance:  # a negative signal reuses at any positive threshold
            cost = self.ledger.flops + self.rehearsal.cost(iteration.index, ALWAYS)
            errors[ALWAYS] = cost - self.target
        return min(errors, key=lambda threshold: abs(errors[threshold]))
