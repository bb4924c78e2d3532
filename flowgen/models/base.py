"""A model family's spec, which answers all that comes before loading, and the registry of models.

A spec imports no torch. Its `VideoPlan` has a `ChunkScheduler` for each window of a video. Its
`Model` holds the weights, and for each video begins a `Generation`, which has a `ModelRunner` for
each window and decodes the result. docs/extending.md lists what a new family must write.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, cast

from flowgen.attention.plugged import attention_kernel, eviction_rule
from flowgen.caching.policy import POLICIES
from flowgen.config.options import Options
from flowgen.config.parts import Parts
from flowgen.config.presets import BASE, Preset, find_preset, is_named
from flowgen.config.resolve import Constraint, resolve
from flowgen.config.schema import MAX_CHUNK_STEPS, Settings
from flowgen.config.unused import check_syntax
from flowgen.config.validation import flag
from flowgen.errors import InputError, Note, did_you_mean
from flowgen.io.hub import Downloadable, Repository
from flowgen.io.inputs import Inputs
from flowgen.models.dit import Dimensions
from flowgen.models.network import Model
from flowgen.models.plan import S, VideoPlan
from flowgen.models.resources import Footprint, Workload
from flowgen.registry import Registry

if TYPE_CHECKING:
    import torch

    from flowgen.optim.fusion import Fusion


def trimming_warning(generated: int, wanted: int) -> str:
    """Return the note on a length that the model cannot make exactly."""
    return Note(
        f"Generating {generated} frames, the next length made of whole chunks, and keeping the "
        f"first {wanted}."
    )


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ABC, Generic[S]):
    """A family's shapes, files, defaults, cost and memory, and the way to load its model."""

    settings_type: ClassVar[type[Settings]]
    # The values that the model can give these `cache.` settings. The first is its default.
    cache_choices: ClassVar[Mapping[str, tuple[str, ...]]]
    image_frames: ClassVar[int]  # how many video frames a start image becomes
    # The settings besides the frame's size that stored latents depend on, if it can `reuse` them.
    layout_keys: ClassVar[tuple[str, ...] | None] = None
    dtypes: ClassVar[tuple[str, ...]] = ("float32", "bfloat16")  # in which its DiT can run
    # By dotted key, a published sampler that keeps no KV cache, for a machine that has no room.
    lean_settings: ClassVar[Mapping[str, Any]] = {}
    begins_like_shorter: ClassVar[bool] = False  # whether its length leaves the opening as it is
    published_shares: ClassVar[Mapping[str, float]] = {}  # of the uncached FLOPs, by preset
    no_step_cache: ClassVar[str | None] = None  # why it takes no policy that skips steps

    name: str
    description: str
    source: str | Path  # a hub repository, or a folder inside the package
    revision: str | None = None  # the repository's commit to download, if not its main branch
    download_gb: int | None = None
    suits: str = ""  # what to choose it for, and any limit of its licence
    defaults: Mapping[str, Any]  # the model's default settings

    @property
    @abstractmethod
    def config(self) -> Dimensions:
        """Return the transformer's dimensions."""

    @property
    def parameters(self) -> int:
        return self.config.parameters

    @property
    def head_dim(self) -> int:
        return self.config.head_dim

    @property
    def presets(self) -> str | Path:
        """Return the name of its file under presets/, or the `Path` of a file in that format."""
        return BASE

    def preset(self, policy: str) -> tuple[str, Preset]:
        """Return the full name and the content of the preset that `--policy` names."""
        method = re.sub("-(slow|fast)$", "", policy.lower())
        if self.no_step_cache and method != "none" and method in POLICIES.built_in:
            raise InputError(self.no_step_cache)
        return find_preset(self.presets, POLICIES, policy)

    def has_preset(self, policy: str) -> bool:
        return is_named(self.presets, POLICIES, policy)

    def default_policy(self, given: Mapping[str, Any]) -> tuple[str, str] | None:
        """Return another default policy for these options and dotted keys, and any note on it."""
        return None

    def default_settings(self, given: Mapping[str, Any], per_chunk: bool) -> dict[str, Any]:
        """Return by dotted key the defaults that depend on the options and dotted keys.

        With `per_chunk`, a policy needs to decide for each chunk by itself.
        """
        return {}

    def tuned_for(self, settings: S) -> dict[str, Any]:
        """Return the values that replace a preset's `tuned_for`, if it has a second such set."""
        return {}

    def resolve(
        self, prompt: str, options: Options, inputs: Inputs | None = None
    ) -> tuple[S, list[str]]:
        """Return a run's checked settings, and warnings about them."""
        return cast(tuple[S, list[str]], resolve(self, POLICIES, prompt, options, inputs))

    @property
    @abstractmethod
    def hub_files(self) -> tuple[str, ...]:
        """Return the glob patterns of the files to download."""

    @property
    @abstractmethod
    def weight_files(self) -> list[Path]:
        """Return the files that hold tensors, as far as they have been found."""

    @property
    def other_files(self) -> list[Path]:
        """Return the checkpoint's configs and tokenizer, which no output may replace."""
        return []

    @property
    def lora_files(self) -> list[Path]:
        """Return the files of the user's LoRAs, and any configs that were read with them."""
        return []

    def checkpoint_values(self) -> dict[str, Any]:
        """Return what those files determine. Work is not reused after a change in one of these."""
        return dict(vars(self.config))

    def check_weights(self) -> None:
        """Refuse tensors that are missing or misshapen, without reading them or downloading."""
        import torch

        self.load(torch.device("meta"), torch.float32)

    @abstractmethod
    def with_weights(self, folder: Path) -> Self:
        """Return this spec with the dimensions of a checkpoint, reading only its headers."""

    def with_parts(self, parts: Parts) -> Self:
        """Return this spec with the user's files. `with_weights` adds any that it still lacks."""
        if others := [
            key for key, value in parts._asdict().items() if value and key != "checkpoint"
        ]:
            raise InputError(
                f"{self.name} takes no {flag(others[0])}, which is for the models on Wan. Give "
                "all of its weights as one --checkpoint."
            )
        return self.with_weights(parts.checkpoint) if parts.checkpoint else self

    @property
    def complete(self) -> bool:
        """Return whether all weights have been found."""
        return bool(self.weight_files)

    def shared_repository(self) -> Repository | None:
        """Return a second repository, if it has files that this spec still lacks."""
        return None

    def located(self, locate: Callable[[Downloadable], Path | None]) -> tuple[Self, Path] | None:
        """Return this spec with all of its weights and their folder, if `locate` finds them."""
        spec = self
        if shared := self.shared_repository():
            if (folder := locate(shared)) is None:
                return None
            if (spec := shared.with_weights(folder)).complete:
                return spec, folder
        folder = locate(spec)
        return None if folder is None else (spec.with_weights(folder), folder)

    def with_extra_files(self) -> Self:
        """Return this spec after fetching any file that the model needs beyond its checkpoint."""
        return self

    def constraints(
        self, settings: S, chosen: Set[str], clip_length: int | None
    ) -> Iterator[Constraint]:
        """Yield the values that some settings force on others.

        `chosen` has the keys that the user set. `clip_length` counts frames at the video's rate.
        """
        return iter(())

    @abstractmethod
    def check(self, settings: S) -> list[str]:
        """Refuse settings that cannot work together, and return warnings about the rest."""

    def warnings(self, settings: S) -> list[str]:
        """Return the warnings of `check`, and those about the prompts that any model needs."""
        if (chunks := len(self.chunk_frames(settings))) * settings.steps > MAX_CHUNK_STEPS:
            raise InputError(
                f"This video has {chunks:,} chunks of {settings.steps} steps, over the limit of "
                f"{MAX_CHUNK_STEPS:,} steps in all. Give fewer --steps, or a shorter length."
            )
        if settings.shown_frames and settings.shown_frames > self.chunk_ends(settings)[-1]:
            raise InputError("shown_frames lies past the video's end. Leave it out.")
        eviction_rule(settings.kv.eviction)
        attention_kernel(settings.engine.attention)
        negative = {"negative prompt": settings.negative}
        return self.check(settings) + check_syntax(settings.prompts | negative)

    def unused(self, settings: S) -> Iterator[tuple[str, str]]:
        """Yield the dotted keys that have no effect on this video, each with the reason.

        A reason ends the sentence "It has no effect ...", which a user who set the key is told.
        """
        return iter(())

    def with_steps(self, settings: S, steps: int) -> S | None:
        """Return the same sampler with fewer steps, or None if it cannot take that many."""
        return settings.changed("steps", steps)

    def open_length(self, settings: S) -> int | None:
        """Return the frames of a video that runs until its user ends it, if it can be steered.

        Its generation must then be `Steerable`.
        """
        return None

    @abstractmethod
    def kv_cache_frames(self, settings: S) -> int:
        """Return how many latent frames the KV cache holds at its largest."""

    def kv_cache_elements(self, settings: S) -> int:
        tokens = settings.branches * self.kv_cache_frames(settings) * settings.frame_tokens
        return 2 * self.config.layers * tokens * self.config.shape.kv_dim

    @abstractmethod
    def footprint(self, settings: S, itemsize: int, decode_tile: int) -> Footprint:
        """Describe the video's memory. The engine adds the DiT's weights, passes and KV cache."""

    def smaller_requests(self, settings: S) -> Iterator[tuple[str, S]]:
        """Yield command-line options that need less memory, mildest first, with their settings."""
        return iter(())

    @abstractmethod
    def chunk_frames(self, settings: S) -> list[range]:
        """Return the range of video frames that each sampled chunk covers."""

    def chunk_ends(self, settings: S) -> list[int]:
        """Return how many frames have been decoded after each sampled chunk."""
        return [frames.stop for frames in self.chunk_frames(settings)]

    def needed_frames(self, settings: S) -> int:
        """Return where the chunk ends that has the last of the frames which the video shows."""
        return next(end for end in self.chunk_ends(settings) if end >= settings.length)

    def pieces(self, settings: S) -> list[tuple[int, int]]:
        """Return the window of each piece of latents, and the frames that are decoded after it."""
        return [(0, end) for end in self.chunk_ends(settings)]

    @abstractmethod
    def plan(self, settings: S, dtype: "torch.dtype") -> VideoPlan[S]:
        """Return a video's plan. Without weights, its text's length is an upper bound."""

    def workload(self, settings: S, itemsize: int) -> Workload | None:
        """Return what is needed to estimate a video's time, or None to go without an estimate."""
        return None

    @abstractmethod
    def begin_loading(
        self, device: "torch.device", dtype: "torch.dtype", offloaded: int
    ) -> tuple[Model, Callable[[], None]]:
        """Return a model that can encode text, and a function that reads the rest of its weights.

        The weights of `offloaded` layers stay on the host. The function may run in another thread.
        """

    def load(self, device: "torch.device", dtype: "torch.dtype", offloaded: int = 0) -> Model:
        model, read_weights = self.begin_loading(device, dtype, offloaded)
        read_weights()
        return model

    def fusion(self) -> "Fusion | None":
        """Return the fused versions of the layers' stages, if the model has any."""
        return None


