"""Fits a policy to a checkpoint: the uncached videos, then trials against them."""

from collections import Counter
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from flowgen.cache.policy import ReuseSettings
from flowgen.calibrate.brief import Brief
from flowgen.calibrate.knobs import Knob, knobs
from flowgen.calibrate.preset import PresetFile, build_preset
from flowgen.calibrate.search import Outcome, Search
from flowgen.calibrate.survey import Survey
from flowgen.engine.ledger import Ledger
from flowgen.errors import InputError
from flowgen.evaluate.metrics import psnr
from flowgen.evaluate.relay import Relay
from flowgen.evaluate.take import Take, record
from flowgen.host import Host
from flowgen.listener import Listener
from flowgen.settings.schema import Settings


class Calibration:
    def __init__(self, host: Host, brief: Brief, file: PresetFile, listener: Listener) -> None:
        self.host, self.brief, self.plan, self.file = host, brief, brief.plan, file
        self.references: list[np.ndarray] = []
        self.relay = Relay(listener, videos=1)
        self.quiet = Relay(listener, videos=1, warns=False)  # of trials, which may well be poor

    def run(self) -> dict[str, Any]:
        start = self.brief.start
        self.evicts = self._evicts(start)
        if not (self.evicts or start.cache.reuses):
            raise InputError(
                "There is nothing to fit: this run reuses no step, and its history never outgrows "
                "the budget. Name another --policy, a longer video or a lower --kv-budget."
            )
        self._refuse_early(start)
        for message in self.plan.warnings:
            if "was tuned for" not in message:  # which is about to be mended
                self.relay.warning(message)
        with (
            TemporaryDirectory(".partial", "frames.", self.file.unfinished.parent) as scratch,
            self.host.explaining(),
        ):
            self.scratch = Path(scratch)  # where the uncached frames wait
            preset = self._fit(start)
        self.file.finish(preset)
        return preset

    def _fit(self, start: Settings) -> dict[str, Any]:
        prompts = len(self.plan.prompts)
        trials = 1 + sum(len(values) for _, values in self._knobs(start, None))
        self.relay.videos = self.quiet.videos = prompts * (1 + trials)

        polynomial = self._survey(start)
        if start.cache.reuses and start.speedup is None:  # keep to what the preset saves
            gains = (self._outcome(start, index, None).speedup for index in range(prompts))
            start = start.changed("speedup", max(round(fmean(gains), 2), 1))

        def outcome(settings: Settings, index: int) -> Outcome:
            self.quiet.done = prompts * (1 + search.considered) + index
            return self._outcome(settings, index, self.quiet)

        search = Search(outcome, prompts)
        for _ in search.improvements(start, self._knobs(start, polynomial)):
            self.file.keep(build_preset(self.host, self.brief, search))
        return build_preset(self.host, self.brief, search)

    def _evicts(self, start: Settings) -> bool:
        """Scoring the keys has a cost, so a run that evicts differs in FLOPs."""
        compressed = self.plan.reference.changed("kv", start.kv)
        forecast = self.host.card.forecast(compressed, torch.float32)
        return forecast.expected.flops != forecast.no_reuse

    def _knobs(self, start: Settings, polynomial: list[float] | None) -> list[Knob]:
        every = knobs(self.host.card, start, polynomial, self.evicts)
        return [knob for knob in every if knob[0] not in self.brief.fixed]

    def _refuse_early(self, start: Settings) -> None:
        """Unless the speedup is within reach as it is, or with the shortest warm-up."""
        warmups = dict(self._knobs(start, None)).get("cache.warmup_steps", ())
        for warmup in warmups[:1]:
            with suppress(InputError):
                self.host.start(start.changed("cache.warmup_steps", warmup), None)
                return
        self.host.start(start, None)

    def _survey(self, start: Settings) -> list[float] | None:
        """Makes the uncached videos, and fits the polynomial on the way."""
        plain, survey = self.plan.reference, None
        if isinstance(start.cache, ReuseSettings) and start.cache.reuses:
            # The policy's signal and residual, on the plain sampler's arithmetic.
            exact = plain.cache.model_dump(exclude={"method"}) | {"polynomial": None}
            plain = plain.changed("cache", start.cache.model_copy(update=exact))
            survey = Survey(start.cache.per_chunk)
        for index in range(len(self.plan.prompts)):
            take = self._make(plain, index, f"plain {index}", self.relay, survey)
            self.references.append(take.frames)
            self.relay.done += 1
        return survey.polynomial() if survey else None

    def _outcome(self, settings: Settings, index: int, relay: Relay | None) -> Outcome:
        take = self._make(settings, index, "trial", relay)
        pflops = take.report["pflops"]
        return Outcome(
            psnr(take.frames, self.references[index]),
            pflops["no_reuse"] / pflops["executed"],
            _usual_threshold(take.ledger),
        )

    def _make(
        self,
        settings: Settings,
        index: int,
        name: str,
        relay: Relay | None,
        survey: Survey | None = None,
    ) -> Take:
        request = self.plan.request._replace(settings=self.plan.for_prompt(settings, index))
        return record(self.host, request, self.plan.reference, self.scratch / name, relay, survey)


def _usual_threshold(ledger: Ledger) -> float | None:
    """The one that held for most iterations of the first window."""
    changes = [(index, value) for window, index, value in ledger.thresholds if window == 0]
    end = max(ledger.starts[key] + len(row) for key, row in ledger.shares.items() if key[0] == 0)
    lengths: Counter[float] = Counter()
    for (index, value), (until, _) in pairwise([*changes, (end, 0)]):
        lengths[value] += (until - index) * (value > 0)
    return max(+lengths, key=lengths.__getitem__, default=None)
