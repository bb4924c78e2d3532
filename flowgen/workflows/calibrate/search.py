"""Searches one setting at a time, at a fixed cost, for the best PSNR against the reference."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from flowgen.caching.auto import AutoSettings
from flowgen.caching.costs import COST_TOLERANCE
from flowgen.caching.motioncache import MotionCacheSettings
from flowgen.caching.policy import ReuseSettings, ThresholdSettings
from flowgen.config.schema import Settings
from flowgen.errors import InputError
from flowgen.models.base import ModelSpec

SearchAxis = tuple[str, Sequence[Any]]  # a dotted key, and its values
MIN_GAIN = 0.2  # dB; a smaller gain may be luck
MAX_DEFICIT = 1.0  # dB behind the best trial, beyond which a trial stops early


def search_axes(
    spec: ModelSpec[Any], settings: Settings, polynomial: list[float] | None, evicts: bool
) -> Iterator[SearchAxis]:
    """Yield the settings to search, most influential first: each builds on the best so far."""
    cache, steps = settings.cache, settings.steps
    if isinstance(cache, AutoSettings):
        yield "cache.emphasis", ([4, 2, 1], [16, 4, 1], [1, 2, 4], [1, 4, 1], [4, 1, 4])
    if isinstance(cache, ThresholdSettings):
        # The shortest warm-up comes first, since it can reach any speedup.
        yield "cache.warmup_steps", (1, max(steps // 10, 2), max(steps // 6, 3))
        yield "cache.residual", spec.cache_choices["residual"]
        yield "cache.nearly_clean", spec.cache_choices.get("nearly_clean", ("keep", "drop"))
    if isinstance(cache, ReuseSettings):
        yield "cache.polynomial", (polynomial, None)
    if isinstance(cache, MotionCacheSettings):
        if cache.phase1_steps is None:
            yield "cache.phase1_computes", (steps // 16, steps // 4)
        else:
            yield "cache.phase1_steps", (steps // 6, 2 * steps // 3)
        yield "cache.alpha", (0.3, 0.9)
    if evicts:
        yield "kv.mix_lambda", (0.03, 0.2, 0.5, 1.0)


class Outcome(NamedTuple):
    """The result of one trial on one prompt."""

    psnr: float
    speedup: float
    threshold: float | None  # the one that --speedup held longest


class Trial(NamedTuple):
    """One candidate's settings and results."""

    settings: Settings
    change: dict[str, Any]
    outcomes: list[Outcome]  # cut short if it stopped early; empty if its speedup is unreachable
    kept: bool

    @property
    def psnr(self) -> float:
        return fmean(outcome.psnr for outcome in self.outcomes)

    @property
    def speedup(self) -> float:
        return fmean(outcome.speedup for outcome in self.outcomes)

    @property
    def meets_speedup(self) -> bool:
        """Return whether the speedup was met. A run that spends more has an unfair PSNR lead."""
        return self.speedup * (1 + COST_TOLERANCE) >= (self.settings.speedup or 0)


class Search:
    """A coordinate search. `run` scores a prompt; an unreachable speedup raises `InputError`."""

    def __init__(self, run: Callable[[Settings, int], Outcome], prompts: int) -> None:
        self.run, self.prompts = run, prompts
        self.trials: list[Trial] = []
        self.considered = 0  # values so far, including those skipped as already tried
        self.best: Trial | None = None

    def improvements(self, start: Settings, axes: Iterable[SearchAxis]) -> Iterator[Trial]:
        """Try every value of every axis, and yield each trial that becomes the best."""
        if self._try(start, {}).kept:
            yield self.trials[-1]
        for key, values in axes:
            for value in values:
                self.considered += 1
                settings = (self.best.settings if self.best else start).changed(key, value)
                new = all(settings != trial.settings for trial in self.trials)
                if new and self._try(settings, {key: value}).kept:
                    yield self.trials[-1]
        if self.best is None:
            raise self.refusal

    def _try(self, settings: Settings, change: dict[str, Any]) -> Trial:
        trial, best = Trial(settings, change, [], kept=False), self.best
        for prompt in range(self.prompts):
            try:
                trial.outcomes.append(self.run(settings, prompt))
            except InputError as error:
                self.refusal = error
                break
            so_far = best and best._replace(outcomes=best.outcomes[: prompt + 1])
            if so_far and so_far.meets_speedup and trial.psnr < so_far.psnr - MAX_DEFICIT:
                break
        else:
            score = (trial.meets_speedup, trial.psnr)
            if not best or score > (best.meets_speedup, best.psnr + MIN_GAIN):
                trial = self.best = trial._replace(kept=True)
        self.trials.append(trial)
        return trial
