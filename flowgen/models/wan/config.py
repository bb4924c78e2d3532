"""The dimensions of the Wan DiT and VAE, and the geometry of the VAE's tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, product
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from flowgen.config.schema import LATENT_CHANNELS, PATCH, PATCH_VALUES, TIME_STRIDE
from flowgen.models.dit import Activations, Copies, DitShape

MINI_WEIGHTS = Path(__file__).parents[2] / "weights" / "skyreels-mini"
SCALE_FRAME = (320, 272)
EMBEDDED_TOKENIZER = "spiece_model"  # ComfyUI's tensor with the bytes of a SentencePiece model

Statistics = Annotated[
    tuple[float, ...], Field(min_length=LATENT_CHANNELS, max_length=LATENT_CHANNELS)
]

# The latents' statistics, which the original layout does not store. Source: the defaults of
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


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    dim: int
    heads: int
    ffn_dim: int
    layers: int
    freq_dim: int
    text_dim: int
    text_len: int
    fps_branch: bool
    eps: float

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads

    @property
    def shape(self) -> DitShape:
        return DitShape(
            layers=self.layers,
            dim=self.dim,
            kv_dim=self.dim,
            layer_weights=self.dim * (8 * self.dim + 2 * self.ffn_dim),
            token_weights=self.dim * (6 * self.dim + 2 * self.ffn_dim),
            weights_before_text=5 * self.dim**2,
            plain_bytes=130,
            fused_values=25,
            launches=42,
            activations=Activations(
                attention=Copies(4, 4),
                dequantising=Copies(1, 6, seen=1),
                feed_forward=Copies(1, 3),
                hidden=2 * self.ffn_dim,
                fused_hidden=self.ffn_dim,
            ),
        )

    @property
    def parameters(self) -> int:
        dim = self.dim
        layer = self.shape.layer_weights + 21 * dim + self.ffn_dim
        time = dim * (self.freq_dim + 7 * dim + 8)
        fps = dim * (7 * dim + 9) if self.fps_branch else 0
        text = dim * (self.text_dim + dim + 2)
        ends = dim * (2 * PATCH_VALUES + 3) + PATCH_VALUES
        return self.layers * layer + time + fps + text + ends

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return each tensor's shape by its original name, so that LoRAs are checked early."""
        dim, attentions = self.dim, ("self_attn", "cross_attn")
        square: tuple[int, ...] = (dim, dim)
        block = {f"{attention}.{name}": square for attention in attentions for name in "qkvo"}
        block |= {"ffn.0": (self.ffn_dim, dim), "ffn.2": (dim, self.ffn_dim), "norm3": (dim,)}
        layers = {f"blocks.{n}.{k}": v for n in range(self.layers) for k, v in block.items()}
        layers |= {"text_embedding.0": (dim, self.text_dim), "text_embedding.2": square}
        layers |= {"time_embedding.0": (dim, self.freq_dim), "time_embedding.2": square}
        layers |= {"time_projection.1": (6 * dim, dim), "head.head": (PATCH_VALUES, dim)}
        layers["patch_embedding"] = (dim, LATENT_CHANNELS, 1, PATCH, PATCH)
        shapes: dict[str, tuple[int, ...]] = {"head.modulation": (1, 2, dim)}
        if self.fps_branch:
            layers |= {"fps_projection.0": square, "fps_projection.2": (6 * dim, dim)}
            shapes["fps_embedding.weight"] = (2, dim)
        for name, shape in layers.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        for n in range(self.layers):
            shapes |= {f"blocks.{n}.{a}.norm_{x}.weight": (dim,) for a in attentions for x in "qk"}
            shapes[f"blocks.{n}.modulation"] = (1, 6, dim)
        return shapes


def _config(
    dim: int, heads: int, ffn_dim: int, layers: int, text_dim: int, fps_branch: bool
) -> TransformerConfig:
    return TransformerConfig(
        dim=dim,
        heads=heads,
        ffn_dim=ffn_dim,
        layers=layers,
        freq_dim=256,
        text_dim=text_dim,
        text_len=512,
        fps_branch=fps_branch,
        eps=1e-6,
    )


SMALL = _config(dim=1536, heads=12, ffn_dim=8960, layers=30, text_dim=4096, fps_branch=True)
PLAIN = replace(SMALL, fps_branch=False)  # Wan 2.1 1.3B itself
LARGE = _config(dim=5120, heads=40, ffn_dim=13824, layers=40, text_dim=4096, fps_branch=False)
MINI = _config(dim=128, heads=4, ffn_dim=384, layers=5, text_dim=64, fps_branch=True)
# For `bench --scale`: a sixth of SMALL's width and tokens keeps attention's share of the FLOPs.
SCALE = _config(dim=256, heads=2, ffn_dim=1536, layers=2, text_dim=256, fps_branch=True)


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
        """Return the decoder's channel count at full resolution."""
        return self.decoder_base_dim or self.base_dim

    @property
    def blocks(self) -> int:
        """Return the number of residual blocks at each of the decoder's resolutions."""
        return self.num_res_blocks + 1


def latent_frames(frames: int) -> int:
    """Return the latent frames that hold this many video frames. The first holds only one."""
    return -(-(frames - 1) // TIME_STRIDE) + 1


def pixel_frames(latents: int) -> int:
    return TIME_STRIDE * (latents - 1) + 1


class Band(NamedTuple):
    """The extent of a tile along one axis, in latent pixels."""

    start: int
    stop: int
    before: int  # the margins, whose results are thrown away
    after: int

    def read(self, scale: int = 1) -> slice:
        return slice((self.start - self.before) * scale, (self.stop + self.after) * scale)

    def kept(self, scale: int = 1) -> slice:
        """Return the part of the output for `read` that lies between the margins."""
        return slice(self.before * scale, (self.before + self.stop - self.start) * scale)

    def place(self, scale: int = 1) -> slice:
        return slice(self.start * scale, self.stop * scale)

    @property
    def size(self) -> int:
        return self.before + self.stop - self.start + self.after


def reach(blocks: int) -> int:
    """Return the decoder's receptive radius in latent pixels. The encoder's is smaller."""
    return math.ceil(2 * blocks + (2 * blocks + 1) * (1 / 2 + 1 / 4 + 1 / 8) + 1 / 8)


def tiles(rows: int, columns: int, side: int, margin: int) -> list[tuple[Band, Band]]:
    """Cut a latent frame into even tiles of at most `side` plus margins, or into one if 0."""

    def bands(length: int) -> Iterator[Band]:
        count = math.ceil(length / side) if side else 1
        for start, stop in pairwise(length * n // count for n in range(count + 1)):
            yield Band(start, stop, min(margin, start), min(margin, length - stop))

    return list(product(bands(rows), bands(columns)))
