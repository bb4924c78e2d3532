"""The dimensions of MAGI's DiT, VAE and chunks, and the DiT's tensor names in checkpoints."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from flowgen.models.dit import Activations, Copies, DitShape

CHUNK = 6  # latent frames
TILE_FRAMES = 3  # latent frames that the VAE takes at a time
FREQUENCIES = 256  # the width of the sinusoidal time embedding
# The row of the null caption that enters the adaLN condition, with and without a prompt.
PROMPTED, UNPROMPTED = -2, -1
NULL_ROWS = 50  # of the null caption, which a pass without a prompt reads as its text
MINI_WEIGHTS = Path(__file__).parents[2] / "weights" / "magi-mini"
SCALE_FRAME = (256, 256)

# Our module names and the checkpoint's, outside the layers and within one.
_OUTER = {
    "patches": "x_embedder",
    "time": "t_embedder.mlp",
    "null_caption": "y_embedder.null_caption_embedding",
    "text_projection": "y_embedder.y_proj_xattn.0",
    "text_condition": "y_embedder.y_proj_adaln.0",
    "bands": "rope.bands",
    "blocks": "videodit_blocks.layers",
    "final_norm": "videodit_blocks.final_layernorm",
    "head": "final_linear.linear",
}
_LAYER = {
    "gates": "ada_modulate_layer.proj.0",
    "attention_norm": "self_attention.linear_qkv.layer_norm",
    "q": "self_attention.linear_qkv.q",
    "k": "self_attention.linear_qkv.k",
    "v": "self_attention.linear_qkv.v",
    "text_q": "self_attention.linear_qkv.qx",
    "text_kv": "self_attention.linear_kv_xattn",
    "q_norm": "self_attention.q_layernorm",
    "k_norm": "self_attention.k_layernorm",
    "text_q_norm": "self_attention.q_layernorm_xattn",
    "text_k_norm": "self_attention.k_layernorm_xattn",
    "out": "self_attention.linear_proj",
    "attention_post_norm": "self_attn_post_norm",
    "mlp_norm": "mlp.layer_norm",
    "fc1": "mlp.linear_fc1",
    "fc2": "mlp.linear_fc2",
    "mlp_post_norm": "mlp_post_norm",
}


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    layers: int
    dim: int
    ffn_dim: int
    heads: int
    kv_heads: int
    cond_dim: int
    text_dim: int
    text_len: int = 800
    gated: bool = False
    channels: int = 16  # 32 where the network takes the latents twice over
    rescale: float = 1  # multiplies the input latents, and divides the velocity
    eps: float = 1e-6

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads

    @property
    def kv_dim(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def token_weights(self) -> int:
        """Return how many of one layer's matrix weights are applied to every token."""
        return self.dim * (4 * self.dim + 2 * self.kv_dim + (2 + self.gated) * self.ffn_dim)

    @property
    def shape(self) -> DitShape:
        hidden = (4 if self.gated else 2) * self.ffn_dim
        return DitShape(
            layers=self.layers,
            dim=self.dim,
            kv_dim=self.kv_dim,
            layer_weights=self.token_weights + 2 * self.dim * (self.kv_dim + self.cond_dim),
            token_weights=self.token_weights,
            weights_before_text=2 * self.dim * (self.dim + self.kv_dim),
            plain_bytes=166,
            fused_values=28,
            launches=50,
            activations=Activations(
                attention=Copies(4.5, 4),
                dequantising=Copies(1, 4, seen=1.3),
                feed_forward=Copies(1, 4),
                hidden=hidden,
                fused_hidden=hidden,
            ),
        )

    @property
    def parameters(self) -> int:
        dim, cond, text = self.dim, self.cond_dim, self.text_dim
        layer = self.shape.layer_weights + 10 * dim + 8 * self.head_dim
        condition = cond * (FREQUENCIES + cond + text + 3) + text * (self.text_len + dim)
        ends = dim * (8 * self.channels + 3) + self.head_dim // 8
        return self.layers * layer + condition + ends


SMALL = TransformerConfig(
    layers=34, dim=3072, ffn_dim=12288, heads=24, kv_heads=8, cond_dim=768, text_dim=4096
)
LARGE = replace(
    SMALL,
    layers=48,
    dim=6144,
    ffn_dim=16384,
    heads=48,
    cond_dim=1536,
    gated=True,
    channels=32,
    rescale=0.1,
)
MINI = TransformerConfig(
    layers=5, dim=128, ffn_dim=384, heads=4, kv_heads=2, cond_dim=32, text_dim=64
)
# For `bench --scale`: an eighth of SMALL's width and tokens keeps attention's share of the FLOPs.
SCALE = TransformerConfig(
    layers=2, dim=384, ffn_dim=1536, heads=3, kv_heads=1, cond_dim=96, text_dim=256
)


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
        """Return the frames, rows and columns of the position embedding."""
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


# The published VAE's dimensions, so that a forecast can come before the download.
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


def stored_name(name: str) -> str:
    first, *rest = name.split(".")
    if first == "blocks":
        rest[1] = _LAYER[rest[1]]
    return ".".join([_OUTER[first], *rest])
