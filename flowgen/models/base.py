"""What the engine needs from a model, and the registry of models.

A `ModelSpec` answers every question that comes before loading, without importing torch. Its
`VideoPlan` counts a video's cost, and has a `ChunkScheduler` for each window. A `Model` holds the
weights and nothing that belongs to a run. For each video it begins a `Generation`, which has a
`ModelRunner` for each window and decodes the result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar, cast

from flowgen.attention.layout import CacheShape
from flowgen.caching.costs import Iteration, IterationCost
from flowgen.caching.policy import POLICIES, Decisions
from flowgen.config.presets import BASE, Preset, find_preset
from flowgen.config.resolve import Constraint, Options, resolve
from flowgen.config.schema import Settings
from flowgen.errors import InputError, did_you_mean
from flowgen.io.inputs import NO_INPUTS, InputFrames, Inputs
from flowgen.registry import Registry
from flowgen.state import Stateful

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from flowgen.attention.cached import CachedAttention
    from flowgen.caching.predictors import Solver
    from flowgen.models.text_encoder import TextEncoder
    from flowgen.optim.compiling import Execution

FP8_ROUNDING = 4  # times the feed-forward's memory, since torchao rounds through float32 copies

S = TypeVar("S", bound=Settings)


class MemorySavings(NamedTuple):
    """Only `kv_bits` changes the result beyond float rounding."""

    ffn_slices: int = 1
    offload_kv: int = 0  # layers
    offload_weights: int = 0
    decode_tile: int = 0
    kv_bits: int | None = None


class Footprint(NamedTuple):
    """A model's bytes, apart from its keys and values."""

    layer: int  # the weights of one
    fixed: int  # all other weights, the VAE's included
    stages: dict[str, int]  # the most that `text`, `denoise` and `decode` take on top
    keeps_kv: bool  # whether the store lives on while frames are decoded
    host: int
    latents: int  # of the whole video
    snapshot: int = 0  # saved state, besides keys and values
    saved_kv: float = 0  # the share of the store that is saved with it


def text_encoder_bytes(width: int, prompts: int, rows: int, itemsize: int) -> int:
    """One block of a T5 of the XXL's proportions, and a group of prompts in it."""
    return round(11.5 * width**2 + min(prompts, 8) * rows * width * (12 + rows / 16)) * itemsize


def trimmed(generated: int, wanted: int) -> str:
    """The warning for a length that the model cannot make exactly."""
    return (
        f"Generating {generated} frames, the next length made of whole chunks, and keeping the "
        f"first {wanted}."
    )


class Segment(NamedTuple):
    """A finished stretch of video."""

    latents: "Tensor"  # float32 [16, F, h, w], on the CPU; they may come before their frames
    frames: "Tensor"  # uint8 [T, H, W, 3] RGB, on the CPU: those not in an earlier segment
    window: int  # the latents of one window are saved as one tensor
    places: list[tuple[int, int]]  # for each frame, its chunk and its latent frame in that chunk


class Dimensions(Protocol):
    @property
    def parameters(self) -> int: ...

    @property
    def head_dim(self) -> int: ...

    @property
    def layers(self) -> int: ...


class ChunkScheduler(Stateful, ABC):
    """Says which chunks of one window are active when, and which passes a decision needs.

    A pass is one chunk, or some of its tokens, through the layers. Each model has its own type
    for it, which only its plan and its runner read. A scheduler does no arithmetic on tensors, so
    a forecast and a real run get the same passes.
    """

    iterations: int
    chunk_frames: int  # latent frames
    sigmas: Sequence[float]  # the noise level before each step, and after the last
    outputs: int = 1  # how many times the runner has finished latents
    anchors: Container[int] = ()  # iterations, besides the first, that `auto` must compute
    independent: bool = True  # whether the oldest chunks can compute without the others

    @abstractmethod
    def iteration(self, index: int) -> Iteration:
        """Return the active chunks of an iteration, and the step that each takes."""

    @abstractmethod
    def passes(self, iteration: Iteration, decisions: Decisions) -> list[Any]:
        """Return the passes for the decisions. It is called once for each iteration, in order."""


