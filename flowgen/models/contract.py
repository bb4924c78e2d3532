"""What the rest of flowgen needs from a model.

A `Card` describes one and answers every question that comes before loading, without importing
torch. A `Model` holds weights, and nothing that belongs to a run.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from flowgen.engine.ledger import Ledger
from flowgen.settings.schema import Settings

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from flowgen.engine.run import Run

S = TypeVar("S", bound=Settings)
S_contra = TypeVar("S_contra", bound=Settings, contravariant=True)


@dataclass(frozen=True, kw_only=True)
class Forecast:
    expected: Ledger  # the best guess at this run's work
    certain: bool  # whether that is more than a guess
    no_reuse: int  # FLOPs
    paper_baseline: int
    warnings: list[str]


class Segment(NamedTuple):
    """A finished stretch of video."""

    latents: "Tensor"  # float32 [16, F, h, w], on the CPU
    frames: "Tensor"  # uint8 [T, H, W, 3] RGB, on the CPU: those not in an earlier segment


class Model(Protocol[S_contra]):
    def generate(self, settings: S_contra, run: "Run") -> Iterator[Segment]:
        """Exactly `settings.frames` frames, with their work and time recorded in `run`."""


@dataclass(frozen=True, kw_only=True)
class Card(ABC, Generic[S]):
    settings_type: ClassVar[type[Settings]]
    hub_files: ClassVar[tuple[str, ...]]  # patterns of the files to download

    name: str
    description: str
    source: str | Path  # a hub repository, or a folder inside the package
    defaults: Mapping[str, Any]  # of the settings

    @property
    @abstractmethod
    def parameters(self) -> int:
        """Of the transformer."""

    @property
    @abstractmethod
    def head_dim(self) -> int: ...

    @property
    @abstractmethod
    def presets(self) -> str:
        """The folder of presets that suits the transformer."""

    @abstractmethod
    def with_weights(self, folder: Path) -> Self:
        """This card with its dimensions read from a checkpoint. Reads headers only."""

    @abstractmethod
    def check(self, settings: S) -> list[str]:
        """Refuse settings that cannot work together, and return warnings about the rest."""

    @abstractmethod
    def kv_values(self, settings: S) -> int:
        """How many numbers the KV store holds at its largest."""

    @abstractmethod
    def forecast(self, settings: S, dtype: "torch.dtype") -> Forecast:
        """Works without weights, and knows more with them."""

    @abstractmethod
    def load(self, device: "torch.device", dtype: "torch.dtype") -> Model[S]: ...
