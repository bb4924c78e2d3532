"""One video of a batch, and the record that tells whether a finished video is that one."""

from typing import Any, NamedTuple

from flowgen.resume.recipe import Recipe, shaping
from flowgen.settings.schema import Settings


class Variant(NamedTuple):
    """What the jobs share that differ only in their texts and seeds."""

    settings: Settings
    skipped: int  # frames at the start that are left out of the file
    marks: dict[str, Any]  # what else shapes the video: the weights, the dtype, the inputs' content
    pflops: dict[str, float | None]  # as forecast
    warnings: list[str]


class Job(NamedTuple):
    line: int
    name: str
    prompt: str
    negative: str
    seed: int
    variant: Variant

    @property
    def settings(self) -> Settings:
        own = {"prompt": self.prompt, "negative": self.negative, "seed": self.seed}
        return self.variant.settings.model_copy(update=own)

    @property
    def recipe(self) -> Recipe:
        return (
            shaping(self.settings) | self.variant.marks | {"skipped_frames": self.variant.skipped}
        )
