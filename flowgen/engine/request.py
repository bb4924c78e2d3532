"""A checked request for a video, and the record from which a later run repeats or builds on it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from flowgen.attention.plugged import EVICTIONS, KERNELS, name_in
from flowgen.caching.policy import POLICIES
from flowgen.config.cards import CARDS
from flowgen.config.migrations import removed_settings
from flowgen.config.parts import PART_KEYS
from flowgen.config.schema import GIGA, EarlierRun, Settings
from flowgen.config.timed_prompts import prompt_changes
from flowgen.engine.memory import MemoryPlan
from flowgen.engine.outputs import UnfinishedVideo
from flowgen.engine.recipe import FlatRecipe, Recipe, difference, digest
from flowgen.engine.steering import STEERED
from flowgen.engine.weights import Weights
from flowgen.errors import InputError
from flowgen.io.delivery import Shape
from flowgen.io.inputs import NO_INPUTS, InputFrames, Inputs
from flowgen.models.base import MODELS, ModelSpec

if TYPE_CHECKING:
    import torch

DTYPES = ("float32", "bfloat16", "float16")


class Placement(NamedTuple):
    """The device and the dtype that a user asked for. None leaves the choice to flowgen."""

    device: str | None = None
    dtype: str | None = None


def check_placement(device: str | None, dtype: str | None) -> Placement:
    if device is not None and not isinstance(device, str):
        raise InputError(f'device must be text, such as "cuda:0", not {device!r}.')
    if device is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", device):
        raise InputError(f"--device cannot be {device!r}: use cpu, cuda or cuda:N.")
    if dtype is not None and dtype not in DTYPES:
        fp8 = " For FP8, add --set engine.fp8=true." if "8" in str(dtype) else ""
        kind = "" if isinstance(dtype, str) else "the text "
        raise InputError(
            f"--dtype cannot be {dtype!r}: use {kind}float32, bfloat16 or float16.{fp8}"
        )
    return Placement(device, dtype)


@dataclass(frozen=True)
class Request:
    """A video's settings, weights and inputs, after every check that needs no tensors.

    Its `settings.earlier_runs` are the runs whose first frames it keeps.
    """

    settings: Settings
    weights: Weights
    placement: Placement
    warnings: Sequence[str] = ()
    inputs: Inputs = field(default_factory=lambda: Inputs({}))
    input_frames: InputFrames = NO_INPUTS
    input_report: Mapping[str, Any] = field(default_factory=dict)
    chosen: frozenset[str] | None = None  # the dotted keys that the user set, if that is known
    begun_with: str | None = None  # a hash of removed settings that made its saved chunks
    steered: bool = False  # whether its later prompts and its end are given while it runs
    repeats: EarlierRun | None = None  # an earlier run whose latents are all that it needs

    @property
    def spec(self) -> ModelSpec[Any]:
        return self.weights.spec

    @property
    def files(self) -> dict[str, Any]:
        """The name and hash of each file that the user gave, by its setting."""
        return self.inputs.described | self.weights.described

    @property
    def recipe(self) -> Recipe:
        """All that determines the video, as far as it is known before the model loads."""
        others = {
            "policy": POLICIES.code_hash(self.settings.cache.method),
            "model": MODELS.code_hash(self.settings.model),
            "eviction": EVICTIONS.code_hash(name_in(self.settings.kv.eviction)),
            "kernel": KERNELS.code_hash(name_in(self.settings.engine.attention)),
            "begun_with": self.begun_with,
        }
        contents = self.weights.contents | {name: found for name, found in others.items() if found}
        recipe = Recipe(self.settings, self.input_frames.hashes, self.weights.described, contents)
        return recipe.adding(**{STEERED: True}) if self.steered else recipe

    @property
    def decodes_only(self) -> bool:
        return self.repeats is not None

    @property
    def decoded_settings(self) -> Settings:
        """The settings with which all of its frames are decoded from stored latents."""
        whole: dict[str, Any] = {
            "frames": self.settings.length,
            "shown_frames": None,
            "prompt_at": [],
        }
        return self.settings.model_copy(update=whole | {"reused_frames": 0, "earlier_runs": []})

    @property
    def model_shape(self) -> Shape:
        return Shape(self.settings.width, self.settings.height, self.settings.fps)

    @property
    def file_shape(self) -> Shape:
        return self.inputs.file_shape(self.settings)

    def file_frames(self, skipped: int = 0) -> int:
        """Return the frames of its file, if that leaves out the model's first `skipped`."""
        settings, shape = self.settings, self.file_shape
        kept = (settings.keep_clip and self.inputs.clip_length(shape.fps)) or 0
        return kept + shape.frames_for(settings.length - skipped, settings.fps)

    @property
    def kept_frames(self) -> int:
        """The length of a kept clip, at the model's frame rate."""
        return (self.settings.keep_clip and self.inputs.clip_length(self.settings.fps)) or 0

    @property
    def host_limit(self) -> float:
        """The bytes of host memory that the user allows. This does not import torch."""
        settings, device = self.settings, self.placement.device
        bundled = isinstance(self.spec.source, Path)  # a toy, which most often runs on a CPU
        on_cpu = device == "cpu" or (device is None and bundled)
        limits = (settings.engine.host_memory, settings.max_memory if on_cpu else None)
        return GIGA * min(filter(None, limits), default=math.inf)

    def with_settings(self, settings: Settings) -> Self:
        return replace(self, settings=settings)

    def changed(self, key: str, value: Any) -> Self:
        """Return a copy with a new value under a setting's dotted key, without checking it."""
        return self.with_settings(self.settings.changed(key, value))

    def with_seed(self, seed: int) -> Self:
        same = seed == self.settings.seed
        return self if same else replace(self.changed("seed", seed), repeats=None)

    def with_hashed_files(self) -> Self:
        """Hash the files now, so that the record names what was read even if they change."""
        _ = self.files, self.weights.contents
        return self

    def resuming(self, unfinished: UnfinishedVideo) -> Self:
        """Return the request for finishing saved state, which a removed setting makes unique."""
        stored = filter(None, unfinished.recipes().values()) if self.settings.engine.resume else ()
        for found in stored:
            if removed_settings(found) and self.is_begun_in(found):
                return replace(self, begun_with=digest(found)[:16])
        return self

    def is_begun_in(self, found: FlatRecipe) -> bool:
        """Return whether saved state is this video's, whatever precision the planner gave it."""
        wanted = self.recipe.of_latents
        return not difference(wanted, found | {"kv.bits": wanted["kv.bits"]})

    def warned(self, *messages: str) -> Self:
        return replace(self, warnings=[*dict.fromkeys([*self.warnings, *messages])])

    def device_and_dtype(
        self, dry_run: bool = False, card: str | None = None
    ) -> tuple["torch.device", "torch.dtype"]:
        """Return the device and the dtype of a run here, or on the GPU that `card` names."""
        from flowgen.optim.device import choose_device, choose_dtype, has_bfloat16

        asked, spec = self.placement, self.spec
        device = choose_device("cuda" if card else asked.device, spec.parameters, dry_run)
        bfloat16 = CARDS[card].bfloat16 if card else has_bfloat16(device)
        return device, choose_dtype(asked.dtype, device, spec.dtypes, bfloat16)

    def record(
        self,
        plan: MemoryPlan | None = None,
        placement: "tuple[torch.device, torch.dtype] | None" = None,
    ) -> EarlierRun:
        """Return what a report says of a run, so that another can repeat it or build on it."""
        from flowgen.optim.device import dtype_name

        device, kind = placement or self.device_and_dtype(dry_run=True)
        dtype = dtype_name(kind)
        recipe = (self.changed("kv.bits", plan.savings.kv_bits) if plan else self).recipe
        settings, parts = recipe.settings, self.weights.parts._asdict()
        paths = {key: parts[key] and str(parts[key]) for key in PART_KEYS}
        changes = prompt_changes(settings, self.spec.chunk_frames(settings))
        changes = [(at, text) for at, text in changes if at < settings.length]
        record = EarlierRun(
            settings=settings.model_dump() | paths | {"device": str(device), "dtype": dtype},
            files=self.files,
            contents=dict(recipe.contents),
            prompts=[{"frame": self.kept_frames + at, "prompt": text} for at, text in changes],
            latents=recipe.latents_name(device.type, dtype),
            chosen=None if self.chosen is None else sorted(self.chosen),
        )
        if source := self.repeats:  # which names its latents rightly, wherever it was made
            made = source.model_dump(include={"contents", "latents"})
            return record.with_settings(cache=source.settings["cache"]).model_copy(update=made)
        return record
