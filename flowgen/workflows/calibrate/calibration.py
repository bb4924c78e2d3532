"""Fits a policy to a checkpoint: the uncached videos, then trials against them."""

from collections import Counter
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from flowgen.caching.costs import Iteration, RunStats
from flowgen.caching.policy import Decisions, Policy, ReuseSettings, Signals
from flowgen.caching.signals import relative_change
from flowgen.config.schema import Settings
from flowgen.engine.forecast import forecast
from flowgen.errors import InputError
from flowgen.listener import Listener
from flowgen.models.base import ModelRunner
from flowgen.pipeline import Pipeline
from flowgen.workflows.calibrate.job import CalibrationJob, PresetFile, build_preset
from flowgen.workflows.calibrate.search import Outcome, Search, SearchAxis, search_axes
from flowgen.workflows.experiment import CombinedProgress
from flowgen.workflows.recording import Recording, psnr, record

DEGREE = 4


class PolynomialFit(Policy):
    """A policy that computes everything, and notes how much a reuse would have missed."""

    def __init__(self, per_chunk: bool) -> None:
        self.per_chunk = per_chunk
        self.pairs: list[tuple[float, float]] = []  # the signal's change, and the residual's
        self.residuals: dict[int, Tensor] = {}
        self.signals: dict[int, float] = {}  # those of the iteration before

    def decide(self, iteration: Iteration, signals: Signals) -> Decisions:
        """A step's residual exists only in the iteration after its signal."""
        begun = [chunk for chunk, step in iteration.steps.items() if step]
        residuals = {chunk: cast(ModelRunner, signals).residual(chunk).clone() for chunk in begun}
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
            self.signals = {chunk: signals.change(chunk) for chunk in begun}
        elif len(begun) == len(iteration.steps):
            self.signals = dict.fromkeys(begun, signals.change(None))
        else:  # a window that takes in a chunk is compared with an unlike one
            self.signals = {}
        return dict.fromkeys(iteration.pairs(), True)

    def polynomial(self) -> list[float] | None:
        """None if there are too few different signals to fit one."""
        if len({signal for signal, _ in self.pairs}) <= 2 * DEGREE:
            return None
        signals, changes = zip(*self.pairs, strict=True)
        return [float(f"{value:.6g}") for value in np.polyfit(signals, changes, DEGREE)]


class Calibration:
    def __init__(
        self, pipeline: Pipeline, job: CalibrationJob, file: PresetFile, listener: Listener
    ) -> None:
        self.pipeline, self.job, self.experiment, self.file = pipeline, job, job.experiment, file
        self.references: list[np.ndarray] = []
        self.relay = CombinedProgress(listener, videos=1)
        self.quiet = CombinedProgress(
            listener, videos=1, warns=False
        )  # of trials, which may well be poor

    def run(self) -> dict[str, Any]:
        start = self.job.start
        self.evicts = self._evicts(start)
        if not (self.evicts or start.cache.reuses):
            raise InputError(
                "There is nothing to fit: this run reuses no step, and its history never outgrows "
                "the budget. Name another --policy, a longer video or a lower --kv-budget."
            )
        self._refuse_early(start)
        for message in self.experiment.warnings:
            if "was tuned for" not in message:  # which is about to be mended
                self.relay.warning(message)
        with (
            TemporaryDirectory(".partial", "frames.", self.file.unfinished.parent) as scratch,
            self.pipeline.explaining(),
        ):
            self.scratch = Path(scratch)  # where the uncached frames wait
            preset = self._fit(start)
        self.file.finish(preset)
        return preset

    def _fit(self, start: Settings) -> dict[str, Any]:
        prompts = len(self.experiment.prompts)
        trials = 1 + sum(len(values) for _, values in self._search_axes(start, None))
        self.relay.videos = self.quiet.videos = prompts * (1 + trials)

        polynomial = self._survey(start)
        if start.cache.reuses and start.speedup is None:  # keep to what the preset saves
            gains = (self._outcome(start, index, None).speedup for index in range(prompts))
            start = start.changed("speedup", max(round(fmean(gains), 2), 1))

        def outcome(settings: Settings, index: int) -> Outcome:
            self.quiet.done = prompts * (1 + search.considered) + index
            return self._outcome(settings, index, self.quiet)

        search = Search(outcome, prompts)
        for _ in search.improvements(start, self._search_axes(start, polynomial)):
            self.file.keep(build_preset(self.pipeline, self.job, search))
        return build_preset(self.pipeline, self.job, search)

    def _evicts(self, start: Settings) -> bool:
        """Scoring the keys has a cost, so a run that evicts differs in FLOPs."""
        compressed = self.experiment.reference.changed("kv", start.kv)
        counted = forecast(self.pipeline.spec.plan(compressed, torch.float32))
        return counted.expected.flops != counted.no_reuse

    def _search_axes(self, start: Settings, polynomial: list[float] | None) -> list[SearchAxis]:
        every = search_axes(self.pipeline.spec, start, polynomial, self.evicts)
        return [knob for knob in every if knob[0] not in self.job.fixed]

    def _refuse_early(self, start: Settings) -> None:
        """Unless the speedup is within reach as it is, or with the shortest warm-up."""
        warmups = dict(self._search_axes(start, None)).get("cache.warmup_steps", ())
        for warmup in warmups[:1]:
            with suppress(InputError):
                self.pipeline.start(start.changed("cache.warmup_steps", warmup), None)
                return
        self.pipeline.start(start, None)

    def _survey(self, start: Settings) -> list[float] | None:
        """Makes the uncached videos, and fits the polynomial on the way."""
        plain, survey = self.experiment.reference, None
        if isinstance(start.cache, ReuseSettings) and start.cache.reuses:
            # The policy's signal and residual, on the plain sampler's arithmetic.
            exact = plain.cache.model_dump(exclude={"method"}) | {"polynomial": None}
            plain = plain.changed("cache", start.cache.model_copy(update=exact))
            survey = PolynomialFit(start.cache.per_chunk)
        for index in range(len(self.experiment.prompts)):
            recording = self._make(plain, index, f"plain {index}", self.relay, survey)
            self.references.append(recording.frames)
            self.relay.done += 1
        return survey.polynomial() if survey else None

    def _outcome(self, settings: Settings, index: int, relay: CombinedProgress | None) -> Outcome:
        recording = self._make(settings, index, "trial", relay)
        pflops = recording.report["pflops"]
        return Outcome(
            psnr(recording.frames, self.references[index]),
            pflops["no_reuse"] / pflops["executed"],
            _usual_threshold(recording.stats),
        )

    def _make(
        self,
        settings: Settings,
        index: int,
        name: str,
        relay: CombinedProgress | None,
        survey: PolynomialFit | None = None,
    ) -> Recording:
        request = self.experiment.request._replace(
            settings=self.experiment.for_prompt(settings, index)
        )
        return record(
            self.pipeline, request, self.experiment.reference, self.scratch / name, relay, survey
        )


def _usual_threshold(stats: RunStats) -> float | None:
    """The one that held for most iterations of the first window."""
    changes = [(index, value) for window, index, value in stats.thresholds if window == 0]
    end = max(stats.starts[key] + len(row) for key, row in stats.shares.items() if key[0] == 0)
    lengths: Counter[float] = Counter()
    for (index, value), (until, _) in pairwise([*changes, (end, 0)]):
        lengths[value] += (until - index) * (value > 0)
    return max(+lengths, key=lengths.__getitem__, default=None)
