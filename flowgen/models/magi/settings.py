"""MAGI's `sampler.` settings. The keys and the defaults are the reference's."""

import math
from typing import Annotated, Literal

from pydantic import Field, field_validator

from flowgen.models.geometry import TIME_STRIDE
from flowgen.settings.schema import Settings
from flowgen.settings.section import Section

Reach = Annotated[int, Field(ge=1, le=10_000)]  # the chunks that one sees, itself included
Scales = Annotated[list[Annotated[float, Field(ge=0, le=100)]], Field(min_length=1, max_length=64)]


class SamplerSettings(Section):
    window_size: int = Field(default=4, ge=1, le=64)  # chunks that are denoised at once
    # The reach of an active chunk over equal shares of its steps. Empty is unbounded.
    noise2clean_kvrange: list[Reach] = Field(default=[5, 4, 3, 2], max_length=1000)
    clean_chunk_kvrange: int = Field(default=1, ge=-1, le=10_000)  # -1 is the list's last
    clean_t: float = Field(default=0.9999, gt=0, le=1)
    prefix_frames: int = Field(default=32, ge=TIME_STRIDE, le=2400)  # of a clip's end

    # Base models. From each time on, the weights of the earlier chunks and of the prompt.
    cfg_t_range: Scales = Field(default=[0, 0.0217, 0.1, 0.3, 0.999])
    prev_chunk_scales: Scales = Field(default=[1.5, 1.5, 1.5, 1, 1])
    text_scales: Scales = Field(default=[7.5, 7.5, 7.5, 0, 0])

    # Distilled models. From the threshold on, this share of a velocity has seen earlier chunks.
    nearly_clean_threshold: float = Field(default=0.3, ge=0, le=1)
    prev_chunks_scale: float = Field(default=0.7, ge=0, le=1)
    # The step count that the model is told of, if not the true one.
    nominal_steps: int | None = Field(default=None, ge=1, le=1000)
    shortcut_mode: Literal["8,16,16", "16,16,8"] = "8,16,16"  # the uneven grid of 12 steps

    # Special tokens. The reference's launch scripts turn the first two on.
    pad_hq: bool = True
    pad_duration: bool = True
    pad_static: bool = False
    pad_dynamic: bool = False
    pad_borderness: bool = False
    pad_three_d_model: bool = False
    pad_two_d_anime: bool = False
    neg_prompt: bool = False

    @property
    def step_unit(self) -> int:
        """The step count must be a multiple of this."""
        return math.lcm(self.window_size, len(self.noise2clean_kvrange) or 1)

    @field_validator("clean_chunk_kvrange")
    @classmethod
    def _sees_itself(cls, reach: int) -> int:
        if reach == 0:
            raise ValueError("it must be 1 or more, or -1")
        return reach

    @field_validator("prefix_frames")
    @classmethod
    def _holds_whole_latent_frames(cls, frames: int) -> int:
        if extra := frames % TIME_STRIDE:
            below = frames - extra
            raise ValueError(f"it must be a multiple of 4, such as {below} or {below + 4}")
        return frames


class MagiSettings(Settings):
    width: int = Field(ge=32, le=4096)
    height: int = Field(ge=32, le=4096)
    distilled: bool = Field(exclude=True)  # the checkpoint's kind, so not reported as a choice
    sampler: SamplerSettings = Field(default_factory=SamplerSettings)

    @property
    def clip_frames(self) -> int:
        return self.sampler.prefix_frames

    @property
    def branches(self) -> int:
        """Of the KV store: a base model's pass with the prompt has keys of its own."""
        return 1 if self.distilled or not any(self.sampler.text_scales) else 2
