"""The `ddconfig` of a MAGI VAE, with the switches set as the published one has them."""

from typing import Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator


class VaeConfig(BaseModel):
    embed_dim: PositiveInt
    depth: PositiveInt
    num_heads: PositiveInt
    mlp_ratio: PositiveFloat = 4
    patch_size: PositiveInt
    patch_length: Literal[4]
    video_size: PositiveInt
    video_length: PositiveInt
    in_chans: Literal[3] = 3
    z_chans: Literal[16]
    double_z: Literal[True] = True
    ln_in_attn: Literal[True]
    qkv_bias: Literal[True]
    conv_last_layer: Literal[True]
    with_cls_token: Literal[True] = True
    norm_code: Literal[False] = False
    use_rope: Literal[False] = False
    use_final_proj: Literal[False] = False
    attention: bool = True  # our own switch; magi-mini codes each patch by itself

    @property
    def patch(self) -> tuple[int, int, int]:
        return self.patch_length, self.patch_size, self.patch_size

    @property
    def grid(self) -> tuple[int, int, int]:
        """Of the position embedding."""
        side = self.video_size // self.patch_size
        return self.video_length // self.patch_length, side, side

    @model_validator(mode="after")
    def _splits_evenly(self) -> Self:
        pixels = self.patch_length * self.patch_size**2
        if self.embed_dim % self.num_heads or self.embed_dim % pixels:
            raise ValueError(f"embed_dim must be a multiple of num_heads and of {pixels}")
        return self


class VaeFile(BaseModel):
    ddconfig: VaeConfig


# For a forecast before the download.
PUBLISHED_VAE = VaeConfig(
    embed_dim=1024,
    depth=24,
    num_heads=16,
    patch_size=8,
    patch_length=4,
    video_size=256,
    video_length=16,
    z_chans=16,
    ln_in_attn=True,
    qkv_bias=True,
    conv_last_layer=True,
)
