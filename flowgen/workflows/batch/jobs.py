"""Defines a batch's options and its jobs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from flowgen.config.options import Options
from flowgen.config.schema import EarlierRun, Settings
from flowgen.engine.recipe import Recipe
from flowgen.engine.request import Placement
from flowgen.errors import InputError
from flowgen.io.delivery import Shape
from flowgen.io.mp4 import FORMATS
from flowgen.paths import PathLike
from flowgen.workflows.batch.campaign import VideoCost

# Makes a `JobWorker` from a pipeline, `overwrite` and a listener. Ray sends it to its workers.
NewWorker = Callable[[Any, bool, Any], Any]

LAYOUTS = ("vbench", "physics-iq")
MAX_SAMPLES, MAX_WORKERS = 1000, 1024


@dataclass(frozen=True)
class Queue:
    """The options that `batch` has and `compare` has not."""

    draft: bool
    final: bool
    suffix: str  # of the videos whose rows name no format
    scatters_seeds: bool = False  # whether each row has its own seed, as under `--seed random`

    def __post_init__(self) -> None:
        if self.suffix not in FORMATS:
            known = ", ".join(suffix[1:] for suffix in FORMATS)
            raise InputError(f"--format cannot be {self.suffix[1:]!r:.40}: use {known}.")
        if self.draft and self.final:
            raise InputError("--final makes the drafts' final videos. Leave out --draft.")


class JobOptions(Options, total=False):
    """With the options of `batch` and `compare` that choose the jobs and who runs them."""

    layout: str | None
    samples: int | None
    names: PathLike | None
    inputs: PathLike | None
    dimensions: str | Sequence[str] | None
    shard: str | None
    workers: int | None
    ray_address: str | None
    overwrite: bool
    dry_run: bool
    card: str | None  # the GPU that a dry run is for


JOB_OPTIONS = JobOptions.__annotations__.keys() - Options.__annotations__.keys()


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """What `JobOptions` adds, with its defaults and checked."""

    layout: str | None = None
    samples: int | None = None
    names: PathLike | None = None
    inputs: PathLike | None = None
    dimensions: str | Sequence[str] = ()
    shard: str | None = None
    workers: int | None = None
    ray_address: str | None = None
    overwrite: bool = False
    dry_run: bool = False
    card: str | None = None
    queue: Queue | None = None

    def __post_init__(self) -> None:
        if self.layout not in (None, *LAYOUTS):
            raise InputError(f"--layout cannot be {self.layout!r}: use {' or '.join(LAYOUTS)}.")
        for name, limit in (("samples", MAX_SAMPLES), ("workers", MAX_WORKERS)):
            if (count := getattr(self, name)) is not None and not 1 <= count <= limit:
                raise InputError(f"--{name} cannot be {count}: use 1 to {limit:,}.")
        if self.names is not None and self.layout != "vbench":
            raise InputError("--names needs --layout vbench. Or give each row an `output`.")
        if self.card and not self.dry_run:
            raise InputError("--card is for a forecast. Add --dry-run, or leave it out.")
        if self.ray_address and not self.workers:
            raise InputError("--ray-address needs --workers, the number of GPUs to take.")
        if self.layout and self.queue and self.queue.suffix != ".mp4":
            raise InputError(f"--layout {self.layout} names MP4 files. Leave out --format.")
        self.select_shard([])

    @property
    def wanted_dimensions(self) -> set[str]:
        listed = self.dimensions if isinstance(self.dimensions, str) else ",".join(self.dimensions)
        return set(listed.replace(",", " ").lower().split())

    def select_shard(self, jobs: list[Any]) -> list[Any]:
        """Return this shard's jobs: every Nth, so that costly neighbours are spread out."""
        if self.shard is None:
            return jobs
        parts = re.fullmatch(r" *(\d{1,9}) */ *(\d{1,9}) *", self.shard)
        if not parts or int(parts[1]) >= int(parts[2]):
            raise InputError(
                f"--shard cannot be {self.shard!r}: write K/N with K from 0, so 0/4 to 3/4."
            )
        return jobs[int(parts[1]) :: int(parts[2])]


class Variant(NamedTuple):
    """The settings and forecast shared by jobs that differ only in their prompts and seeds."""

    settings: Settings
    skipped: int  # frames at the start that are left out of the file
    recipe: Recipe  # into which each job puts its own settings
    placement: Placement
    pflops: dict[str, float | None]  # as forecast
    warnings: Sequence[str]
    cost: VideoCost
    shape: Shape  # of the file
    repeats: EarlierRun | None  # as in a `Request`
    chosen: frozenset[str] | None  # likewise
    shares_weights: bool = True  # with every other job, so that all fail if they cannot be loaded


class Job(NamedTuple):
    """One video of a batch."""

    line: int
    name: str
    prompt: str
    negative: str
    seed: int
    variant: Variant

    @property
    def suffix(self) -> str:
        return f".{self.name.rpartition('.')[2].lower()}"

    @property
    def settings(self) -> Settings:
        own = {"prompt": self.prompt, "negative": self.negative, "seed": self.seed}
        return self.variant.settings.model_copy(update=own)

    @property
    def recipe(self) -> Recipe:
        return replace(self.variant.recipe, settings=self.settings)
