"""What a MAGI video costs: the FLOPs of its passes, and its memory besides the KV cache.

Each term of the memory counts tensors that are alive together. `scripts/trace_memory.py` checks
the sums against the real code.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from flowgen.attention.layout import Eviction
from flowgen.caching.costs import Iteration, IterationCost, TokenPass
from flowgen.config.schema import PATCH_VALUES, TIME_STRIDE
from flowgen.models.base import (
    FP8_ROUNDING,
    Footprint,
    MemorySavings,
    VideoPlan,
    text_encoder_bytes,
)
from flowgen.models.magi.config import CHUNK, FREQUENCIES, NULL_ROWS, TransformerConfig, VaeConfig
from flowgen.models.magi.schedule import MagiSettings, Schedule
from flowgen.models.magi.scheduler import MAIN, MagiScheduler, Pass, Work
from flowgen.models.magi.special_tokens import duration_rows, special_count


@dataclass(frozen=True, kw_only=True)
class MagiPlan(VideoPlan[MagiSettings]):
    config: TransformerConfig
    prompt_rows: Sequence[int]  # from the text encoder, for each span of time

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.settings)

    @property
    def windows(self) -> list[int]:
        return [0]

    def scheduler(self, window: int) -> MagiScheduler:
        return MagiScheduler(self.schedule)

    def signal(self, window: int) -> Callable[[Iteration, int | None], float]:
        return self.schedule.usual_change

    @property
    def tokens(self) -> int:
        return CHUNK * self.settings.frame_tokens

    @cached_property
    def text_rows(self) -> list[int]:
        special = special_count(self.schedule.sampler)
        return [min(special + rows, self.config.text_len) for rows in self.prompt_rows]

    def setup_flops(self) -> int:
        """What a video computes once: its text keys and values, and each step's gates."""
        config, settings = self.config, self.settings
        durations = duration_rows(settings.sampler, self.schedule.chunks)
        rows = NULL_ROWS + len(durations)
        if settings.distilled or settings.branches > 1:  # or no pass reads a prompt
            rows += sum(own - bool(durations) for own in self.text_rows)
        text = rows * config.dim * (config.text_dim + 2 * config.layers * config.kv_dim)
        time = (1 + settings.distilled) * (FREQUENCIES + config.cond_dim)
        gate = config.cond_dim * (time + config.text_dim + 2 * config.layers * config.dim)
        return 2 * (text + (settings.steps + 1) * (2 - settings.distilled) * gate)

    def cost(self, window: int, iteration: Iteration, passes: list[Work]) -> IterationCost:
        shares = dict.fromkeys(iteration.steps, 0.0)
        prices = dict.fromkeys(shares, 0)
        flops, partial = len(shares) * self.tokens * self._patch, []
        for job in passes:
            if isinstance(job, Eviction):
                flops += self._scoring(job)
            elif isinstance(job, Pass):
                tokens = self.tokens if job.tokens is None else len(job.tokens)
                flops += (price := tokens * self._token(job))
                if job.step is not None:
                    prices[job.chunk] += price
                if job.branch == MAIN and job.step is not None:
                    shares[job.chunk] = tokens / self.tokens
                    if job.tokens is not None:
                        partial.append(TokenPass(job.chunk, job.tokens, self.tokens, 1))
        return IterationCost(flops, shares, prices, flops - sum(prices.values()), partial)

    def paper_baseline(self) -> int:
        return sum(self._reference_passes())

    def _reference_passes(self) -> Iterator[int]:
        """Every denoising pass of the reference. The papers leave out clean passes and the text."""
        config, schedule = self.config, self.schedule
        linear = 2 * self.tokens * config.layers * config.token_weights
        pair = 4 * self.tokens**2 * config.layers * config.dim
        for iteration in map(schedule.iteration, range(schedule.iterations)):
            for chunk, step in iteration.steps.items():
                whole = linear + pair * len(schedule.visible(chunk, step))
                if not schedule.settings.distilled:
                    yield 2 * whole + linear + pair
                else:
                    twice = chunk == min(iteration.steps) and schedule.nearly_clean(step)
                    yield whole + twice * (linear + pair)

    def _token(self, job: Pass) -> int:
        config = self.config
        text = self.text_rows[self.schedule.span(job.chunk)] if job.reads_prompt else NULL_ROWS
        keys = len(job.slots) * self.tokens + text
        layer = 2 * config.token_weights + 4 * config.dim * keys
        last = 4 * config.dim * config.kv_dim if job.keys_only else layer
        ends = (job.step is None) + bool(job.weight)  # a clean chunk's embedding, and the head
        return (config.layers - 1) * layer + last + ends * self._patch

    def _scoring(self, eviction: Eviction) -> int:
        settings = self.settings
        if settings.kv.budget is None:
            return 0
        queries = settings.kv.queries(self.tokens, settings.frame_tokens)
        return 2 * queries * eviction.finished * self.tokens * self.config.dim * self.config.layers

    @property
    def _patch(self) -> int:
        """One token through the embedding, or through the head."""
        return 2 * PATCH_VALUES * self.config.dim


def footprint(
    config: TransformerConfig,
    vae: VaeConfig,
    schedule: Schedule,
    itemsize: int,
    savings: MemorySavings,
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


def _working(
    config: TransformerConfig, schedule: Schedule, itemsize: int, savings: MemorySavings
) -> int:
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
