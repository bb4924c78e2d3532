"""`--speedup`: what each window of a video may spend, and a policy that keeps to it."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from flowgen.cache.auto import AutoSettings, Planned
from flowgen.cache.placement import Placement
from flowgen.cache.policy import Policy
from flowgen.cache.rehearsal import Course, Rehearsal
from flowgen.cache.steering import ALWAYS, NEVER, Steered
from flowgen.engine.ledger import Ledger
from flowgen.errors import InputError
from flowgen.settings.schema import Settings

MARGIN = 1.03  # by which a speedup may lie outside what can be reached
GRAIN = 0.005  # windows whose allowances differ by less than this share have one plan


class Budget:
    """Shares a video's FLOPs out among its windows, each as far between its least and its most."""

    def __init__(self, settings: Settings, courses: Sequence[Course], setup: int, plain: int):
        assert settings.speedup is not None
        self.cache, self.courses = settings.cache, courses
        self.placements: dict[Course, Placement] = {}
        if isinstance(self.cache, AutoSettings):
            self.placements = {course: Placement(self.cache, course) for course in set(courses)}
        self._plan = cache(lambda course, flops: Planned(self.placements[course].plan(flops)))

        least, most = zip(*map(cache(self._range), courses), strict=True)  # most are alike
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

    def policy(self, window: int, ledger: Ledger) -> Policy:
        """What one window leaves over or overspends goes to the next."""
        course, target = self.courses[window], self.targets[window]
        allowance = self.allowances[window]
        if not self.placements:
            return Steered(self.cache, course, window, ledger, target, allowance)
        grains = round((target - ledger.flops - allowance) / (GRAIN * allowance))
        return self._plan(course, allowance * (1 + GRAIN * grains))

    def _range(self, course: Course) -> tuple[float, float]:
        if placement := self.placements.get(course):
            return placement.least, placement.most
        rehearsal = Rehearsal(self.cache.start(), course)
        return rehearsal.costs(0, NEVER)[-1], rehearsal.costs(0, ALWAYS)[-1]
