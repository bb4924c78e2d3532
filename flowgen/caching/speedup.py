"""`--speedup` shares a video's FLOPs among its windows, and steers a threshold to each share."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, ClassVar

from flowgen.caching.costs import NEAR, Iteration, RunStats, WindowCosts
from flowgen.caching.policy import Decisions, Policy, PolicySettings, Signals, policy_settings
from flowgen.config.schema import Settings
from flowgen.errors import InputError
from flowgen.state import State, Stateful, moved

if TYPE_CHECKING:
    from torch import Tensor


POSITIONS = 48  # of a frame's tokens, which stand for all
# A change counts as evidence by its size, since the tiny first ones say little of the rest, up to
# LARGE. Before any is seen, the guess is trusted as if changes adding up to PRIOR had confirmed it.
PRIOR, LARGE = 0.2, 0.05

ALWAYS, NEVER = -math.inf, math.inf  # thresholds
LOWEST, HIGHEST = 1e-5, 1e3  # of those that are searched
# The forecast may be this far from the target at a window's start, and at its end. Late steps
# matter most to the picture, so they are not bent to save the last percent.
TOLERANCE = (0.01, 0.03)
MISS = 0.9 * NEAR  # a shortfall for which a step is computed against the policy's will

MARGIN = 1.03  # by which a speedup may lie outside what can be reached
GRAIN = 0.005  # windows whose allowances differ by less than this share have one plan


class Lookahead(Stateful):
    """A second copy of the policy follows the run, and looks ahead on guessed signals."""

    saved = ("policy", "scale", "evidence", "fresh", "map")

    def __init__(self, policy: Policy, window_costs: WindowCosts) -> None:
        import torch

        self.policy, self.window_costs = policy, window_costs
        self.iteration = window_costs.iterations[0]
        self.scale, self.evidence = 1.0, PRIOR  # real changes over guessed ones, and its weight
        self.fresh: dict[int, float] = {}  # the step after each chunk's last computed one
        self.seen: dict[int | None, float] = {}  # the real changes of the iteration being followed
        self.map = torch.linspace(0, 1, POSITIONS).expand(window_costs.frames, -1)

    def restore(self, state: State) -> None:
        """It runs on the host, whatever the run's device."""
        super().restore(moved(state, "cpu"))

    def change(self, chunk: int | None) -> float:
        if chunk in self.seen:
            return self.seen[chunk]
        return self.scale * self.guess(self.iteration, chunk)

    def guess(self, iteration: Iteration, chunk: int | None) -> float:
        if self.window_costs.repeats:
            steps = {each: round(self.fresh.get(each, 0)) for each in iteration.steps}
            iteration = replace(iteration, steps=steps)
        return self.window_costs.change(iteration, chunk)

    def motion(self, chunk: int, branch: int) -> "Tensor":
        return self.map

    def follow(self, iteration: Iteration, real: Decisions) -> None:
        self.iteration = iteration
        self.policy.decide(iteration, self)
        self.seen.clear()
        for chunk in iteration.steps:  # of a token step, only that it was partial counts
            self._refresh(chunk, chosen if isinstance(chosen := real[chunk, 0], bool) else 0.5)

    def costs(self, start: int, threshold: float) -> list[float]:
        """FLOPs from iteration `start`, which the run has reached, to the end of each later one."""
        policy, total, window_costs = deepcopy(self.policy), 0.0, self.window_costs
        fresh, totals = self.fresh.copy(), []
        for iteration, entry in zip(
            window_costs.iterations[start:], window_costs.entries[start:], strict=True
        ):
            self.iteration = replace(iteration, threshold=threshold)
            shares = dict.fromkeys(iteration.steps, 0.0)
            for (chunk, _), chosen in policy.decide(self.iteration, self).items():
                share = chosen if isinstance(chosen, bool) else len(chosen) / self.map.numel()
                shares[chunk] += share / iteration.branches
            # The rest is mostly context, which is encoded only when the policy computes.
            rest = entry.flops - entry.idle - sum(entry.prices.values())
            total += entry.idle + max(shares.values()) * rest
            for chunk, share in shares.items():
                starts = iteration.steps[chunk] == 0  # and so has nothing to reuse
                total += (starts or share) * entry.prices[chunk]
                self._refresh(chunk, share)
            totals.append(total)
        self.fresh = fresh
        return totals

    def _refresh(self, chunk: int, share: float) -> None:
        last = self.fresh.get(chunk, 1)
        self.fresh[chunk] = last + share * (self.iteration.steps[chunk] + 1 - last)


