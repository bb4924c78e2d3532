"""The reference's config JSON: what flowgen reads of it, and the values that it cannot follow."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from flowgen.models.magi.settings import SamplerSettings

SCALE_FACTOR = 0.18215  # of the published VAE's latents


class _Part(BaseModel):
    model_config = ConfigDict(defer_build=True)  # few runs read one


class _Network(_Part):
    """The tensors give the dimensions."""

    x_rescale_factor: PositiveFloat = 1
    layernorm_epsilon: PositiveFloat = 1e-6
    apply_layernorm_1p: Literal[True]


class _Runtime(_Part):
    model_config = ConfigDict(extra="allow")

    load: str
    t5_pretrained: str
    vae_pretrained: str
    scale_factor: PositiveFloat = SCALE_FACTOR
    cfg_number: Literal[1, 3]
    chunk_width: Literal[6] = 6
    temporal_downsample_factor: Literal[4] = 4


class _Engine(_Part):
    distill: bool = False
    fp8_quant: bool = False
    distill_nearly_clean_chunk_threshold: float = 0.3
    shortcut_mode: str = "8,16,16"


class ReferenceConfig(_Part):
    network: _Network = Field(alias="model_config")
    runtime: _Runtime = Field(alias="runtime_config")
    engine: _Engine = Field(alias="engine_config")

    def defaults(self) -> dict[str, Any]:
        """Its settings under flowgen's names. The seed is not taken."""
        stored = self.runtime.model_extra or {}
        names = {
            "num_frames": "frames",
            "video_size_w": "width",
            "video_size_h": "height",
            "num_steps": "steps",
            "fps": "fps",
        }
        sampler = {key: stored[key] for key in SamplerSettings.model_fields if key in stored}
        sampler["nearly_clean_threshold"] = self.engine.distill_nearly_clean_chunk_threshold
        sampler["shortcut_mode"] = self.engine.shortcut_mode or "8,16,16"
        return {names[key]: stored[key] for key in names if key in stored} | {"sampler": sampler}