@dataclass(frozen=True, kw_only=True)
class VideoPlan(ABC, Generic[S]):
    """One video's windows and the FLOPs of their passes, at two FLOPs per multiply-add."""

    settings: S
    warnings: Sequence[str] = ()

    @property
    @abstractmethod
    def windows(self) -> Sequence[Hashable]:
        """A description of each window. Windows that are sampled alike have equal ones."""

    @property
    def knows_signal(self) -> bool:
        """Whether `signal` gives exactly what the run will measure."""
        return False

    @abstractmethod
    def scheduler(self, window: Any) -> ChunkScheduler:
        """Return a new scheduler for a window."""

    @abstractmethod
    def signal(self, window: Any) -> Callable[[Iteration, int | None], float]:
        """Return the best advance estimate of `Signals.change`, by iteration and chunk."""

    @abstractmethod
    def cost(self, window: Any, iteration: Iteration, passes: list[Any]) -> IterationCost:
        """Count one iteration."""

    @abstractmethod
    def setup_flops(self) -> int:
        """Count what a video computes once, such as the keys and values of its text."""

    @abstractmethod
    def paper_baseline(self) -> int:
        """Count the plain sampler as the FlowCache and MotionCache papers do."""


class ModelRunner(Stateful, ABC):
    """Executes one window's passes, and holds its latents, residuals and KV cache.

    It is also the `Signals` that the policy reads and the `ChunkStepper` that the predictor moves.
    The runner that only counts has no latents, and so leaves out the methods that are not abstract.
    """

    @abstractmethod
    def observe(self, iteration: Iteration) -> None:
        """Begin an iteration, by making its signals ready for the policy."""

    @abstractmethod
    def change(self, chunk: int | None) -> float: ...

    @abstractmethod
    def motion(self, chunk: int, branch: int) -> "Tensor": ...

    @abstractmethod
    def execute(self, iteration: Iteration, passes: list[Any]) -> None:
        """Run the passes through the transformer."""

    @abstractmethod
    def advance(self, chunk: int, step: int) -> None: ...

    def latents_of(self, chunk: int) -> "Tensor":
        raise NotImplementedError

    def set_latents(self, chunk: int, latents: "Tensor") -> None:
        raise NotImplementedError

    def velocity(self, chunk: int) -> "Tensor | None":
        raise NotImplementedError

    def solver(self, chunk: int) -> tuple["Solver", Sequence[float], Sequence[Hashable]]:
        raise NotImplementedError

    def residual(self, chunk: int) -> "Tensor":
        """Return what a skipped step of a chunk would repeat, for `calibrate` to fit."""
        raise NotImplementedError

    def finished(self, iteration: Iteration) -> "Tensor | None":
        """Return the latents `[16, F, h, w]` that the iteration has finished, if there are any."""
        raise NotImplementedError


class RunContext(Protocol):
    """What a model may use of the engine's `Run`."""

    device: "torch.device"
    noise_of: Settings | None  # a run with more steps, whose noise this one must get

    @property
    def savings(self) -> MemorySavings: ...
    @property
    def execution(self) -> "Execution": ...
    def attention(
        self, settings: Settings, shape: CacheShape, chunks: int
    ) -> "CachedAttention": ...


class Generation(Stateful, ABC):
    """One video in the making: what its windows share, and the decoding of their latents."""

    plan: VideoPlan[Any]

    @abstractmethod
    def encode_inputs(self, window: int) -> None:
        """Run the VAE's encoder on the frames that the window starts from or ends on."""

    @abstractmethod
    def runner(self, window: int, scheduler: Any) -> ModelRunner:
        """Draw a window's noise, allocate its KV cache, and return its runner."""

    @abstractmethod
    def decode(self, window: int, latents: "Tensor") -> Iterator[Segment]:
        """Yield the new frames of finished latents. It is given all of them, in order."""


class Model(Protocol):
    """A loaded model."""

    @property
    def blocks(self) -> "torch.nn.Module":
        """The transformer's layers."""

    @property
    def text_encoder(self) -> "TextEncoder": ...

    def check_text(self, settings: Any) -> list[str]:
        """Return warnings about prompts that are too long."""

    def encode_text(self, settings: Any) -> list["Tensor"]:
        """Return the text encoder's rows `[tokens, text_dim]` for each text of the video."""

    def begin(
        self, settings: Any, texts: list["Tensor"], run: RunContext, inputs: InputFrames = NO_INPUTS
    ) -> Generation:
        """Start a video."""


