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
from flowgen.engine.layers import in_slices
from flowgen.engine.products import float32_product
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
        self.q, self.text_q = (nn.Linear(dim, dim, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(dim, config.kv_dim, bias=False) for _ in range(2))
        self.text_kv = nn.Linear(dim, 2 * config.kv_dim, bias=False)
        self.q_norm, self.k_norm, self.text_q_norm, self.text_k_norm = (
            OffsetNorm(config.head_dim, eps) for _ in range(4)
        )
        self.out = nn.Linear(2 * dim, dim, bias=False)
        self.fc1 = nn.Linear(dim, (1 + config.gated) * config.ffn_dim, bias=False)
        self.fc2 = nn.Linear(config.ffn_dim, dim, bias=False)
        self.attention_post_norm, self.mlp_post_norm = (OffsetNorm(dim, eps) for _ in range(2))

    def forward(
        self,
        x: Tensor,
        gates: Tensor,
        rotation: Tensor,
        text: Sequence[Any],
        attend: Attend,
        keys_only: bool = False,
        slices: int = 1,
    ) -> Tensor:
        """`gates` is `[B, 2, D]`, and `text` the keys and values that `text_keys` made."""
        y = self.attention_norm(x)
        queries = None if keys_only else self.heads(self.q(y), self.q_norm, rotation)
        keys, values = self.heads(self.k(y), self.k_norm, rotation), self.heads(self.v(y))
        if (attended := attend(queries, keys, values)) is None:
            return x
        read = F.scaled_dot_product_attention(self.heads(self.text_q(y), self.text_q_norm), *text)
        del y, queries, keys, values  # what follows is the layer's peak of memory
        x = self._add_attentions(x, attended, read, gates)
        del attended, read
        return self._add_feed_forward(x, gates, slices)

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

    def _add_attentions(self, x: Tensor, attended: Tensor, read: Tensor, gates: Tensor) -> Tensor:
        """Like the feed-forward, their sum is gated before it is normalised."""
        batch, tokens, _ = x.shape
        halves = (
            part.unflatten(2, (tokens, -1)).transpose(1, 2).reshape(batch, tokens, SLICES, -1)
            for part in (attended, read)
        )
        update = torch.cat(list(halves), dim=3).view(1, batch * tokens, -1)
        update = float32_product(update, self.out.weight.T[None]).view(x.shape)
        update = self.attention_post_norm(gates[:, :1] * update)
        return (x + update).to(x.dtype)

    def _add_feed_forward(self, x: Tensor, gates: Tensor, slices: int) -> Tensor:
        update = self.mlp_post_norm(gates[:, 1:] * in_slices(self._feed_forward, x, slices))
        return (x + update).to(x.dtype)

    def _feed_forward(self, x: Tensor) -> Tensor:
        hidden = self.fc1(self.mlp_norm(x))
        if self.config.gated:
            switch, hidden = hidden.chunk(2, dim=-1)
            hidden = F.silu(switch) * hidden
        else:
            hidden = F.gelu(hidden)
        return self.fc2(hidden)
