"""The transformer's dimensions."""

from dataclasses import dataclass
from pathlib import Path

from flowgen.models.geometry import PATCH_VALUES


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
    def parameters(self) -> int:
        dim = self.dim
        layer = 8 * dim * dim + 2 * dim * self.ffn_dim + 21 * dim + self.ffn_dim
        time = dim * (self.freq_dim + 7 * dim + 8)
        fps = dim * (7 * dim + 9) if self.fps_branch else 0
        text = dim * (self.text_dim + dim + 2)
        ends = dim * (2 * PATCH_VALUES + 3) + PATCH_VALUES
        return self.layers * layer + time + fps + text + ends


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
LARGE = _config(dim=5120, heads=40, ffn_dim=13824, layers=40, text_dim=4096, fps_branch=False)
MINI = _config(dim=128, heads=4, ffn_dim=384, layers=5, text_dim=64, fps_branch=True)
MINI_WEIGHTS = Path(__file__).parents[2] / "weights" / "skyreels-mini"
# A sixth of SMALL's width, on a sixth of its tokens, keeps its ratio of attention to the rest.
SCALE = _config(dim=256, heads=2, ffn_dim=1536, layers=2, text_dim=256, fps_branch=True)
SCALE_FRAME = (320, 272)
