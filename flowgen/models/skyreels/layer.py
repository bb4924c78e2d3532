"""One transformer layer.

Tokens are `[B, F, S, D]`: branches, frames, tokens of a frame, channels. Norms, modulation,
rotation and residual sums are float32; projections and attention use the weights' dtype.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowgen.engine.attention import Attend
from flowgen.engine.fused import Fused
from flowgen.engine.layers import PLAIN, Execution, in_slices
from flowgen.engine.operations import Linear, gelu_of, rms_norm
from flowgen.models.skyreels.config import TransformerConfig
from flowgen.models.skyreels.rotary import rotate

ALL = slice(None)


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
        queries = queries.transpose(1, 2).repeat(len(parts[0].keys), 1, 1, 1).transpose(1, 2)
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
    """What both attentions have. Queries and keys are normalised across all heads."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, self.o = config, Linear(config.dim, config.dim)
        self.norm_q, self.norm_k = (nn.RMSNorm(config.dim, config.eps) for _ in range(2))

    def heads(
        self, x: Tensor, norm: nn.RMSNorm | None = None, rotation: Tensor | None = None
    ) -> Tensor:
        """A projection to `[B, heads, tokens, head_dim]`."""
        y = x if norm is None else rms_norm(x.float(), norm.weight, self.config.eps)
        y = y if rotation is None else rotate(y, rotation)
        return y.to(x.dtype).flatten(1, -2).unflatten(-1, (self.config.heads, -1)).transpose(1, 2)

    def output(self, attended: Tensor, frames: int) -> Tensor:
        return self.o(attended.transpose(1, 2).flatten(2)).unflatten(1, (frames, -1))


class SelfAttention(Attention):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.qkv = Fused(config.dim, dict.fromkeys("qkv", config.dim))


class CrossAttention(Attention):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.q, self.k, self.v = (Linear(config.dim, config.dim) for _ in range(3))

    def keys_and_values(self, text: Tensor) -> tuple[Tensor, Tensor]:
        return self.heads(self.k(text), self.norm_k), self.heads(self.v(text))


class Layer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.eps = config.eps
        self.modulation = nn.Parameter(torch.zeros(1, 6, config.dim))
        self.self_attn = SelfAttention(config)
        self.norm3 = nn.LayerNorm(config.dim, config.eps)
        self.cross_attn = CrossAttention(config)
        up, down = Linear(config.dim, config.ffn_dim), Linear(config.ffn_dim, config.dim)
        self.ffn = nn.ModuleDict({"0": up, "2": down})

    def forward(
        self,
        x: Tensor,
        modulation: Tensor,
        rotation: Tensor,
        text: Text,
        attend: Attend,
        keep: slice = ALL,
        execution: Execution = PLAIN,
    ) -> Tensor:
        """The tokens of the frames in `keep`; the other frames only supply keys and values.

        `modulation` is `[1 or B, 1 or F, 6, D]`. An `x` of one branch is shared by all branches
        of `text` up to the cross-attention, where they first differ.
        """
        call = execution.call
        rows = (self.modulation + modulation)[:, :, :, None]
        shift, scale = rows[:, :, 0], rows[:, :, 1]
        frames = x[:, keep].shape[1]
        if frames == x.shape[1]:
            if rows.shape[1] == 1:  # as one frame, like a token step, so that both compile alike
                x, rotation = x.flatten(1, 2)[:, None].contiguous(), rotation.flatten(0, 1)[None]
            attended = attend(*call(Layer._project, self, x, shift, scale, rotation))
        else:
            attended = attend(*self._project_kept(x, shift, scale, rotation, keep))
            x, rows = x[:, keep], rows[:, keep] if rows.shape[1] > 1 else rows
        if attended is None:
            return x
        gate, shift, scale, ffn_gate = rows.unbind(2)[2:]
        x, queries = call(Layer._add_attention, self, x, attended, gate)
        del attended
        read = read_text(queries, text, keep)
        x, y = call(Layer._add_text, self, x, read, shift, scale)
        del queries, read  # the feed-forward is the layer's peak of memory
        x = call(Layer._add_feed_forward, self, x, y, ffn_gate, execution.slices)
        return x.view(len(x), frames, -1, x.shape[-1])

    def _project(
        self, x: Tensor, shift: Tensor, scale: Tensor, rotation: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        own = self.self_attn
        q, k, v = own.qkv.apart(modulate(x.float(), shift, scale, self.eps).to(x.dtype))
        return own.heads(q, own.norm_q, rotation), own.heads(k, own.norm_k, rotation), own.heads(v)

    def _project_kept(
        self, x: Tensor, shift: Tensor, scale: Tensor, rotation: Tensor, keep: slice
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        own, y = self.self_attn, modulate(x.float(), shift, scale, self.eps).to(x.dtype)
        k, v = own.qkv.apart(y, slice(1, None))
        queries = None
        if y[:, keep].numel():
            (q,) = own.qkv.apart(y[:, keep], slice(1))
            queries = own.heads(q, own.norm_q, rotation[keep])
        return queries, own.heads(k, own.norm_k, rotation), own.heads(v)

    def _add_attention(self, x: Tensor, attended: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
        """Also gives the queries for the text."""
        x, cross = x.addcmul(gate, self.self_attn.output(attended, x.shape[1])), self.cross_attn
        return x, cross.heads(cross.q(self.norm3(x).to(attended.dtype)), cross.norm_q)

    def _add_text(
        self, x: Tensor, read: Tensor, shift: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Also gives the feed-forward's input."""
        x = x + self.cross_attn.output(read, x.shape[1])
        return x, modulate(x, shift, scale, self.eps).to(read.dtype)

    def _add_feed_forward(self, x: Tensor, y: Tensor, gate: Tensor, slices: int) -> Tensor:
        return x.addcmul(gate, in_slices(self._feed_forward, y, slices)).to(y.dtype)

    def _feed_forward(self, y: Tensor) -> Tensor:
        return self.ffn["2"](gelu_of(self.ffn["0"], y, "tanh"))