class Peer(Protocol):
    def sample(self, goes_on: Callable[[float], bool]) -> "Tensor":
        """The latents. `goes_on` is told the share that is done after each iteration."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ABC, Generic[S]):
    settings_type: ClassVar[type[Settings]]
    # The values that the model can give these `cache.` settings. The first is its default.
    cache_choices: ClassVar[Mapping[str, tuple[str, ...]]]
    image_frames: ClassVar[int]  # that a start image becomes
    scale_frame: ClassVar[tuple[int, int]]  # the width and height that suit its scale model

    name: str
    description: str
    source: str | Path  # a hub repository, or a folder inside the package
    revision: str | None = None  # the repository's commit to download, if not its main branch
    defaults: Mapping[str, Any]  # of the settings

    @property
    @abstractmethod
    def config(self) -> Dimensions:
        """Of the transformer."""

    @property
    def parameters(self) -> int:
        return self.config.parameters

    @property
    def head_dim(self) -> int:
        return self.config.head_dim

    @property
    def presets(self) -> str | Path:
        """The name of a file under presets/, or the path of one in that format."""
        return BASE

    def preset(self, policy: str) -> tuple[str, Preset]:
        """Return the full name and the content of the preset that `--policy` names."""
        return find_preset(self.presets, POLICIES, policy)

    def resolve(
        self, prompt: str, options: Options, inputs: Inputs | None = None
    ) -> tuple[S, list[str]]:
        """Return a run's checked settings, and warnings about them."""
        return cast(tuple[S, list[str]], resolve(self, POLICIES, prompt, options, inputs))

    @property
    @abstractmethod
    def hub_files(self) -> tuple[str, ...]:
        """Patterns of the files to download."""

    @property
    @abstractmethod
    def weight_files(self) -> list[Path]:
        """Those with tensors, once it has weights."""

    @abstractmethod
    def with_weights(self, folder: Path) -> Self:
        """This card with its dimensions read from a checkpoint. Reads headers only."""

    def completed(self) -> Self:
        """This card with weights, after fetching what the model needs beyond its checkpoint."""
        return self

    @abstractmethod
    def constraints(
        self, settings: S, chosen: Set[str], clip_length: int | None
    ) -> Iterator[Constraint]:
        """`chosen` has the keys that the user set, and `clip_length` is at the video's rate."""

    @abstractmethod
    def check(self, settings: S) -> list[str]:
        """Refuse settings that cannot work together, and return warnings about the rest."""

    @abstractmethod
    def with_steps(self, settings: S, steps: int) -> S | None:
        """The same sampler with fewer steps, or None if it cannot take that many."""

    @abstractmethod
    def kv_values(self, settings: S) -> int:
        """How many numbers the KV store holds at its largest."""

    @abstractmethod
    def footprint(
        self, settings: S, itemsize: int, savings: MemorySavings, on_cpu: bool
    ) -> Footprint:
        """The rest of its memory. Of the savings, offloading is left to the planner."""

    @abstractmethod
    def lighter(self, settings: S) -> Iterator[tuple[str, S]]:
        """Options of its own that need less memory, the mildest first, with their settings."""

    @abstractmethod
    def chunk_frames(self, settings: S) -> list[range]:
        """The video's frames that each sampled chunk stands for."""

    @abstractmethod
    def plan(self, settings: S, dtype: "torch.dtype") -> VideoPlan[S]:
        """Return a video's plan. Without weights, its text's length is an upper bound."""

    @abstractmethod
    def load(self, device: "torch.device", dtype: "torch.dtype", offloaded: int = 0) -> Model:
        """The weights of `offloaded` layers stay on the host."""

    @abstractmethod
    def write_random(
        self, folder: Path, scale: bool, device: "torch.device", dtype: "torch.dtype"
    ) -> None:
        """A checkpoint of its own shape, or of its scale model's. `device` makes the numbers."""

    def check_peer(self, settings: S) -> str | None:
        """Why diffusers cannot sample the same video, if it cannot."""
        return "it does not have this model"

    def peer(self, settings: S, device: "torch.device", dtype: "torch.dtype") -> Peer:
        """diffusers' sampler with the same weights, for settings that pass `check_peer`."""
        raise NotImplementedError


MODELS: Registry[ModelSpec[Any]] = Registry(
    "flowgen.models",
    {
        "skyreels": "flowgen.models.skyreels.spec:SKYREELS",
        "skyreels-14b": "flowgen.models.skyreels.spec:SKYREELS_14B",
        "skyreels-14b-720p": "flowgen.models.skyreels.spec:SKYREELS_14B_720P",
        "skyreels-mini": "flowgen.models.skyreels.spec:SKYREELS_MINI",
        "magi": "flowgen.models.magi.spec:MAGI",
        "magi-base": "flowgen.models.magi.spec:MAGI_BASE",
        "magi-24b": "flowgen.models.magi.spec:MAGI_24B",
        "magi-24b-base": "flowgen.models.magi.spec:MAGI_24B_BASE",
        "magi-mini": "flowgen.models.magi.spec:MAGI_MINI",
    },
)


def find_model(name: str) -> ModelSpec[Any]:
    if name not in MODELS:
        nearest = did_you_mean(name, MODELS)
        raise InputError(f"There is no model {name!r}.{nearest} The models: {', '.join(MODELS)}.")
    return replace(MODELS[name], name=name)
