"""The config of a Wan 2.1 VAE, with diffusers' keys and the published model's values."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from flowgen.models.geometry import LATENT_CHANNELS

Statistics = Annotated[
    tuple[float, ...], Field(min_length=LATENT_CHANNELS, max_length=LATENT_CHANNELS)
]

# Inputs of the model that the original layout does not store. Source: the defaults of
# AutoencoderKLWan in diffusers 0.43.
# fmt: off
MEAN = (
    -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
    0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
)
DEVIATION = (
    2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
    3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160,
)
# fmt: on


class VaeConfig(BaseModel):
    model_config = ConfigDict(defer_build=True)

    base_dim: PositiveInt = 96
    decoder_base_dim: PositiveInt | None = None
    dim_mult: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (1, 2, 4, 4)
    num_res_blocks: int = Field(default=2, ge=0, le=100)
    latents_mean: Statistics = MEAN
    latents_std: Statistics = DEVIATION
    # Other values belong to later models, which compress more or have other layers.
    temperal_downsample: tuple[Literal[False], Literal[True], Literal[True]] = (False, True, True)
    patch_size: None = None
    is_residual: Literal[False] = False
    attn_scales: tuple[()] = ()

    @property
    def width(self) -> int:
        """The decoder's channels at the picture's own size."""
        return self.decoder_base_dim or self.base_dim

    @property
    def blocks(self) -> int:
        """At each of the decoder's sizes."""
        return self.num_res_blocks + 1
