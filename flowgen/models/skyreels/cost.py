"""What a SkyReels video costs: the FLOPs of its passes, and its memory besides the KV cache.

Each term of the memory counts tensors that are alive together. `scripts/trace_memory.py` checks
the sums against the real code.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import fmean

from flowgen.caching.costs import Iteration, IterationCost, TokenPass, linear_path_change
from flowgen.config.schema import PATCH_VALUES, SPACE_STRIDE, TIME_STRIDE
from flowgen.models.base import (
    FP8_ROUNDING,
    Footprint,
    MemorySavings,
    VideoPlan,
    Workload,
    text_encoder_bytes,
    text_encoder_weights,
)
from flowgen.models.skyreels.schedule import (
    SkyReelsSettings,
    Window,
    distinct_timesteps,
    new_windows,
)
from flowgen.models.skyreels.scheduler import Pass, SkyReelsScheduler
from flowgen.models.wan.config import TransformerConfig, VaeConfig, reach, tiles


@dataclass(frozen=True, kw_only=True)
class SkyReelsPlan(VideoPlan[SkyReelsSettings]):
    config: TransformerConfig
    text_rows: int  # how many text keys cross-attention reads
    # The change of the adaLN modulation, by window, chunk and iteration. It depends only on the
    # timestep, so it is known beforehand once the weights are there.
    modulation_change: Callable[[Window, int | None, int], float] | None = None

    @cached_property
    def windows(self) -> list[Window]:
        return new_windows(self.settings)[1]

    @property
    def knows_signal(self) -> bool:
        return bool(self.modulation_change) and self.settings.cache.signal_source == "modulation"

    def scheduler(self, window: Window) -> SkyReelsScheduler:
        return SkyReelsScheduler(self.settings, window)

    def signal(self, window: Window) -> Callable[[Iteration, int | None], float]:
        @cache
        def change(index: int, chunk: int | None) -> float:
            if self.knows_signal and self.modulation_change:
                return self.modulation_change(window, chunk, index)
            return fmean(
                linear_path_change(*(window.timestep(each, at) / 1000 for at in (index - 1, index)))
                for each in (range(window.chunks) if chunk is None else [chunk])
            )

        return lambda iteration, chunk: change(iteration.index, chunk)

    def setup_flops(self) -> int:
        """Count the text's keys and values, and each timestep's adaLN modulation."""
        config, dim = self.config, self.config.dim
        time = len(distinct_timesteps(self.settings)) * 2 * dim * (config.freq_dim + 7 * dim)
        fps = 14 * dim * dim if config.fps_branch else 0
        texts = self.settings.branches * (1 + len(self.settings.prompt_at))
        return texts * self._text_flops(self.text_rows) + time + fps

    def cost(self, window: Window, iteration: Iteration, passes: list[Pass]) -> IterationCost:
        """Count an iteration's passes, and the embedding and head of its active chunks."""
        frame_tokens, branches = self.settings.frame_tokens, self.settings.branches
        chunk_tokens = window.block * frame_tokens
        shares = dict.fromkeys(iteration.steps, 0.0)
        prices, costs = dict.fromkeys(shares, 0), list(map(self._pass_flops, passes))
        for current, flops in zip(passes, costs, strict=True):
            if current.active:
                prices[current.frames.start // window.block] += flops
            share = 1 if current.tokens is None else len(current.tokens) / chunk_tokens
            for frame in current.frames[:: window.block]:
                if (chunk := frame // window.block) in shares:
                    shares[chunk] += share * len(current.branches) / branches
        embedding = chunk_tokens * self._patch_flops
        ends, head, heads = len(shares) * embedding, branches * embedding, 0
        for chunk, share in shares.items():
            if not self.settings.cache.predicts:
                ends += head
            elif share:  # a predicted velocity needs no head
                prices[chunk] += round(share * head)
                heads += round(share * head)
        once = sum(flops for current, flops in zip(passes, costs, strict=True) if current.once)
        partial = [
            TokenPass(p.frames.start // window.block, p.tokens, chunk_tokens, 1 / branches)
            for p in passes
            if p.tokens is not None
        ]
        return IterationCost(ends + heads + sum(costs), shares, prices, ends + once, partial, once)

    def paper_baseline(self) -> int:
        return sum(map(self._paper_window, self.windows))

    def _paper_window(self, window: Window) -> int:
        """Count every chunk and the text in every iteration, but only unmasked attention."""
        config, tokens = self.config, window.block * self.settings.frame_tokens
        total = self._text_flops(config.text_len)
        for chunk in range(window.chunks):
            keys = tokens * (chunk + 1 if self.settings.causal else window.chunks)
            layer = sum(self._layer_flops(tokens, tokens, keys, config.text_len))
            total += config.layers * layer + 2 * tokens * self._patch_flops
        return window.iterations * self.settings.branches * total

    def _pass_flops(self, current: Pass) -> int:
        frame_tokens, layers = self.settings.frame_tokens, self.config.layers
        tokens, outputs = len(current.frames) * frame_tokens, len(current.outputs) * frame_tokens
        if current.tokens is not None:
            tokens = outputs = len(current.tokens)
        keys = (current.frames.stop - current.evicted) * frame_tokens
        inner = self._layer_flops(tokens, tokens, keys, self.text_rows)
        last = self._layer_flops(tokens, outputs, keys, self.text_rows)
        total = len(current.branches) * ((layers - 1) * sum(inner) + sum(last))
        if current.shared:
            total -= (len(current.branches) - 1) * (inner if layers > 1 else last)[0]
        if current.eviction:  # always in a pass of one whole chunk
            queries = self.settings.kv.queries(tokens, frame_tokens)
            pairs = queries * current.eviction.finished * tokens
            total += 2 * pairs * self.config.dim * layers * self.settings.branches
        return total if current.active else total + tokens * self._patch_flops

    def _layer_flops(self, tokens: int, outputs: int, keys: int, text_rows: int) -> tuple[int, int]:
        """Return a layer's FLOPs up to where it first reads the text, and from there on."""
        dim = self.config.dim
        before = 4 * tokens * dim * dim + outputs * dim * (6 * dim + 4 * keys)
        return before, outputs * dim * (2 * dim + 4 * text_rows + 4 * self.config.ffn_dim)

    def _text_flops(self, rows: int) -> int:
        config = self.config
        return 2 * rows * config.dim * (config.text_dim + (1 + 2 * config.layers) * config.dim)

    @property
    def _patch_flops(self) -> int:
        """Return the FLOPs of one token in the patch embedding, or in the head."""
        return 2 * PATCH_VALUES * self.config.dim


def footprint(
    config: TransformerConfig,
    vae: VaeConfig,
    settings: SkyReelsSettings,
    itemsize: int,
    savings: MemorySavings,
    on_cpu: bool,
) -> Footprint:
    windows, dim = new_windows(settings)[1], config.dim
    window = max(windows, key=lambda each: each.frames)
    layer = dim * (8 * dim + 2 * config.ffn_dim) * itemsize
    vae_itemsize = 4 if on_cpu else itemsize
    others = 4 * (config.parameters - config.layers * layer // itemsize)
    # This bounds the longest prompt's tokens, since a token has a byte or more.
    rows = min(max(len(text.encode()) for text in settings.texts.values()) + 2, config.text_len)
    spans = min(1 + len(settings.prompt_at), window.chunks)
    text = spans * config.layers * 2 * settings.branches * rows * dim * itemsize
    frame = 3 * settings.width * settings.height
    waiting = TIME_STRIDE * window.frames * vae_itemsize if savings.decode_tile else 0
    decoding = _decoding_values(vae, settings, window, savings.decode_tile) * vae_itemsize
    return Footprint(
        layer=layer,
        fixed=others + 3450 * (1 + vae.blocks) * vae.width**2 * vae_itemsize,
        stages={
            "text": text_encoder_bytes(config.text_dim, len(settings.texts), rows, itemsize),
            "denoise": text + _denoising_bytes(config, settings, window, itemsize, savings, on_cpu),
            "decode": text + decoding,
        },
        keeps_kv=False,
        host=frame * (waiting + 3 * 4 * settings.sampler.overlap_history),
        latents=sum(each.frames for each in windows) * settings.frame_tokens * PATCH_VALUES * 4,
    )


def _denoising_bytes(
    config: TransformerConfig,
    settings: SkyReelsSettings,
    window: Window,
    itemsize: int,
    savings: MemorySavings,
    on_cpu: bool,
) -> int:
    dim, branches = config.dim, settings.branches
    tokens = window.frames * settings.frame_tokens
    # Residuals, embeddings, the RoPE table, and the latents with their solvers' copies.
    held = tokens * (dim * (4 * branches + itemsize) + 4 * config.head_dim + 8 * 4 * PATCH_VALUES)
    passing = branches * (window.block * settings.frame_tokens if settings.causal else tokens)
    lean = itemsize == 2 and not on_cpu  # then few float32 copies are made, and none for GELU
    copies = 1 if lean and not settings.engine.fp8 else 2
    hidden = copies * config.ffn_dim * itemsize // savings.ffn_slices
    hidden *= FP8_ROUNDING if settings.engine.fp8 else 1
    feed_forward = passing * (dim * (4 + 3 * itemsize) + hidden)
    attention = passing * dim * (16 + 4 * itemsize)
    seen = branches * window.capacity(settings.kv.budget) * window.block * settings.frame_tokens
    if savings.kv_bits and settings.causal:  # one layer's keys and values, dequantised
        attention = max(attention, passing * dim * (4 + 6 * itemsize) + 2 * seen * dim * itemsize)
    if settings.kv.budget is not None and window.chunks > settings.kv.budget + 1:
        history = (settings.kv.budget + 1) * passing * dim
        attention = max(attention, passing * dim * (4 + 5 * itemsize) + 4 * history + 2**27)
    return held + max(feed_forward, attention)


def _decoding_values(vae: VaeConfig, settings: SkyReelsSettings, window: Window, tile: int) -> int:
    """Return the VAE decoder's peak activations, in values. The encoder needs fewer."""
    size = (settings.height // SPACE_STRIDE, settings.width // SPACE_STRIDE)
    tiling = tiles(*size, tile // SPACE_STRIDE, reach(vae.blocks))
    pixels = max(rows.size * columns.size for rows, columns in tiling) * SPACE_STRIDE**2
    # Two frames before each convolution, at four resolutions, and four being decoded.
    history = 2 * (2 * vae.blocks * (1 + 1 / 2 + 1 / 4 + 1 / 16) + 1 + 1 / 8)
    working = TIME_STRIDE * 5.5
    cells = 4 * size[0] * size[1] * (20 + (window.frames if len(tiling) > 1 else 0))
    return round(vae.width * (pixels * (history + working) + cells))


def workload(
    config: TransformerConfig,
    vae: VaeConfig,
    settings: SkyReelsSettings,
    itemsize: int,
    on_cpu: bool,
    usual_shares: tuple[float, float],
) -> Workload:
    """Describe a video's work. The constants are counts from `scripts/cost.py`."""
    windows, dim = new_windows(settings)[1], config.dim
    window, text = windows[-1], text_encoder_weights(config.text_dim)
    chunk = window.block * settings.frame_tokens
    seen = fmean(chunk * (c + 1 if settings.causal else window.chunks) for c in window.sampled)
    # A later window encodes its overlap, which costs about half as much as decoding it.
    frames = sum(TIME_STRIDE * (each.frames + each.prefix * each.block / 2) - 3 for each in windows)
    pixels, scale = frames * settings.width * settings.height, vae.width * (1 + vae.blocks)
    prompts = sum(min(len(each.encode()) // 3, config.text_len) for each in settings.texts.values())
    return Workload(
        linear_flops=2 * dim * (6 * dim + 2 * config.ffn_dim),
        attention_flops=4 * dim * seen,
        plain_bytes=130 * dim,
        fused_bytes=25 * dim * itemsize,
        layers=config.layers,
        layer_bytes=dim * (6 * dim + 2 * config.ffn_dim) * itemsize,
        seen_bytes=2 * settings.branches * seen * dim * itemsize,
        pass_tokens=settings.branches * chunk * (1 if settings.causal else window.chunks),
        launches=42,
        usual_shares=usual_shares,
        pieces=len(windows),
        convolution_flops=219 * pixels * scale * vae.width,
        vae_flops=0,
        vae_bytes=21.5 * pixels * scale * (4 if on_cpu else itemsize),
        weight_bytes=4 * config.parameters,
        text_bytes=2 * text,
        text_flops=2 * text * prompts,
    )
