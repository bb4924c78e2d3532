"""Fits a polynomial as TeaCache does: from the signal's change to the residual's."""

from statistics import fmean
from typing import Protocol, cast

import numpy as np
from torch import Tensor

from flowgen.cache.policy import Decisions, Iteration, Probe
from flowgen.cache.signals import relative_change

DEGREE = 4


class Residuals(Protocol):
    """What a model's sampler offers beyond a `Probe`."""

    def residual(self, chunk: int) -> Tensor:
        """What a reused step would repeat, for a chunk that has begun."""


class Survey:
    """A policy that computes everything, and notes how much a reuse would have missed."""

    def __init__(self, per_chunk: bool) -> None:
        self.per_chunk = per_chunk
        self.pairs: list[tuple[float, float]] = []  # the signal's change, and the residual's
        self.residuals: dict[int, Tensor] = {}
        self.signals: dict[int, float] = {}  # those of the iteration before

    def decide(self, iteration: Iteration, probe: Probe) -> Decisions:
        """A step's residual exists only in the iteration after its signal."""
        begun = [chunk for chunk, step in iteration.steps.items() if step]
        residuals = {chunk: cast(Residuals, probe).residual(chunk).clone() for chunk in begun}
        changes = {
            chunk: relative_change(residuals[chunk], self.residuals[chunk])
            for chunk in begun
            if chunk in self.signals
        }
        pairs = [(self.signals[chunk], change) for chunk, change in changes.items()]
        if pairs and not self.per_chunk:
            pairs = [(pairs[0][0], fmean(changes.values()))]
        self.pairs += pairs
        self.residuals = residuals
        if self.per_chunk:
            self.signals = {chunk: probe.change(chunk) for chunk in begun}
        elif len(begun) == len(iteration.steps):
            self.signals = dict.fromkeys(begun, probe.change(None))
        else:  # a window that takes in a chunk is compared with an unlike one
            self.signals = {}
        return dict.fromkeys(iteration.pairs(), True)

    def polynomial(self) -> list[float] | None:
        """None if there are too few different signals to fit one."""
        if len({signal for signal, _ in self.pairs}) <= 2 * DEGREE:
            return None
        signals, changes = zip(*self.pairs, strict=True)
        return [float(f"{value:.6g}") for value in np.polyfit(signals, changes, DEGREE)]
