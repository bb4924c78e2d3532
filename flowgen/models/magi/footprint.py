"""The memory that MAGI takes besides its keys and values.

Each term counts tensors that are alive together. `scripts/trace_memory.py` checks the sums
against the real code.
"""

from flowgen.engine.memory import FP8_ROUNDING, Footprint, Savings, text_encoder_bytes
from flowgen.models.geometry import PATCH_VALUES, TIME_STRIDE
from flowgen.models.magi.config import CHUNK, NULL_ROWS, TransformerConfig
from flowgen.models.magi.schedule import Schedule
from flowgen.models.magi.vae_config import VaeConfig


def footprint(
    config: TransformerConfig, vae: VaeConfig, schedule: Schedule, itemsize: int, savings: Savings
) -> Footprint:
    settings, dim = schedule.settings, config.dim
    tokens, active = (
        CHUNK * settings.frame_tokens,
        min(schedule.sampler.window_size, schedule.chunks),
    )
    layer = config.token_weights + 2 * dim * (config.kv_dim + config.cond_dim)
    halves = 2 if settings.image or settings.video else 1
    coder = vae.depth * vae.embed_dim**2 * (4 * vae.attention + 2 * vae.mlp_ratio)
    rows = min(max(len(p.encode()) for p in settings.prompts.values()) + 10, config.text_len)

    text = min(len(settings.prompts), active + 1) * rows + NULL_ROWS
    gates = (2 - settings.distilled) * (settings.steps + 1) * 2 * dim * 4
    held = config.layers * (2 * text * config.kv_dim * itemsize + gates)
    latents = tokens * PATCH_VALUES * 4
    sampler = latents * (1 + active * (4 if settings.cache.predicts else 3))
    queries = 0
    if settings.kv.budget is not None and schedule.capacity < schedule.chunks:
        queries = (
            config.layers * settings.kv.queries(tokens, settings.frame_tokens) * dim * itemsize
        )
    embedded = active * tokens * dim * 4
    held += sampler + queries + embedded + (active + 1) * tokens * 3 * config.head_dim

    frames = max(TIME_STRIDE * CHUNK, schedule.sampler.prefix_frames * bool(settings.video))
    pixels = 3 * frames * settings.width * settings.height
    last = schedule.chunks - 2  # the last chunk after which a snapshot is saved
    middle = range(max(last - schedule.sampler.window_size, schedule.first), last + 1)
    saved = max((min(len(schedule.alive(chunk)), schedule.capacity) for chunk in middle), default=0)
    return Footprint(
        layer=layer * itemsize,
        fixed=4 * (config.parameters - config.layers * layer) + round(halves * coder * itemsize),
        stages={
            "text": text_encoder_bytes(config.text_dim, len(settings.prompts), rows, 4),
            "denoise": held + _working(config, schedule, itemsize, savings),
            "decode": held + round(2.6 * 4 * pixels),
        },
        keeps_kv=True,
        host=2 * pixels,
        latents=schedule.chunks * latents,
        snapshot=(sampler + queries) * bool(middle),
        saved_kv=saved / schedule.capacity,
    )


def _working(config: TransformerConfig, schedule: Schedule, itemsize: int, savings: Savings) -> int:
    """The most that an iteration takes on top of what is held."""
    settings, dim = schedule.settings, config.dim
    tokens = CHUNK * settings.frame_tokens
    hidden = (4 if config.gated else 2) * config.ffn_dim * itemsize // savings.ffn_slices
    hidden *= FP8_ROUNDING if settings.engine.fp8 else 1
    feed_forward = tokens * (dim * 4 * itemsize + hidden)
    attention = tokens * dim * (14 + 4 * itemsize)
    if savings.kv_bits:  # one layer's, widened again
        seen = 2 * schedule.capacity * tokens * config.kv_dim * itemsize
        attention = max(attention, tokens * dim * 4 * itemsize + round(1.3 * seen))
    clean = tokens * dim * 4  # a finished chunk's embedding
    signals = 0
    if settings.cache.signal_source == "embedding":  # the last iteration's, and a difference
        signals = (min(schedule.sampler.window_size, schedule.chunks) + 2) * tokens * dim * 4
    return max(clean + max(feed_forward, attention), signals)
