"""The latent's geometry, and the settings that every model has. A model's class adds `sampler`."""

import math
import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from enum import Enum, auto
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, SerializeAsAny, field_validator, model_validator

from flowgen.config.parts import Lora
from flowgen.config.validation import Section

GIGA = 1e9

LATENT_CHANNELS = 16
PATCH = 2  # latent cells per side of a token
PATCH_VALUES = LATENT_CHANNELS * PATCH * PATCH
SPACE_STRIDE = 8  # pixels per latent cell
TIME_STRIDE = 4  # video frames per latent frame

LAST_TOKENS = 50  # the queries that `token` granularity uses

MAX_FRAMES, MAX_SIDE, MAX_FPS = 100_000, 4096, 240
MAX_OUTPUT_SIDE = 8192
MAX_CHUNK_STEPS = 1_500_000  # of all chunks. The longest video at any default has fewer
SEEDS = 2**32  # torch's CPU generator reads 32 bits, so a larger seed would repeat a smaller
MAX_RUNS = 200  # extensions and redos of one video
MAX_PROMPT = 20_000  # characters

FINISHED_KV = (
    "Where a finished chunk's keys and values come from. `exact` encodes its clean latent as the "
    "plain sampler does, `clean` encodes it only once, and `last_step` keeps those of its last "
    "computed step, except under `auto`"
)
# Which defaults a run takes: those of this release, those that need no KV cache, or those with
# which an earlier release began it.
Defaults = Literal["current", "lean", "former"]
# An anchor is an iteration in which every chunk computes.
StaleKeys = Literal["never", "until_anchor", "any_step"]
BUILT_IN_KERNELS = ("auto", "fastest", "flash", "cudnn", "efficient", "onednn", "flash3", "sage")
PLANNED = "If unset, the memory planner chooses"


class Affects(Enum):
    """What a setting changes. One whose annotation does not say changes the `LATENTS`."""

    LATENTS = auto()
    INPUT = auto()  # it names a picture or a clip, whose content counts in place of its path
    WEIGHTS = auto()  # it names files of weights, likewise
    FILE = auto()  # only the video's file
    ROUNDING = auto()  # the speed, and the latents by rounding
    SPEED = auto()  # only the speed and the memory
    NOTHING = auto()  # or nothing that other settings do not already tell


class WithEffects(Section):
    @classmethod
    def affecting(cls, *effects: Affects) -> tuple[str, ...]:
        """Return the names of the settings that have one of these effects."""

        def effect(notes: list[Any]) -> Affects:
            return next((note for note in notes if isinstance(note, Affects)), Affects.LATENTS)

        fields = cls.model_fields
        return tuple(name for name in fields if effect(fields[name].metadata) in effects)


def parse_size(text: object) -> tuple[int, int] | None:
    """Return the width and the height in `960x544`, or None if the text is no size."""
    sides = re.fullmatch(r" *(\d{1,9}) *[xX*\u00d7] *(\d{1,9}) *", str(text))
    return (int(sides[1]), int(sides[2])) if sides else None


def size_for(ratio: float, area: int, width: int = 0, height: int = 0) -> tuple[int, int]:
    """Return a valid frame of nearly this aspect ratio, with the given side or else this area."""

    def near(side: float) -> set[int]:
        return {min(max(16 * round(side / 16) + step, 32), MAX_SIDE) for step in (-16, 0, 16)}

    def error(size: tuple[int, int]) -> float:  # a crop matters more than a change of area
        resized = 0 if width or height else abs(math.log(size[0] * size[1] / area))
        return 2 * abs(math.log(size[0] / size[1] / ratio)) + resized

    widths = {width} if width else near(height * ratio or math.sqrt(area * ratio))
    heights = {height} if height else near(width / ratio or math.sqrt(area / ratio))
    return min(sorted(product(widths, heights)), key=error)


