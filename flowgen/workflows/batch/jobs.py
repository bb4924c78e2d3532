"""What a batch is asked for, besides the settings of its videos."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from flowgen.config.schema import Settings
from flowgen.engine.fingerprint import Fingerprint, settings_fingerprint
from flowgen.errors import InputError
from flowgen.paths import PathLike

LAYOUTS = ("vbench", "physics-iq")
MAX_SAMPLES, MAX_WORKERS = 1000, 1024


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    file: PathLike
    layout: str | None
    samples: int | None
    names: PathLike | None
    inputs: PathLike | None
    dimensions: tuple[str, ...]
    shard: str | None
    workers: int | None
    ray_address: str | None
    overwrite: bool
    dry_run: bool

    def __post_init__(self) -> None:
        if self.layout not in (None, *LAYOUTS):
            raise InputError(f"--layout cannot be {self.layout!r}: use {' or '.join(LAYOUTS)}.")
        for name, limit in (("samples", MAX_SAMPLES), ("workers", MAX_WORKERS)):
            if (count := getattr(self, name)) is not None and not 1 <= count <= limit:
                raise InputError(f"--{name} cannot be {count}: use 1 to {limit:,}.")
        if self.names is not None and self.layout != "vbench":
            raise InputError("--names needs --layout vbench. Or give each row an `output`.")
        if self.ray_address and not self.workers:
            raise InputError("--ray-address needs --workers, the number of GPUs to take.")
        self.share([])

    def share(self, jobs: list[Any]) -> list[Any]:
        """Every Nth job, so that costly neighbours are spread over the shards."""
        if self.shard is None:
            return jobs
        parts = re.fullmatch(r" *(\d{1,9}) */ *(\d{1,9}) *", self.shard)
        if not parts or int(parts[1]) >= int(parts[2]):
            raise InputError(
                f"--shard cannot be {self.shard!r}: write K/N with K from 0, so 0/4 to 3/4."
            )
        return jobs[int(parts[1]) :: int(parts[2])]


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
    def fingerprint(self) -> Fingerprint:
        return (
            settings_fingerprint(self.settings)
            | self.variant.marks
            | {"skipped_frames": self.variant.skipped}
        )
