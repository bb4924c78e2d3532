"""`auto`, our own policy: the computed steps are planned beforehand and the rest are predicted."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Annotated, ClassVar

from pydantic import Field

from flowgen.cache.policy import Decisions, Iteration, Policy, PolicySettings, Probe

Effect = Annotated[float, Field(gt=0, le=1e12)]


class AutoSettings(PolicySettings):
    predicts: ClassVar[bool] = True

    method: str = "auto"
    extrapolate: bool = True  # or else hold the last computed velocity
    correct: bool = True  # take the skipped steps again once the next velocity is known
    # How much an error in a step harms the video, at even intervals from the first to the last.
    effect: list[Effect] | None = Field(default=None, min_length=1, max_length=1000)
    max_reuses: int | None = Field(default=None, ge=1, le=1000)  # in a row

    @property
    def reuses(self) -> bool:
        return True

    def start(self) -> Policy:
        raise TypeError("auto has no rule apart from its plan, which a `Budget` makes")

    def reach(self, steps: int) -> int:
        """The furthest that one computed step may lie from the next."""
        return min(1 + (self.max_reuses or steps // 3), steps)

    def effects(self, levels: Sequence[float]) -> list[float]:
        """For each step between these noise levels, the last of which is 0.

        The sampler's makers spaced its steps by their worth, so each counts the same. On top of
        that, a velocity bends most where a step removes a large share of the remaining noise.
        """
        shares = [1 - after / before for before, after in pairwise(levels)]
        if self.effect is None:
            mean = fmean(shares)
            return [1 + (share / mean) ** 2 for share in shares]
        scale = (len(self.effect) - 1) / max(len(shares) - 1, 1)
        return [self.effect[round(step * scale)] for step in range(len(shares))]


class Planned:
    """`depths` says how many of the active chunks compute in each iteration, oldest first."""

    def __init__(self, depths: Sequence[int]) -> None:
        self.depths = depths

    def decide(self, iteration: Iteration, probe: Probe | None = None) -> Decisions:
        stop = min(iteration.steps) + self.depths[iteration.index]
        return {(chunk, branch): chunk < stop for chunk, branch in iteration.pairs()}