class KVSettings(Section):
    budget: int | None = Field(
        default=None, ge=1, le=10_000, description="Compress the history to this many chunks' worth"
    )
    eviction: str = Field(
        default="flowcache",
        max_length=200,
        description="The rule that chooses the surviving keys: `flowcache`, or another package's",
    )
    key_granularity: Literal["token", "frame", "chunk"] = Field(
        default="token", description="Compression keeps or evicts each `token`, `frame` or `chunk`"
    )
    query_granularity: Literal["token", "frame", "chunk"] = Field(
        default="chunk",
        description="The queries that score the history: a whole `chunk`, its last `frame`, or "
        "its last 50 (`token`)",
    )
    mix_lambda: float = Field(
        default=0.07, ge=0, le=1, description="Weight of a key's importance against its redundancy"
    )
    bits: int | None = Field(
        default=None, description="Quantise the KV cache to 8 or 4 bits, which changes the video"
    )

    @field_validator("bits")
    @classmethod
    def _can_be_packed(cls, bits: int | None) -> int | None:
        if bits not in (None, 4, 8):
            raise ValueError("it must be 8 or 4; leave it out for the model's own precision")
        return bits

    def queries(self, tokens: int, frame_tokens: int) -> int:
        """Return how many of a pass's last tokens score the history for compression."""
        wanted = {"token": LAST_TOKENS, "frame": frame_tokens, "chunk": tokens}
        return min(tokens, wanted[self.query_granularity])


class CacheSettings(Section):
    """The `cache.` settings that every policy has, and what a model must know of a policy."""

    # Whether the chunks of one iteration may get different decisions.
    per_chunk: ClassVar[bool] = False
    # Whether skipped steps are extrapolated from velocities. They then need no residual or keys.
    predicts: ClassVar[bool] = False
    # Whether the policy reads latents, velocities, residuals or probes, which no forecast knows.
    sees_model: ClassVar[bool] = False

    method: str
    finished_kv: Literal["exact", "clean", "last_step"] = Field(
        default="exact", description=FINISHED_KV
    )
    nearly_clean: Literal["keep", "drop"] = Field(
        default="keep",
        description="`keep` or `drop` distilled MAGI's second pass, without history, on the last "
        "quarter of a chunk's steps",
    )

    @property
    def reuses(self) -> bool:
        """Whether the policy may skip anything."""
        return False

    @property
    def signal_source(self) -> str | None:
        """The signal that `Signals.change` must measure, if the policy calls it."""
        return None

    @property
    def residual_kind(self) -> str | None:
        """The kind of residual that a skipped step repeats, if the policy repeats residuals."""
        return None

    @property
    def motion_signal(self) -> str | None:
        """The source of `Signals.motion`, if the policy calls it."""
        return None

    @property
    def probe_layers(self) -> int:
        """The first layers that `Signals.probe` runs, if the policy calls it."""
        return 0

    @property
    def takes_speedup(self) -> bool:
        """Whether `--speedup` can change what the policy skips."""
        return False

    @property
    def needs_speedup(self) -> bool:
        return False

    @property
    def stale_keys(self) -> StaleKeys:
        """For how long later chunks may read the keys of a chunk that skips its steps."""
        return "any_step" if self.reuses else "never"

    def takes_token_steps(self, steps: int) -> bool:
        """Return whether the policy may compute some of a chunk's tokens, over the others' keys."""
        return self.residual_kind is not None and steps > 1

    def check(self, steps: int) -> None:
        """Refuse settings that do not fit a sampler of this many steps."""

    @property
    def forced_steps(self) -> int:
        """How many of a chunk's steps are computed, however little they change."""
        return 0

    def unused(self) -> Iterator[tuple[str, str]]:
        """Yield the fields that the others leave without effect, each with a sentence's end."""
        return iter(())


def _refuse_blank(prompt: str) -> str:
    if not prompt.strip():
        raise ValueError("it is empty; describe the video in a few words")
    return prompt


Prompt = Annotated[str, Field(max_length=MAX_PROMPT), AfterValidator(_refuse_blank)]


class TimedPrompt(Section):
    seconds: float = Field(gt=0)  # the time from which this prompt applies
    prompt: Prompt


class EarlierRun(Section):
    """What a report says of a run that a later one can repeat or build on."""

    settings: dict[str, Any]
    files: dict[str, Any] = Field(default={})
    contents: dict[str, str] = Field(default={})
    prompts: list[dict[str, Any]] = Field(default=[])
    latents: str | None = Field(default=None, pattern="^[0-9a-f]+$")  # their name in the store
    chosen: list[str] | None = None  # as in a `Request`

    def with_settings(self, **changed: Any) -> Self:
        return self.model_copy(update={"settings": self.settings | changed})

    @property
    def earlier_runs(self) -> list["EarlierRun"]:
        """The runs that this one built on, oldest first."""
        return list(map(EarlierRun.model_validate, self.settings.get("earlier_runs", ())))


