"""The stages of a MAGI layer with Triton kernels between their matrix products."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from flowgen.attention import compression
from flowgen.models.magi.config import TransformerConfig
from flowgen.models.magi.transformer import Layer, OffsetNorm
from flowgen.optim import fused
from flowgen.optim.compiling import in_slices
from flowgen.optim.fused import Deferred, Norm
from flowgen.optim.fusion import Draw, Fusion, Stage, random_layer


def _project(layer: Layer, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Deferred, Tensor]:
    count, group = layer.config.kv_heads, layer.config.heads // layer.config.kv_heads
    q, text_q, k, v = layer.qkv.split(layer.attention_norm(x))
    return (
        fused.heads(text_q, layer.text_q_norm, None, count, group).compute(None),
        fused.heads(q, layer.q_norm, rotation, count, group).compute(None),
        fused.heads(k, layer.k_norm, rotation, count),
        layer.heads(v),
    )


def _add(x: Tensor, update: Tensor, gate: Tensor, norm: OffsetNorm) -> Tensor:
    return fused.add(x, update, gate, x.dtype, Norm(norm.weight, norm.bias, norm.eps))


def _add_attentions(
    layer: Layer, x: Tensor, attended: Tensor, cross: Tensor, gate: Tensor
) -> Tensor:
    return _add(x, layer._output(x, attended, cross), gate, layer.attention_post_norm)


def _add_feed_forward(layer: Layer, x: Tensor, gate: Tensor, slices: int) -> Tensor:
    return _add(x, in_slices(layer._feed_forward, x, slices), gate, layer.mlp_post_norm)


def _in_float32(name: str) -> bool:
    return name.partition(".")[0].endswith(("q_norm", "k_norm", "post_norm"))


def _cases(config: TransformerConfig, draw: Draw, tokens: int) -> Iterator[tuple[Stage, Any]]:
    layer, group = (
        random_layer(partial(Layer, config), _in_float32, draw),
        config.heads // config.kv_heads,
    )
    x, gate = draw(1, tokens, config.dim), draw(1, 1, config.dim).float()
    attended = draw(2, 1, config.kv_heads, tokens * group, config.head_dim)
    yield Layer._project, (layer, x, draw(2, tokens, 3 * config.head_dim // 8).float())
    yield Layer._add_attentions, (layer, x, *attended, gate)
    yield Layer._add_feed_forward, (layer, x, gate, 1)
    yield compression.trial_case(draw, tokens, group, config.head_dim)


def fusion(config: TransformerConfig) -> Fusion:
    stages: dict[Stage, Stage] = {
        Layer._project: _project,
        Layer._add_attentions: _add_attentions,
        Layer._add_feed_forward: _add_feed_forward,
        compression.attention_sums: fused.attention_sums,
    }
    return Fusion(stages, partial(_cases, config))
