"""The work and the memory of Wan's networks. The constants are counts from `scripts/cost.py`."""

from collections.abc import Iterable
from typing import Any

from flowgen.config.schema import PATCH_VALUES, SPACE_STRIDE, TIME_STRIDE, Settings
from flowgen.models.resources import (
    Footprint,
    RunnerMemory,
    most_rows,
    query_bytes,
    text_encoder_bytes,
    text_encoder_weights,
)
from flowgen.models.wan.config import TransformerConfig, VaeConfig, latent_frames, reach, tiles


def text_flops(config: TransformerConfig, rows: int) -> int:
    """Count the FLOPs that give one prompt its keys and values in every layer."""
    return 2 * rows * config.dim * (config.text_dim + (1 + 2 * config.layers) * config.dim)


def time_flops(config: TransformerConfig, timesteps: int) -> int:
    """Count the FLOPs of the adaLN modulation of this many timesteps."""
    dim = config.dim
    fps = 14 * dim * dim if config.fps_branch else 0
    return timesteps * 2 * dim * (config.freq_dim + 7 * dim) + fps


def compression_bytes(config: TransformerConfig, tokens: int, budget: int, itemsize: int) -> int:
    """Return the peak activations of compressing the history behind a pass of `tokens`."""
    return tokens * config.dim * (4 + 5 * itemsize + 4 * (budget + 1)) + 2**27


def vae_weights(vae: VaeConfig) -> int:
    return 3450 * (1 + vae.blocks) * vae.width**2


def decoding_work(vae: VaeConfig, pixels: float) -> tuple[float, float]:
    """Return the FLOPs of the decoder's convolutions, and the values that it reads and writes."""
    scale = pixels * vae.width * (1 + vae.blocks)
    return 219 * scale * vae.width, 21.5 * scale


def history_values(vae: VaeConfig, pixels: int) -> int:
    """Count the two frames that the decoder keeps before each convolution, at four resolutions."""
    return round(
        vae.width * pixels * 2 * (2 * vae.blocks * (1 + 1 / 2 + 1 / 4 + 1 / 16) + 1 + 1 / 8)
    )


def decoding_values(vae: VaeConfig, settings: Settings, frames: int, tile: int) -> int:
    """Return the VAE decoder's peak activations, in values. The encoder needs fewer."""
    size = (settings.height // SPACE_STRIDE, settings.width // SPACE_STRIDE)
    tiling = tiles(*size, tile // SPACE_STRIDE, reach(vae.blocks))
    pixels = max(rows.size * columns.size for rows, columns in tiling) * SPACE_STRIDE**2
    working = TIME_STRIDE * 5.5  # of the four frames that are being decoded
    cells = 4 * size[0] * size[1] * (20 + (frames if len(tiling) > 1 else 0))
    return history_values(vae, pixels) + round(vae.width * (pixels * working + cells))


def other_work(
    config: TransformerConfig,
    vae: VaeConfig,
    settings: Settings,
    frames: float,
    texts: Iterable[str],
    itemsize: int,
) -> dict[str, Any]:
    """Return the fields of a `Workload` for loading, the prompts, and decoding so many frames."""
    flops, values = decoding_work(vae, frames * settings.width * settings.height)
    encoder = text_encoder_weights(config.text_dim)
    tokens = sum(min(len(text.encode()) // 3, config.text_len) for text in texts)
    return {
        "convolution_flops": flops,
        "vae_flops": 0,
        "vae_bytes": values * itemsize,
        "weight_bytes": 4 * config.parameters,
        "text_bytes": 2 * encoder,
        "text_flops": 2 * encoder * tokens,
    }


def rolling_footprint(
    config: TransformerConfig,
    vae: VaeConfig,
    settings: Settings,
    itemsize: int,
    *,
    block: int,
    cached: int,
    moved_sinks: int,
    budget: int | None,
) -> Footprint:
    """Return the memory of a run with `CausalDit` and `ChunkDecoder`.

    A chunk has `block` latent frames and the KV cache `cached`. The keys of `moved_sinks` are held
    twice, and `budget` is that of a history that is compressed.
    """
    frame, scoring = settings.frame_tokens, 0
    if budget:
        scoring = query_bytes(settings, config.shape, block * frame, itemsize)
        scoring += compression_bytes(config, block * frame, budget, itemsize)
    history = history_values(vae, settings.width * settings.height) * itemsize
    rows = most_rows(settings.prompts.values(), 2, config.text_len)
    return Footprint(
        # Any video may be steered, and so need a pass over all that the cache holds.
        pass_tokens=cached * frame,
        seen_keys=cached * frame,
        text_rows=rows,
        latent_frames=latent_frames(settings.frames),
        vae=vae_weights(vae) * itemsize,
        encoding=text_encoder_bytes(config.text_dim, 1, rows, itemsize),
        decoding=decoding_values(vae, settings, block, 0) * itemsize - history,
        runner=RunnerMemory(moved_sinks * frame * config.layers * config.dim * itemsize, scoring),
        held=history,
        host=latent_frames(settings.reused_frames) * frame * PATCH_VALUES * 4,
        decodes_ahead=True,
    )
