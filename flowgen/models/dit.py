"""Describes a DiT's layers, from which the engine derives FLOPs, bytes, memory and time."""

from typing import NamedTuple, Protocol

from flowgen.config.schema import PATCH_VALUES

FP8_ROUNDING = 4  # times the feed-forward's memory, since torchao rounds through float32 copies


class Copies(NamedTuple):
    """The tensors that are alive together at one point of a layer, counted in copies."""

    float32: float  # of the pass's hidden states
    own_dtype: float  # likewise
    seen: float = 0  # of the keys and values that the pass attends to in that layer


class Activations(NamedTuple):
    """The points at which a layer needs the most memory. `scripts/trace_memory.py` checks them."""

    attention: Copies
    dequantising: Copies  # attention over a quantised KV cache
    feed_forward: Copies
    hidden: int  # the values that the feed-forward adds to those, for each token
    fused_hidden: int  # the same where a GPU applies the activation within a 16-bit product


class DitShape(NamedTuple):
    """The sizes of a DiT whose layers have self-attention, cross-attention and a feed-forward."""

    layers: int
    dim: int
    kv_dim: int  # of a token's keys, over all heads
    layer_weights: int  # how many matrix weights one layer has
    token_weights: int  # those of them that are applied to every token
    weights_before_text: int  # those of them that come before the text's keys are read
    # What `scripts/cost.py` counts in one layer, outside matrix products and attention.
    plain_bytes: float  # read and written for each token and channel, in bfloat16
    fused_values: float  # the same with the fused kernels, in values
    launches: int  # of kernels
    activations: Activations

    @property
    def patch_flops(self) -> int:
        """The FLOPs of one token in the patch embedding, or in the head."""
        return 2 * PATCH_VALUES * self.dim

    def layer_flops(self, tokens: int, outputs: int, keys: int, text_rows: int) -> tuple[int, int]:
        """Return a layer's FLOPs up to where it first reads the text, and from there on.

        All `tokens` get keys and values, and `outputs` of them go through the rest.
        """
        kv_weights = 2 * self.dim * self.kv_dim
        before = 2 * (self.weights_before_text - kv_weights) + 4 * self.dim * keys
        after = 2 * (self.token_weights - self.weights_before_text) + 4 * self.dim * text_rows
        return 2 * tokens * kv_weights + outputs * before, outputs * after

    def pass_bytes(
        self, tokens: int, dequantised: int, itemsize: int, slices: int, fp8: bool, on_cpu: bool
    ) -> int:
        """Return the peak memory of a pass of `tokens`, which reads so many `dequantised` keys."""

        def size(copies: Copies) -> int:
            states = tokens * self.dim * (4 * copies.float32 + itemsize * copies.own_dtype)
            return round(states + copies.seen * 2 * dequantised * self.kv_dim * itemsize)

        points, fuses = self.activations, itemsize == 2 and not (on_cpu or fp8)
        hidden = (points.fused_hidden if fuses else points.hidden) * itemsize // slices
        feed_forward = size(points.feed_forward) + tokens * hidden * (FP8_ROUNDING if fp8 else 1)
        dequantising = size(points.dequantising) if dequantised else 0
        return max(feed_forward, size(points.attention), dequantising)


class Dimensions(Protocol):
    """The sizes that every DiT's config provides. A resumed run compares all its `vars`."""

    @property
    def parameters(self) -> int: ...

    @property
    def head_dim(self) -> int: ...

    @property
    def layers(self) -> int: ...

    @property
    def shape(self) -> DitShape: ...