class EngineSettings(WithEffects):
    attention: Annotated[str, Affects.ROUNDING] = Field(
        default="auto",
        max_length=200,
        description="The self-attention kernel: torch's `flash`, `cudnn` or `efficient`, `onednn` "
        "on a CPU, `flash3` (FlashAttention 3) or `sage` (8-bit SageAttention). "
        "`auto` takes the fastest other than Sage, and `fastest` allows Sage too. Other packages "
        "can add more",
    )
    fused: Annotated[bool, Affects.ROUNDING] = Field(
        default=True, description="On a GPU, use the Triton kernels that pass their trial"
    )
    compile: Annotated[bool, Affects.ROUNDING] = Field(
        default=False, description="Run the layers through `torch.compile`"
    )
    fp8: Annotated[bool, Affects.ROUNDING] = Field(
        default=False, description="Use FP8 linear layers, which changes the video"
    )
    resume: Annotated[bool, Affects.NOTHING] = Field(
        default=True, description="Save state during a run, and resume from it"
    )
    preview: Annotated[bool, Affects.NOTHING] = Field(
        default=True, description="Show the predicted frames during a run"
    )
    host_memory: Annotated[float | None, Affects.NOTHING] = Field(
        default=None, gt=0, description="The GB of host memory to use, if less than what is free"
    )
    ffn_slices: Annotated[int | None, Affects.SPEED] = Field(
        default=None, ge=1, le=64, description=f"Token slices of the feed-forward. {PLANNED}"
    )
    offload_kv: Annotated[int | None, Affects.SPEED] = Field(
        default=None, ge=0, le=1000, description=f"Layers whose KV cache is on the host. {PLANNED}"
    )
    offload_weights: Annotated[int | None, Affects.SPEED] = Field(
        default=None, ge=0, le=1000, description=f"Layers whose weights are on the host. {PLANNED}"
    )
    decode_tile: Annotated[int | None, Affects.SPEED] = Field(
        default=None,
        ge=0,
        le=4096,
        multiple_of=64,
        description=f"The tile size of SkyReels' VAE in pixels, or 0 for no tiles. {PLANNED}",
    )

    @property
    def added_kernel(self) -> str | None:
        """`attention`, if another package adds it."""
        return None if self.attention in BUILT_IN_KERNELS else self.attention

    @property
    def dense_kernel(self) -> str:
        """The choice of a kernel for ordinary attention, on which an added one may build."""
        return "auto" if self.added_kernel else self.attention

    @property
    def lossy_options(self) -> dict[str, bool | str | None]:
        """The options that change the video beyond the dtype's rounding."""
        sage = self.attention in ("fastest", "sage")
        return {"fp8": self.fp8, "sage": sage, "added_kernel": self.added_kernel}

    @property
    def exact(self) -> Self:
        attention = "auto" if self.lossy_options["sage"] else self.dense_kernel
        return self.model_copy(update={"fp8": False, "attention": attention})

    @model_validator(mode="after")
    def _fp8_stays_on_the_device(self) -> Self:
        if self.fp8 and self.offload_weights:
            raise ValueError("fp8 weights cannot be offloaded; leave out one of the two")
        return self


