"""One transformer layer.

Tokens are `[B, n, D]`. For attention they become `[B, G, n * g, d]`: the g query heads that share
one of the G key heads lie side by side as if they were tokens. No mask tells them apart, so every
attention kernel runs grouped queries without copying the keys.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowgen.engine.attention import Attend
from flowgen.engine.fused import Fused
from flowgen.engine.layers import PLAIN, Execution, in_slices
from flowgen.engine.operations import Linear, float32_product, gelu_of
from flowgen.models.magi.config import TransformerConfig
from flowgen.models.magi.rotary import rotate

# The two attentions' outputs alternate in this many slices, a trace of 8-way parallel training.
SLICES = 8


class OffsetNorm(nn.LayerNorm):
    """A layer norm in float32 whose gain is one plus its weight."""

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.normalized_shape, 1 + self.weight, self.bias, self.eps)


class Layer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        dim, eps = config.dim, config.eps
        self.gates = nn.Linear(config.cond_dim, 2 * dim)
        self.attention_norm, self.mlp_norm = (nn.LayerNorm(dim, eps) for _ in range(2))
        widths = {"q": dim, "text_q": dim, "k": config.kv_dim, "v": config.kv_dim}
        self.qkv = Fused(dim, widths, bias=False)
        self.text_kv = nn.Linear(dim, 2 * config.kv_dim, bias=False)
        self.q_norm, self.k_norm, self.text_q_norm, self.text_k_norm = (
            OffsetNorm(config.head_dim, eps) for _ in range(4)
        )
        self.out = nn.Linear(2 * dim, dim, bias=False)
        self.fc1 = Linear(dim, (1 + config.gated) * config.ffn_dim, bias=False)
        self.fc2 = Linear(config.ffn_dim, dim, bias=False)
        self.attention_post_norm, self.mlp_post_norm = (OffsetNorm(dim, eps) for _ in range(2))

    def forward(
        self,
        x: Tensor,
        gates: Tensor,
        rotation: Tensor,
        text: Sequence[Any],
        attend: Attend,
        keys_only: bool = False,
        execution: Execution = PLAIN,
    ) -> Tensor:
        """`gates` is `[B, 2, D]`, and `text` the keys and values that `text_keys` made."""
        if keys_only:
            k, v = self.qkv.apart(self.attention_norm(x), slice(2, None))
            attend(None, self.heads(k, self.k_norm, rotation), self.heads(v))
            return x
        call = execution.call
        text_queries, *own = call(Layer._project, self, x, rotation)
        attended, read = attend(*own), F.scaled_dot_product_attention(text_queries, *text)
        del text_queries, own  # what follows is the layer's peak of memory
        x = call(Layer._add_attentions, self, x, attended, read, gates[:, :1])
        del attended, read
        return call(Layer._add_feed_forward, self, x, gates[:, 1:], execution.slices)

    def text_keys(self, text: Tensor) -> Tensor:
        """Projected text `[B, rows, D]` to its keys and values, `[2, B, G, rows, d]`."""
        # Keys and values alternate head by head.
        pairs = self.text_kv(text).unflatten(-1, (-1, 2, self.config.head_dim))
        keys, values = (part.flatten(2) for part in pairs.unbind(3))
        return torch.stack([self.heads(keys, self.text_k_norm), self.heads(values)])

    def heads(
        self, x: Tensor, norm: OffsetNorm | None = None, rotation: Tensor | None = None
    ) -> Tensor:
        heads = x.unflatten(-1, (self.config.kv_heads, -1, self.config.head_dim))
        if norm is not None:
            heads = norm(heads)
        if rotation is not None:
            heads = rotate(heads, rotation)
        return heads.to(x.dtype).transpose(1, 2).flatten(2, 3)

    def _project(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The queries for the text, and then the queries, keys and values for the video."""
        q, text_q, k, v = self.qkv.apart(self.attention_norm(x))
        return (
            self.heads(text_q, self.text_q_norm),
            self.heads(q, self.q_norm, rotation),
            self.heads(k, self.k_norm, rotation),
            self.heads(v),
        )

    def _add_attentions(self, x: Tensor, attended: Tensor, read: Tensor, gate: Tensor) -> Tensor:
        """Like the feed-forward, their sum is gated before it is normalised."""
        batch, tokens, _ = x.shape
        halves = (
            part.unflatten(2, (tokens, -1)).transpose(1, 2).reshape(batch, tokens, SLICES, -1)
            for part in (attended, read)
        )
        update = torch.cat(list(halves), dim=3).view(1, batch * tokens, -1)
        update = float32_product(update, self.out.weight.T[None]).view(x.shape)
        update = self.attention_post_norm(gate * update)
        return (x + update).to(x.dtype)

    def _add_feed_forward(self, x: Tensor, gate: Tensor, slices: int) -> Tensor:
        update = self.mlp_post_norm(gate * in_slices(self._feed_forward, x, slices))
        return (x + update).to(x.dtype)

    def _feed_forward(self, x: Tensor) -> Tensor:
        if not self.config.gated:
            return self.fc2(gelu_of(self.fc1, self.mlp_norm(x), "none"))
        switch, hidden = self.fc1(self.mlp_norm(x)).chunk(2, dim=-1)
        return self.fc2(F.silu(switch) * hidden)
