"""One transformer layer.

Tokens are `[B, F, S, D]`: branches, frames, tokens of a frame, channels. Norms, modulation,
rotation and residual sums are float32; projections and attention use the weights' dtype.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowgen.engine.attention import Attend
from flowgen.engine.layers import in_slices
from flowgen.models.skyreels.config import TransformerConfig
from flowgen.models.skyreels.rotary import rotate


class TextKeys(NamedTuple):
    """What one layer's cross-attention reads."""

    keys: Tensor  # [B, heads, rows, head_dim]
    values: Tensor
    bias: Tensor | None  # [1, 1, 1, rows], added to the logits


# For all frames, or for each where their prompts differ.
Text = TextKeys | list[TextKeys]


def read_text(queries: Tensor, text: Text, keep: slice) -> Tensor:
    parts = [text] if isinstance(text, TextKeys) else text[keep]
    if len(queries) < len(parts[0].keys):
        queries = queries.repeat(len(parts[0].keys), 1, 1, 1)
    read = [
        F.scaled_dot_product_attention(own, *part)
        for own, part in zip(queries.chunk(len(parts), dim=2), parts, strict=True)
    ]
    return torch.cat(read, dim=2) if len(read) > 1 else read[0]


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    """`LN(x) * (1 + scale) + shift`, in one kernel when all tokens share a timestep."""
    if scale.numel() == x.shape[-1]:
        return F.layer_norm(x, x.shape[-1:], 1 + scale.flatten(), shift.flatten(), eps)
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=eps), 1 + scale)


class Attention(nn.Module):
    """The projections around an attention. Queries and keys are normalised across all heads."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.q, self.k, self.v, self.o = (nn.Linear(config.dim, config.dim) for _ in range(4))
        self.norm_q, self.norm_k = (nn.RMSNorm(config.dim, config.eps) for _ in range(2))

    def queries(self, x: Tensor, rotation: Tensor | None = None) -> Tensor:
        return self._split(self.norm_q(self.q(x).float()), rotation)

    def keys_and_values(self, x: Tensor, rotation: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._split(self.norm_k(self.k(x).float()), rotation), self._split(self.v(x), None)

    def output(self, attended: Tensor, frames: int) -> Tensor:
        return self.o(attended.transpose(1, 2).flatten(2)).unflatten(1, (frames, -1))

    def _split(self, x: Tensor, rotation: Tensor | None) -> Tensor:
        if rotation is not None:
            x = rotate(x, rotation)
        x = x.to(self.q.weight.dtype).flatten(1, -2)
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class Layer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.eps = config.eps
        self.modulation = nn.Parameter(torch.zeros(1, 6, config.dim))
        self.self_attn = Attention(config)
        self.norm3 = nn.LayerNorm(config.dim, config.eps)
        self.cross_attn = Attention(config)
        self.ffn = nn.Sequential(
            nn.Linear(config.dim, config.ffn_dim),
            nn.GELU(approximate="tanh"),
            nn.Linear(config.ffn_dim, config.dim),
        )

    def forward(
        self,
        x: Tensor,
        modulation: Tensor,
        rotation: Tensor,
        text: Text,
        attend: Attend,
        keep: slice = slice(None),
        slices: int = 1,
    ) -> Tensor:
        """The tokens of the frames in `keep`; the other frames only supply keys and values.

        `modulation` is `[1 or B, 1 or F, 6, D]`. An `x` of one branch is shared by all branches
        of `text` up to the cross-attention, where they first differ.
        """
        dtype = x.dtype
        rows = (self.modulation + modulation)[:, :, :, None]
        x = x.float()
        y = modulate(x, rows[:, :, 0], rows[:, :, 1], self.eps).to(dtype)
        keys, values = self.self_attn.keys_and_values(y, rotation)

        x, y, rotation = x[:, keep], y[:, keep], rotation[keep]
        frames = x.shape[1]
        attended = attend(self.self_attn.queries(y, rotation) if frames else None, keys, values)
        if attended is None:
            return x.to(dtype)
        _, _, gate, shift, scale, ffn_gate = (rows[:, keep] if rows.shape[1] > 1 else rows).unbind(
            2
        )
        x = torch.addcmul(x, gate, self.self_attn.output(attended, frames))

        attended = read_text(self.cross_attn.queries(self.norm3(x).to(dtype)), text, keep)
        x = x + self.cross_attn.output(attended, frames)
        del keys, values, attended  # the feed-forward is the layer's peak of memory

        y = modulate(x, shift, scale, self.eps).to(dtype)
        return torch.addcmul(x, ffn_gate, in_slices(self.ffn, y, slices)).to(dtype)
