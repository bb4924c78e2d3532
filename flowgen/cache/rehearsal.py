"""Plays a policy through the rest of a window on guessed signals, to learn what it would cost."""

import math
from collections.abc import Callable, Container, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from flowgen.cache.policy import Decisions, Iteration, Policy, Probe
from flowgen.engine.ledger import Entry
from flowgen.resume.stateful import State, Stateful, moved

if TYPE_CHECKING:
    from torch import Tensor

POSITIONS = 48  # of a frame's tokens, which stand for all
# A change counts as evidence by its size, since the tiny first ones say little of the rest, up to
# LARGE. Before any is seen, the guess is trusted as if changes adding up to PRIOR had confirmed it.
PRIOR, LARGE = 0.2, 0.05


@dataclass(frozen=True, eq=False, kw_only=True)
class Course:
    """What a model knows of a window beforehand."""

    iterations: Sequence[Iteration]
    entries: Sequence[Entry]  # their cost if nothing is reused
    change: Callable[[Iteration, int | None], float]  # its guess at `Probe.change`
    frames: int  # in a chunk
    levels: Sequence[float]  # of noise, before each step and after the last
    anchors: Container[int] = ()  # iterations, besides the first, that a plan must compute
    apart: bool = True  # whether the oldest chunks can compute without the others
    repeats: bool = False  # a reused step repeats the last computed one's change


def straight_change(before: float, now: float) -> float:
    """A latent's relative change on a straight line between noise and data of equal size."""
    return math.sqrt(2) * abs(now - before) / math.hypot(before, 1 - before)


class Rehearsal(Stateful):
    """A second copy of the policy follows the run, and looks ahead on guessed signals."""

    saved = ("policy", "scale", "evidence", "fresh", "map")

    def __init__(self, policy: Policy, course: Course) -> None:
        import torch

        self.policy, self.course = policy, course
        self.iteration = course.iterations[0]
        self.scale, self.evidence = 1.0, PRIOR  # real changes over guessed ones, and its weight
        self.fresh: dict[int, float] = {}  # the step after each chunk's last computed one
        self.seen: dict[int | None, float] = {}  # the real changes of the iteration being followed
        self.map = torch.linspace(0, 1, POSITIONS).expand(course.frames, -1)

    def restore(self, state: State) -> None:
        """It runs on the host, whatever the run's device."""
        super().restore(moved(state, "cpu"))

    def change(self, chunk: int | None) -> float:
        if chunk in self.seen:
            return self.seen[chunk]
        return self.scale * self.guess(self.iteration, chunk)

    def guess(self, iteration: Iteration, chunk: int | None) -> float:
        if self.course.repeats:
            steps = {each: round(self.fresh.get(each, 0)) for each in iteration.steps}
            iteration = replace(iteration, steps=steps)
        return self.course.change(iteration, chunk)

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
        policy, total, course = deepcopy(self.policy), 0.0, self.course
        fresh, totals = self.fresh.copy(), []
        for iteration, entry in zip(course.iterations[start:], course.entries[start:], strict=True):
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


class Observer:
    """The real probe, with what it says passed on to a rehearsal."""

    def __init__(self, probe: Probe, iteration: Iteration, rehearsal: Rehearsal) -> None:
        self.probe, self.iteration, self.rehearsal = probe, iteration, rehearsal

    def change(self, chunk: int | None) -> float:
        real, rehearsal = self.probe.change(chunk), self.rehearsal
        rehearsal.seen[chunk] = real
        if guess := rehearsal.guess(self.iteration, chunk):
            weight = min(guess, LARGE)
            rehearsal.evidence += weight
            rehearsal.scale += weight / rehearsal.evidence * (real / guess - rehearsal.scale)
        return real

    def motion(self, chunk: int, branch: int) -> "Tensor":
        real = self.probe.motion(chunk, branch)
        if branch == 0 and chunk == min(self.iteration.steps):
            picks = [n * real.shape[1] // POSITIONS for n in range(POSITIONS)]
            self.rehearsal.map = real.cpu()[:, picks].expand_as(self.rehearsal.map)
        return real
