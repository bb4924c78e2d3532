"""What a cache policy and a model say to each other.

A policy decides and never computes. It sees step numbers and a `Probe`, and knows nothing else of
the model. This package imports no torch, so that settings are checked before it loads.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, Protocol, TypeAlias

from pydantic import Field

from flowgen.resume.stateful import Stateful
from flowgen.settings.section import Section

if TYPE_CHECKING:
    from torch import Tensor

# Compute the whole chunk, reuse it, or compute the tokens with these indices.
Selection: TypeAlias = "bool | Tensor"
# A selection for each (chunk, branch). Branch 0 has the prompt.
Decisions: TypeAlias = dict[tuple[int, int], Selection]


@dataclass(frozen=True)
class Iteration:
    """One turn of the sampling loop."""

    index: int
    count: int  # iterations in the window
    steps: dict[int, int]  # the step that each active chunk takes, oldest chunk first
    last_step: int
    branches: int
    threshold: float | None = None  # replaces the settings' one, while a run is steered to a cost

    def pairs(self) -> Iterator[tuple[int, int]]:
        return ((chunk, branch) for chunk in self.steps for branch in range(self.branches))


class Probe(Protocol):
    """A model's signals as they stand at the start of an iteration."""

    def change(self, chunk: int | None) -> float:
        """`mean|now - before| / mean|before|` of a chunk's signal, or of the whole window's."""

    def motion(self, chunk: int, branch: int) -> "Tensor":
        """How much each token moves, `[frames, tokens of a frame]`, scaled to 0..1 per frame."""


class Policy(Protocol):
    """The state of one window's decisions. It is `Stateful`, so that a run can be resumed."""

    def decide(self, iteration: Iteration, probe: Probe) -> Decisions: ...


class PolicySettings(Section, ABC):
    """The `cache.` settings that every policy has."""

    # Whether chunks of one iteration may get different decisions.
    per_chunk: ClassVar[bool] = False
    # Whether a `Trajectory` predicts the skipped steps. They then need no residual and no keys.
    predicts: ClassVar[bool] = False

    method: str
    finished_kv: Literal["exact", "clean", "last_step"] = "exact"
    # The second evaluation of a nearly clean chunk, in a sampler that has one.
    nearly_clean: Literal["keep", "drop"] = "keep"

    @abstractmethod
    def start(self) -> Policy: ...

    @property
    def reuses(self) -> bool:
        return False

    @property
    def signal_source(self) -> str | None:
        """What `Probe.change` must measure, if the policy calls it."""
        return None

    @property
    def repeats(self) -> str | None:
        """What a reused step must repeat, if there are any."""
        return None

    @property
    def motion_map(self) -> str | None:
        """What `Probe.motion` must be taken from, if the policy calls it."""
        return None

    def check_changes(self, changes: Sequence[float]) -> list[str]:
        """Warnings about the values that `Probe.change` is going to give."""
        return []


class ReuseSettings(PolicySettings):
    """The settings of a policy that reuses a result until enough change has accumulated."""

    threshold: float = Field(ge=0)
    signal: Literal["modulation", "embedding", "latent"] = "modulation"
    residual: Literal["hidden", "increment", "velocity"] = "hidden"  # what a reused step repeats
    # Rescales the change, highest power first.
    polynomial: list[float] | None = Field(default=None, min_length=1, max_length=16)
    warmup_steps: int = Field(default=5, ge=1)
    force_last: bool = False

    @property
    def reuses(self) -> bool:
        """A threshold of 0 turns reuse off, even where the distance is negative."""
        return self.threshold > 0

    @property
    def signal_source(self) -> str | None:
        return self.signal if self.reuses else None

    @property
    def repeats(self) -> str | None:
        return self.residual if self.reuses else None

    def forces(self, step: int, last_step: int) -> bool:
        last = self.force_last and step == last_step
        return not self.reuses or step < self.warmup_steps or last

    def threshold_at(self, iteration: Iteration) -> float:
        return self.threshold if iteration.threshold is None else iteration.threshold

    def distance(self, change: float) -> float:
        """Never clamped: the published thresholds were tuned with the negative values in."""
        if self.polynomial is None:
            return change
        distance = 0.0
        for coefficient in self.polynomial:
            distance = distance * change + coefficient
        return distance

    def check_changes(self, changes: Sequence[float]) -> list[str]:
        # Past its upper root a fitted quartic is negative and falling, which stalls all computing.
        beyond = [c for c in changes if self.distance(1.001 * c) < self.distance(c) < 0]
        if not beyond:
            return []
        return [
            f"In {len(beyond)} of {len(changes)} planned decisions the signal (up to "
            f"{max(beyond):.3f}) is past the range that cache.polynomial was fitted on, so steps "
            "are reused where the model changes most. Use more steps, the preset's own shift, or "
            "--policy none."
        ]


class Accumulator(Stateful):
    """The rule that all three published caches share."""

    saved = ("total",)

    def __init__(self, settings: ReuseSettings) -> None:
        self.settings = settings
        self.total = 0.0

    def computes(self, forced: bool, iteration: Iteration, probe: Probe, chunk: int | None) -> bool:
        if not forced:
            self.total += self.settings.distance(probe.change(chunk))
            if self.total < self.settings.threshold_at(iteration):
                return False
        self.total = 0.0
        return True
