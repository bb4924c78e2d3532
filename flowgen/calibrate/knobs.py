"""The settings that calibration tries, and the values that it tries for each."""

from collections.abc import Iterator, Sequence
from typing import Any

from flowgen.cache.auto import AutoSettings
from flowgen.cache.motioncache import MotionCacheSettings
from flowgen.cache.policy import ReuseSettings
from flowgen.models.contract import Card
from flowgen.settings.schema import Settings

Knob = tuple[str, Sequence[Any]]  # a dotted key, and its values


def knobs(
    card: Card[Any], settings: Settings, polynomial: list[float] | None, evicts: bool
) -> Iterator[Knob]:
    """In the order of their usual weight, since each is tried with the best of those before."""
    cache, steps = settings.cache, settings.steps
    if isinstance(cache, AutoSettings):
        yield "cache.emphasis", ([4, 2, 1], [16, 4, 1], [1, 2, 4], [1, 4, 1], [4, 1, 4])
    if isinstance(cache, ReuseSettings):
        # The first is within reach of any speedup.
        yield "cache.warmup_steps", (1, max(steps // 10, 2), max(steps // 6, 3))
        yield "cache.residual", card.cache_choices["residual"]
        yield "cache.nearly_clean", card.cache_choices.get("nearly_clean", ("keep", "drop"))
        yield "cache.polynomial", (polynomial, None)
    if isinstance(cache, MotionCacheSettings):
        if cache.phase1_steps is None:
            yield "cache.phase1_computes", (steps // 16, steps // 4)
        else:
            yield "cache.phase1_steps", (steps // 6, 2 * steps // 3)
        yield "cache.alpha", (0.3, 0.9)
    if evicts:
        yield "kv.mix_lambda", (0.03, 0.2, 0.5, 1.0)
