"""`auto`, our own policy: the computed steps are planned beforehand and the rest are predicted."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from flowgen.cache.policy import Decisions, Iteration, Policy, PolicySettings, Probe
from flowgen.resume.stateful import Stateful

Weight = Annotated[float, Field(ge=1e-3, le=1e3)]


class AutoSettings(PolicySettings):
    predicts: ClassVar[bool] = True

    method: str = "auto"
    finished_kv: Literal["exact", "clean"] = "exact"  # a plan need not compute a last step
    extrapolate: bool = True  # or else hold the last computed velocity
    correct: bool = True  # take the skipped steps again once the next velocity is known
    # How much a step matters, at even intervals from a chunk's first to its last.
    emphasis: list[Weight] = Field(default=[2, 1], min_length=1, max_length=1000)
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


class Planned(Stateful):
    """`depths` says how many of the active chunks compute in each iteration, oldest first."""

    def __init__(self, depths: Sequence[int]) -> None:
        self.depths = depths

    def decide(self, iteration: Iteration, probe: Probe | None = None) -> Decisions:
        stop = min(iteration.steps) + self.depths[iteration.index]
        return {(chunk, branch): chunk < stop for chunk, branch in iteration.pairs()}
