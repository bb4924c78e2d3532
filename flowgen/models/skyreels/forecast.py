"""What a video will cost, found by planning its passes without running them."""

from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from flowgen.engine.ledger import Entry, Ledger
from flowgen.models.contract import Forecast
from flowgen.models.skyreels.cost import Cost
from flowgen.models.skyreels.planner import Planner
from flowgen.models.skyreels.schedule import Window, plan_windows

if TYPE_CHECKING:
    from torch import Tensor

    from flowgen.models.skyreels.timetable import TimeTable


class PlannedProbe:
    """The modulation signal, which is known beforehand, and a guess at motion, which is not."""

    def __init__(self, times: "TimeTable | None") -> None:
        self.times = times
        self.changes: list[float] = []
        self.guessed = False

    def entries(self, cost: Cost, window: Window) -> list[Entry]:
        self.window, self.index = window, 0
        entries = []
        for iteration, passes in Planner(cost.settings, window).plan(self):
            entries.append(cost.entry(window, iteration, passes))
            self.index += 1
        return entries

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

    def plan(cost: Cost) -> Ledger:
        ledger = Ledger(cost.setup())
        entries = cache(lambda window: probe.entries(cost, window))  # most windows are alike
        for number, window in enumerate(windows):
            for entry in entries(window):
                ledger.add(number, entry)
        return ledger

    plain = plan(replace(cost, settings=settings.without_savings()))
    signal = settings.cache.signal_source
    plannable = signal is None or (signal == "modulation" and times is not None)
    expected = plan(cost) if plannable else plain
    return Forecast(
        expected=expected,
        certain=plannable and not probe.guessed,
        no_reuse=plain.flops,
        paper_baseline=sum(map(cost.paper_baseline, windows)),
        warnings=settings.cache.check_changes(probe.changes),
    )