class Settings(WithEffects, ABC):
    if TYPE_CHECKING:
        sampler: Any

    model: str
    policy: Annotated[str, Affects.NOTHING]
    prompt: Prompt
    prompt_at: list[TimedPrompt] = Field(default=[])  # sorted by time
    negative: str = Field(max_length=MAX_PROMPT)
    seed: int = Field(default=0, ge=0, lt=SEEDS)
    frames: int = Field(ge=1, le=MAX_FRAMES)
    width: int = Field(ge=16, le=MAX_SIDE)
    height: int = Field(ge=16, le=MAX_SIDE)
    fps: float = Field(ge=1, le=MAX_FPS)
    steps: int = Field(ge=1, le=1000)
    guidance: float = Field(ge=0, le=100)
    speedup: float | None = Field(default=None, ge=1, le=1000)
    max_memory: Annotated[float | None, Affects.NOTHING] = Field(
        default=None, gt=0, le=100_000
    )  # GB
    lossless: Annotated[bool, Affects.FILE] = False
    # The file's size and rate, if not the model's or those of a kept clip.
    output_size: Annotated[str | None, Affects.FILE] = None
    output_fps: Annotated[float | None, Affects.FILE] = Field(default=None, ge=1, le=MAX_FPS)
    # How much of the sampled video the file shows, if it was cut or stopped. This may reach past
    # `frames`, to the end of the last chunk.
    shown_frames: Annotated[int | None, Affects.FILE] = Field(default=None, ge=1, le=MAX_FRAMES)
    image: Annotated[str | None, Affects.INPUT] = None
    end_image: Annotated[str | None, Affects.INPUT] = None
    video: Annotated[str | None, Affects.INPUT] = None
    clip_matrix: Literal["bt601", "bt709"] = "bt601"  # for a clip that does not name its own
    keep_clip: Annotated[bool, Affects.FILE] = False
    # None puts only the record's name into the video.
    metadata: Annotated[bool | None, Affects.FILE] = None
    checkpoint: Annotated[str | None, Affects.WEIGHTS] = None
    text_encoder: Annotated[str | None, Affects.WEIGHTS] = None
    vae: Annotated[str | None, Affects.WEIGHTS] = None
    lora: Annotated[list[Lora], Affects.WEIGHTS] = Field(default=[])
    # The first frames come from the latents of the last of the earlier runs, oldest first.
    reused_frames: int = Field(default=0, ge=0)
    earlier_runs: Annotated[list[EarlierRun], Affects.NOTHING] = Field(
        default=[], max_length=MAX_RUNS
    )
    # In a draft, the options that its final video has in place of the draft's policy.
    draft_of: Annotated[dict[str, Any] | None, Affects.NOTHING] = None
    defaults: Annotated[Defaults, Affects.NOTHING] = Field(default="current", exclude=True)
    cache: SerializeAsAny[CacheSettings]
    kv: KVSettings = Field(default_factory=KVSettings)
    engine: Annotated[EngineSettings, Affects.NOTHING] = Field(default_factory=EngineSettings)

    @property
    def length(self) -> int:
        """The model's frames that the video shows."""
        return self.shown_frames or self.frames

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of tokens in a frame."""
        return self.height // (SPACE_STRIDE * PATCH), self.width // (SPACE_STRIDE * PATCH)

    @property
    def frame_tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def branches(self) -> int:
        """The CFG branches that have keys and values of their own."""
        return 1

    @property
    def prompts(self) -> dict[str, str]:
        """The prompt of each span of time, keyed by its name in messages."""
        later = {f"prompt at {span.seconds!r} s": span.prompt for span in self.prompt_at}
        return {"prompt": self.prompt} | later

    def reads_cached_keys(self, chunks: int) -> bool:
        """Return whether a window needs a KV cache. Only token steps reread a lone chunk's keys."""
        return chunks > 1 or self.cache.takes_token_steps(self.steps)

    def deciding_frame(self, frames: range) -> float:
        """Return the place in a chunk's frames whose prompt the whole chunk reads."""
        return (frames.start + frames.stop) / 2

    def span_of(self, frames: range) -> int:
        """Return the index of the prompt that a chunk reads."""
        time = self.deciding_frame(frames) / self.fps
        return bisect_right(self.prompt_at, time, key=lambda span: span.seconds)

    @property
    @abstractmethod
    def clip_frames(self) -> int:
        """The number of frames that the model reads from the end of an input clip."""

    def changed(self, key: str, value: Any) -> Self:
        """Return a copy with a new value under a dotted key, without validating it again."""
        section, _, name = key.rpartition(".")
        if section:
            name, value = section, getattr(self, section).model_copy(update={name: value})
        return self.model_copy(update={name: value})

    @field_validator("width", "height")
    @classmethod
    def _holds_whole_tokens(cls, size: int) -> int:
        if size % 16:
            below = size - size % 16
            raise ValueError(f"it must be a multiple of 16, such as {below} or {below + 16}")
        return size

    @field_validator("fps", "output_fps")
    @classmethod
    def _whole_if_possible(cls, fps: float | None) -> float | None:
        return int(fps) if fps and fps.is_integer() else fps

    @field_validator("output_size", mode="before")
    @classmethod
    def _is_a_playable_size(cls, size: Any) -> str | None:
        if size is None:
            return None
        sides = parse_size("x".join(map(str, size)) if isinstance(size, tuple | list) else size)
        if not sides or not all(16 <= side <= MAX_OUTPUT_SIDE and side % 2 == 0 for side in sides):
            raise ValueError(
                f"write the width and the height as in 1920x1080, each even and from 16 to "
                f"{MAX_OUTPUT_SIDE}"
            )
        return f"{sides[0]}x{sides[1]}"


INPUT_KEYS = Settings.affecting(Affects.INPUT)
FILE_KEYS = Settings.affecting(Affects.INPUT, Affects.WEIGHTS)
OUTPUT_KEYS = Settings.affecting(Affects.FILE)