MODELS: Registry[ModelSpec[Any]] = Registry(
    "flowgen.models",
    {
        "skyreels": "flowgen.models.skyreels.spec:SKYREELS",
        "skyreels-14b": "flowgen.models.skyreels.spec:SKYREELS_14B",
        "skyreels-14b-720p": "flowgen.models.skyreels.spec:SKYREELS_14B_720P",
        "skyreels-mini": "flowgen.models.skyreels.spec:SKYREELS_MINI",
        "causal-forcing": "flowgen.models.forcing.models:CAUSAL_FORCING",
        "causal-forcing-framewise": "flowgen.models.forcing.models:FRAME_WISE",
        "causal-forcing-2step": "flowgen.models.forcing.models:TWO_STEP",
        "longlive": "flowgen.models.forcing.models:LONGLIVE",
        "self-forcing": "flowgen.models.forcing.models:SELF_FORCING",
        "forcing-mini": "flowgen.models.forcing.models:FORCING_MINI",
        "magi": "flowgen.models.magi.spec:MAGI",
        "magi-base": "flowgen.models.magi.spec:MAGI_BASE",
        "magi-24b": "flowgen.models.magi.spec:MAGI_24B",
        "magi-24b-base": "flowgen.models.magi.spec:MAGI_24B_BASE",
        "magi-mini": "flowgen.models.magi.spec:MAGI_MINI",
    },
)


def find_model(name: str) -> ModelSpec[Any]:
    if name not in MODELS:
        advice = _advice(str(name))
        raise InputError(f"There is no model {name!r}.{advice} The models: {', '.join(MODELS)}.")
    return replace(MODELS[name], name=name)


def model_from(repository: str) -> str | None:
    """Return the first built-in model that is downloaded from a hub repository of this name."""
    wanted = repository.lower().removesuffix("-diffusers").rpartition("/")[2]
    sources = {name: str(MODELS[name].source) for name in MODELS.built_in}
    return next((name for name in sources if sources[name].lower().endswith(f"/{wanted}")), None)


def _advice(name: str) -> str:
    if os.path.exists(name) or name.endswith((".safetensors", ".gguf", ".json")):  # noqa: PTH110
        return " For weights on this machine, use --checkpoint."
    return f" Use --model {own}." if (own := model_from(name)) else did_you_mean(name, MODELS)
