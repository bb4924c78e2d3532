"""What the rest of flowgen needs from a model.

A `Card` describes one and answers every question that comes before loading, without importing
torch. A `Model` holds weights, and nothing that belongs to a run.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from flowgen.engine.ledger import Ledger
from flowgen.engine.memory import Footprint, Savings
from flowgen.settings.schema import Settings

if TYPE_CHECKING:
    import torch
    from numpy import ndarray
    from torch import Tensor

    from flowgen.cache.budget import Budget
    from flowgen.engine.run import Run
    from flowgen.models.text_encoder import TextEncoder

S = TypeVar("S", bound=Settings)
S_contra = TypeVar("S_contra", bound=Settings, contravariant=True)


@dataclass(frozen=True, kw_only=True)
class Forecast:
    expected: Ledger  # the best guess at this run's work
    certain: bool  # whether that is more than a guess
    no_reuse: int  # FLOPs
    paper_baseline: int
    warnings: list[str]
    budget: "Budget | None" = None  # under --speedup


class Given(NamedTuple):
    """A run's inputs, each as uint8 `[T, H, W, 3]` at the video's size and frame rate."""

    image: "ndarray | None" = None
    end_image: "ndarray | None" = None
    video: "ndarray | None" = None  # its last `settings.clip_frames` frames


NOTHING = Given()


class Need(NamedTuple):
    """A value that one setting must take because of another. It follows unless the user set it."""

    key: str  # dotted, as for `--set`
    value: Any
    cause: str
    quiet: bool = False  # the documented meaning of `cause`, which needs no warning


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


class Model(Protocol[S_contra]):
    @property
    def blocks(self) -> "torch.nn.Module":
        """The transformer's layers."""

    @property
    def text_encoder(self) -> "TextEncoder": ...

    def generate(self, settings: S_contra, run: "Run", given: Given = NOTHING) -> Iterator[Segment]:
        """Exactly `settings.frames` frames, with their work and time recorded in `run`."""


class Peer(Protocol):
    def sample(self, goes_on: Callable[[float], bool]) -> "Tensor":
        """The latents. `goes_on` is told the share that is done after each iteration."""


@dataclass(frozen=True, kw_only=True)
class Card(ABC, Generic[S]):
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
    @abstractmethod
    def presets(self) -> str:
        """The folder of presets that suits the transformer."""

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
    def needs(self, settings: S, chosen: Set[str], clip_length: int | None) -> Iterator[Need]:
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
    def footprint(self, settings: S, itemsize: int, savings: Savings, on_cpu: bool) -> Footprint:
        """The rest of its memory. Of the savings, offloading is left to the planner."""

    @abstractmethod
    def lighter(self, settings: S) -> Iterator[tuple[str, S]]:
        """Options of its own that need less memory, the mildest first, with their settings."""

    @abstractmethod
    def chunk_frames(self, settings: S) -> list[range]:
        """The video's frames that each sampled chunk stands for."""

    @abstractmethod
    def forecast(self, settings: S, dtype: "torch.dtype") -> Forecast:
        """Works without weights, and knows more with them."""

    @abstractmethod
    def load(self, device: "torch.device", dtype: "torch.dtype", offloaded: int = 0) -> Model[S]:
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
