"""What a video will cost, found by planning its passes without running them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import TYPE_CHECKING

from flowgen.cache.budget import Budget
from flowgen.cache.none import NoCache
from flowgen.cache.policy import Policy
from flowgen.cache.rehearsal import Course, straight_change
from flowgen.engine.ledger import Entry, Ledger
from flowgen.models.contract import Forecast
from flowgen.models.skyreels.cost import Cost
from flowgen.models.skyreels.planner import Planner
from flowgen.models.skyreels.schedule import Window, noise_levels, plan_windows

if TYPE_CHECKING:
    from torch import Tensor

    from flowgen.models.skyreels.timetable import TimeTable


class PlannedProbe:
    """The modulation signal, which is known beforehand, and a guess at motion, which is not."""

    def __init__(self, times: "TimeTable | None") -> None:
        self.times = times
        self.changes: list[float] = []
        self.guessed = False

    def entries(self, cost: Cost, window: Window, policy: Policy | None = None) -> Iterator[Entry]:
        self.window, self.index = window, 0
        for iteration, passes in Planner(cost.settings, window).plan(self, policy):
            yield cost.entry(window, iteration, passes)
            self.index += 1

    def change(self, chunk: int | None) -> float:
        assert self.times is not None
        self.changes.append(self.times.change(self.window, chunk, self.index))
        return self.changes[-1]

    def motion(self, chunk: int, branch: int) -> "Tensor":
        assert self.times is not None
        self.guessed = True
        return self.times.signals.new_full((1, 1), 0.5)


def forecast(cost: Cost, times: "TimeTable | None") -> Forecast:
    """`times` comes from the checkpoint. Without it only a run that reuses nothing is known."""
    settings, probe = cost.settings, PlannedProbe(times)
    windows = plan_windows(settings)

    def plan(cost: Cost, budget: Budget | None = None) -> Ledger:
        ledger = Ledger(cost.setup())
        alike = cache(lambda window: list(probe.entries(cost, window)))  # most are
        for number, window in enumerate(windows):
            steered = budget and probe.entries(cost, window, budget.policy(number, ledger))
            for entry in steered or alike(window):
                ledger.add(number, entry)
        return ledger

    plain, budget = plan(replace(cost, settings=settings.without_savings())), None
    if settings.speedup:
        courses = {window: _course(cost, window, times) for window in set(windows)}
        budget = Budget(settings, [courses[w] for w in windows], cost.setup(), plain.flops)
    signal = settings.cache.signal_source
    plannable = signal is None or (signal == "modulation" and times is not None)
    # Steering on guessed motion would take time and still be a guess.
    expected = plan(cost, None if settings.cache.motion_map else budget) if plannable else plain
    return Forecast(
        expected=expected,
        certain=plannable and not probe.guessed and not (budget and settings.cache.motion_map),
        no_reuse=plain.flops,
        paper_baseline=sum(map(cost.paper_baseline, windows)),
        warnings=settings.cache.check_changes(probe.changes),
        budget=budget,
    )


def _course(cost: Cost, window: Window, times: "TimeTable | None") -> Course:
    @cache
    def change(index: int, chunk: int | None) -> float:
        if times is not None and cost.settings.cache.signal_source == "modulation":
            return times.change(window, chunk, index)
        return fmean(
            straight_change(*(window.timestep(each, at) / 1000 for at in (index - 1, index)))
            for each in (range(window.chunks) if chunk is None else [chunk])
        )

    iterations = [window.iteration(n, cost.settings.branches) for n in range(window.iterations)]
    entries = list(PlannedProbe(None).entries(cost, window, NoCache()))
    return Course(
        iterations=iterations,
        entries=entries,
        change=lambda at, chunk: change(at.index, chunk),
        frames=window.block,
        levels=noise_levels(cost.settings.steps, cost.settings.sampler.shift)[0],
        apart=cost.settings.causal,
    )
