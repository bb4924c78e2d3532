"""The transformer's dimensions, and the fixed geometry of MAGI's chunks."""

from dataclasses import dataclass, replace
from pathlib import Path

CHUNK = 6  # latent frames
TILE_FRAMES = 3  # latent frames that the VAE takes at a time
FREQUENCIES = 256  # values in a time's sinusoid
# Rows of the null caption that stand in the condition vector, with and without a prompt.
PROMPTED, UNPROMPTED = -2, -1
NULL_ROWS = 50  # of the null caption, which a pass without a prompt reads as its text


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
    rescale: float = 1  # of the latents on the way in
    eps: float = 1e-6

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads

    @property
    def kv_dim(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def token_weights(self) -> int:
        """The entries of one layer's matrices that every token meets."""
        return self.dim * (4 * self.dim + 2 * self.kv_dim + (2 + self.gated) * self.ffn_dim)

    @property
    def parameters(self) -> int:
        dim, cond, text = self.dim, self.cond_dim, self.text_dim
        layer = self.token_weights + 2 * dim * (self.kv_dim + cond + 5) + 8 * self.head_dim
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
MINI_WEIGHTS = Path(__file__).parents[2] / "weights" / "magi-mini"
# An eighth of SMALL's width, on an eighth of its tokens, keeps its ratio of attention to the rest.
SCALE = TransformerConfig(
    layers=2, dim=384, ffn_dim=1536, heads=3, kv_heads=1, cond_dim=96, text_dim=256
)
SCALE_FRAME = (256, 256)
