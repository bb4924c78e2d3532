"""Adds `--policy stride` and `--model small-mini` to flowgen."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from flowgen.plugins import MODELS, Decisions, Iteration, Policy, Signals, ThresholdSettings


class StrideSettings(ThresholdSettings):
    """Computes every other step, or every Nth with cache.threshold=N"""

    per_chunk: ClassVar[bool] = True

    method: str = "stride"
    threshold: float = Field(default=2, ge=0)
    warmup_steps: int = Field(default=1, ge=1)

    def start(self) -> Policy:
        return Stride(self)


class Stride(Policy):
    saved = ("last_computed",)

    def __init__(self, settings: StrideSettings) -> None:
        self.settings = settings
        self.last_computed: dict[int, int] = {}  # each chunk's step

    def decide(self, iteration: Iteration, signals: Signals) -> Decisions:
        threshold, last = self.settings.threshold_at(iteration), self.last_computed
        for chunk, step in iteration.steps.items():
            if self.settings.forces(step, iteration.last_step) or step - last[chunk] >= threshold:
                last[chunk] = step
        return {(c, branch): last[c] == iteration.steps[c] for c, branch in iteration.pairs()}

    def trace(self, chunk: int) -> dict[str, int]:
        return {"last_computed": self.last_computed[chunk]}


_MINI = MODELS["skyreels-mini"]
SMALL_MINI = replace(
    _MINI,
    description="skyreels-mini at 64x64",
    defaults={**_MINI.defaults, "width": 64, "height": 64},
)