class ObservedSignals:
    """The real probe, with what it says passed on to a rehearsal."""

    def __init__(self, signals: Signals, iteration: Iteration, lookahead: Lookahead) -> None:
        self.signals, self.iteration, self.lookahead = signals, iteration, lookahead

    def change(self, chunk: int | None) -> float:
        real, lookahead = self.signals.change(chunk), self.lookahead
        lookahead.seen[chunk] = real
        if guess := lookahead.guess(self.iteration, chunk):
            weight = min(guess, LARGE)
            lookahead.evidence += weight
            lookahead.scale += weight / lookahead.evidence * (real / guess - lookahead.scale)
        return real

    def motion(self, chunk: int, branch: int) -> "Tensor":
        real = self.signals.motion(chunk, branch)
        if branch == 0 and chunk == min(self.iteration.steps):
            picks = [n * real.shape[1] // POSITIONS for n in range(POSITIONS)]
            self.lookahead.map = real.cpu()[:, picks].expand_as(self.lookahead.map)
        return real


class SteeredPolicy(Policy):
    """`target` is the ledger's total at the window's end, and `allowance` the window's share."""

    saved: ClassVar = {name: name for name in ("policy", "threshold", "next_check", "expected")} | {
        "rehearsal": "lookahead"
    }

    def __init__(
        self,
        settings: PolicySettings,
        window_costs: WindowCosts,
        window: int,
        stats: RunStats,
        target: float,
        allowance: float,
    ) -> None:
        self.window, self.stats, self.policy = window, stats, settings.start()
        self.target, self.allowance = target, allowance
        self.lookahead = Lookahead(settings.start(), window_costs)
        # The most that can still be spent after each iteration.
        self.after = [*accumulate((e.flops for e in window_costs.entries[:0:-1]), initial=0)][::-1]
        self.threshold: float | None = None
        self.next_check = 0
        self.expected: dict[int, float] = {}  # the FLOPs before each iteration, as last rehearsed

    def decide(self, iteration: Iteration, signals: Signals) -> Decisions:
        index, slack = iteration.index, TOLERANCE[0] * self.allowance
        if index == self.next_check or abs(self.stats.flops - self.expected[index]) > slack:
            # Ever more often, as less is left to steer with.
            self.next_check = index + max((iteration.count - index) // 6, 1)
            if (threshold := self._solve(iteration)) != self.threshold:
                self.threshold = threshold
                self.stats.thresholds.append((self.window, index, max(threshold, 0)))
        iteration = replace(iteration, threshold=self.threshold)
        decisions = self.policy.decide(
            iteration, ObservedSignals(signals, iteration, self.lookahead)
        )
        if all(chosen is False for chosen in decisions.values()) and self._last_chance(index):
            decisions = dict.fromkeys(decisions, True)
        self.lookahead.follow(iteration, decisions)
        return decisions

    def _last_chance(self, index: int) -> bool:
        """Whether a reuse now, which the rehearsal did not foresee, could never be made up for."""
        entry = self.lookahead.window_costs.entries[index]
        short = self.target - (self.stats.flops + entry.idle + self.after[index])
        return short > max(MISS * self.allowance, (entry.flops - entry.idle) / 2)

    def _solve(self, iteration: Iteration) -> float:
        """Bisects for a threshold that lands within the tolerance, or else nearest."""
        progress = iteration.index / iteration.count
        tolerance = self.allowance * (TOLERANCE[0] + progress * (TOLERANCE[1] - TOLERANCE[0]))
        traces: dict[float, list[float]] = {}

        def error(threshold: float) -> float:
            if threshold not in traces:
                costs = self.lookahead.costs(iteration.index, threshold)
                traces[threshold] = [self.stats.flops + cost for cost in costs]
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


class FlopBudget:
    """Shares a video's FLOPs out among its windows, each as far between its least and its most."""

    def __init__(
        self, settings: Settings, all_window_costs: Sequence[WindowCosts], setup: int, plain: int
    ):
        assert settings.speedup is not None
        self.cache, self.all_window_costs = policy_settings(settings), all_window_costs
        self.planners = {costs: self.cache.planner(costs) for costs in set(all_window_costs)}
        self._planned = cache(lambda planner, flops: planner.policy(flops))

        least, most = zip(*map(cache(self._range), all_window_costs), strict=True)  # most are alike
        slowest, fastest = plain / (setup + sum(most)), plain / (setup + sum(least))
        if not slowest / MARGIN <= settings.speedup <= fastest * MARGIN:
            raise InputError(
                f"A speedup of {settings.speedup:g} is out of reach. With these settings "
                f"{settings.policy} gives from {slowest:.2f}, reusing nothing, to {fastest:.2f}, "
                "computing only its forced steps. Give a --speedup between them."
            )
        spare = (plain / settings.speedup - setup - sum(least)) / (sum(most) - sum(least) or 1)
        self.allowances = [
            low + spare * (high - low) for low, high in zip(least, most, strict=True)
        ]
        self.targets = [setup + total for total in accumulate(self.allowances)]

    def policy(self, window: int, stats: RunStats, spent: int) -> Policy:
        """What one window leaves over or overspends goes to the next."""
        window_costs, target = self.all_window_costs[window], self.targets[window]
        allowance = self.allowances[window]
        if (planner := self.planners[window_costs]) is None:
            return SteeredPolicy(self.cache, window_costs, window, stats, target, allowance)
        grains = round((target - spent - allowance) / (GRAIN * allowance))
        return self._planned(planner, allowance * (1 + GRAIN * grains))

    def _range(self, window_costs: WindowCosts) -> tuple[float, float]:
        if planner := self.planners[window_costs]:
            return planner.least, planner.most
        lookahead = Lookahead(self.cache.start(), window_costs)
        return lookahead.costs(0, NEVER)[-1], lookahead.costs(0, ALWAYS)[-1]
