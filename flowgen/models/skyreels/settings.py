"""SkyReels' `sampler.` settings. The keys are upstream's; the defaults are the papers' scenario."""

from typing import Literal

from pydantic import Field, field_validator

from flowgen.models.geometry import TIME_STRIDE
from flowgen.settings.schema import Settings
from flowgen.settings.section import Section

MAX_WINDOW = 4093  # frames; upstream's rotary table ends at 1024 latent frames


class SamplerSettings(Section):
    attention: Literal["block_causal", "full"] = "block_causal"
    causal_block_size: int = Field(default=5, ge=1, le=1024)  # latent frames in a chunk
    ar_step: int = Field(default=5, ge=0, le=1000)  # steps by which a chunk trails the one before
    base_num_frames: int = Field(default=97, ge=1, le=MAX_WINDOW)  # frames in a window
    overlap_history: int = Field(default=17, ge=1, le=MAX_WINDOW)  # frames that windows share
    addnoise_condition: int = Field(default=20, ge=0, le=999)  # the prefix's noise, in thousandths
    shift: float = Field(default=8, ge=0.1, le=100)

    @field_validator("base_num_frames", "overlap_history")
    @classmethod
    def _holds_whole_latent_frames(cls, frames: int) -> int:
        if extra := (frames - 1) % TIME_STRIDE:
            below = frames - extra
            raise ValueError(f"it must be 4k + 1, such as {below} or {below + TIME_STRIDE}")
        return frames


class SkyReelsSettings(Settings):
    sampler: SamplerSettings = Field(default_factory=SamplerSettings)

    @property
    def branches(self) -> int:
        return 2 if self.guidance > 1 else 1

    @property
    def causal(self) -> bool:
        return self.sampler.attention == "block_causal"

    @property
    def clip_frames(self) -> int:
        return self.sampler.overlap_history

    @property
    def texts(self) -> dict[str, str]:
        """What each branch reads at first, and then the later prompts."""
        both = [("prompt", self.prompt), ("negative prompt", self.negative)]
        return dict(both[: self.branches]) | self.prompts
