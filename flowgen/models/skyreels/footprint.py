"""The memory that SkyReels takes besides its keys and values.

Each term counts tensors that are alive together. `scripts/trace_memory.py` checks the sums
against the real code.
"""

from flowgen.engine.memory import FP8_ROUNDING, Footprint, Savings, text_encoder_bytes
from flowgen.models.geometry import PATCH_VALUES, SPACE_STRIDE, TIME_STRIDE
from flowgen.models.skyreels.config import TransformerConfig
from flowgen.models.skyreels.schedule import Window, plan_windows
from flowgen.models.skyreels.settings import SkyReelsSettings
from flowgen.models.skyreels.tiles import reach, tiles
from flowgen.models.skyreels.vae_config import VaeConfig


def footprint(
    config: TransformerConfig,
    vae: VaeConfig,
    settings: SkyReelsSettings,
    itemsize: int,
    savings: Savings,
    on_cpu: bool,
) -> Footprint:
    windows, dim = plan_windows(settings), config.dim
    window = max(windows, key=lambda each: each.frames)
    layer = dim * (8 * dim + 2 * config.ffn_dim) * itemsize
    vae_itemsize = 4 if on_cpu else itemsize
    others = 4 * (config.parameters - config.layers * layer // itemsize)
    # Of the longest text. A token has a byte or more.
    rows = min(max(len(text.encode()) for text in settings.texts.values()) + 2, config.text_len)
    spans = min(1 + len(settings.prompt_at), window.chunks)
    text = spans * config.layers * 2 * settings.branches * rows * dim * itemsize
    frame = 3 * settings.width * settings.height
    waiting = TIME_STRIDE * window.frames * vae_itemsize if savings.decode_tile else 0
    return Footprint(
        layer=layer,
        fixed=others + 3450 * (1 + vae.blocks) * vae.width**2 * vae_itemsize,
        stages={
            "text": text_encoder_bytes(config.text_dim, len(settings.texts), rows, itemsize),
            "denoise": text + _denoising(config, settings, window, itemsize, savings),
            "decode": text + _decoding(vae, settings, window, savings.decode_tile) * vae_itemsize,
        },
        keeps_kv=False,
        host=frame * (waiting + 3 * 4 * settings.sampler.overlap_history),
        latents=sum(each.frames for each in windows) * settings.frame_tokens * PATCH_VALUES * 4,
    )


def _denoising(
    config: TransformerConfig,
    settings: SkyReelsSettings,
    window: Window,
    itemsize: int,
    savings: Savings,
) -> int:
    dim, branches = config.dim, settings.branches
    tokens = window.frames * settings.frame_tokens
    # Residuals, embeddings, rotation, and the latents with their solvers' copies.
    held = tokens * (dim * (4 * branches + itemsize) + 4 * config.head_dim + 8 * 4 * PATCH_VALUES)
    passing = branches * (window.block * settings.frame_tokens if settings.causal else tokens)
    hidden = 2 * config.ffn_dim * itemsize // savings.ffn_slices
    hidden *= FP8_ROUNDING if settings.engine.fp8 else 1
    feed_forward = passing * (dim * (4 + 3 * itemsize) + hidden)
    attention = passing * dim * (16 + 4 * itemsize)
    seen = branches * window.capacity(settings.kv.budget) * window.block * settings.frame_tokens
    if savings.kv_bits and settings.causal:  # one layer's, widened again
        attention = max(attention, passing * dim * (4 + 6 * itemsize) + 2 * seen * dim * itemsize)
    if settings.kv.budget is not None and window.chunks > settings.kv.budget + 1:
        history = (settings.kv.budget + 1) * passing * dim
        attention = max(attention, passing * dim * (4 + 5 * itemsize) + 4 * history + 2**27)
    return held + max(feed_forward, attention)


def _decoding(vae: VaeConfig, settings: SkyReelsSettings, window: Window, tile: int) -> int:
    """In numbers. The encoder takes less."""
    size = (settings.height // SPACE_STRIDE, settings.width // SPACE_STRIDE)
    cut = tiles(*size, tile // SPACE_STRIDE, reach(vae.blocks))
    pixels = max(rows.size * columns.size for rows, columns in cut) * SPACE_STRIDE**2
    # Two frames before each convolution, at four sizes, and four frames in the making.
    history = 2 * (2 * vae.blocks * (1 + 1 / 2 + 1 / 4 + 1 / 16) + 1 + 1 / 8)
    working = TIME_STRIDE * 5.5
    cells = 4 * size[0] * size[1] * (20 + (window.frames if len(cut) > 1 else 0))
    return round(vae.width * (pixels * (history + working) + cells))
