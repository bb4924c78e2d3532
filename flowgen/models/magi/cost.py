"""What a MAGI video costs: its plan, its memory besides the KV cache, and its other work.

Each term of the memory counts tensors that are alive together. `scripts/trace_memory.py` checks
the sums against the real code.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from flowgen.caching.costs import Iteration
from flowgen.config.schema import SPACE_STRIDE, TIME_STRIDE
from flowgen.models.magi.config import (
    CHUNK,
    FREQUENCIES,
    NULL_ROWS,
    TILE_FRAMES,
    TransformerConfig,
    VaeConfig,
)
from flowgen.models.magi.schedule import MagiSettings, Schedule
from flowgen.models.magi.scheduler import MagiPass, MagiScheduler
from flowgen.models.magi.special_tokens import duration_rows, special_count
from flowgen.models.plan import VideoPlan
from flowgen.models.resources import (
    Footprint,
    Workload,
    chunk_runner_memory,
    most_rows,
    text_encoder_bytes,
    text_encoder_weights,
)


@dataclass(frozen=True, kw_only=True)
class MagiPlan(VideoPlan[MagiSettings]):
    config: TransformerConfig
    prompt_rows: Sequence[int]  # the token count of each prompt

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.settings)

    @property
    def windows(self) -> list[int]:
        return [0]

    def scheduler(self, window: int) -> MagiScheduler:
        return MagiScheduler(self.schedule)

    def signal(self, window: int) -> Callable[[Iteration, int | None], float]:
        return self.schedule.typical_change

    @property
    def latent_frames_per_chunk(self) -> int:
        return CHUNK

    def text_keys(self, current: MagiPass) -> int:
        if not current.condition.reads_prompt:
            return NULL_ROWS
        return self.text_rows[self.schedule.prompt_index(current.chunk)]

    @cached_property
    def text_rows(self) -> list[int]:
        special = special_count(self.schedule.sampler)
        return [min(special + rows, self.config.text_len) for rows in self.prompt_rows]

    def setup_flops(self) -> int:
        """Count the text's keys and values, and each step's adaLN gates."""
        config, settings = self.config, self.settings
        durations = duration_rows(settings.sampler, self.schedule.chunks)
        rows = NULL_ROWS + len(durations)
        if settings.distilled or settings.branches > 1:  # or no pass reads a prompt
            rows += sum(count - bool(durations) for count in self.text_rows)
        text = rows * config.dim * (config.text_dim + 2 * config.layers * config.kv_dim)
        time = (1 + settings.distilled) * (FREQUENCIES + config.cond_dim)
        gate = config.cond_dim * (time + config.text_dim + 2 * config.layers * config.dim)
        return 2 * (text + (settings.steps + 1) * (2 - settings.distilled) * gate)

    def paper_baseline(self) -> int:
        return sum(self._reference_passes())

    def _reference_passes(self) -> Iterator[int]:
        """Yield the reference's FLOPs by chunk and step. The papers omit clean passes and text."""
        config, schedule = self.config, self.schedule
        linear = 2 * self.chunk_tokens * config.layers * config.token_weights
        pair = 4 * self.chunk_tokens**2 * config.layers * config.dim
        for iteration in map(schedule.iteration, range(schedule.iterations)):
            for chunk, step in iteration.steps.items():
                whole = linear + pair * len(schedule.visible(chunk, step))
                if not schedule.settings.distilled:
                    yield 2 * whole + linear + pair
                else:
                    twice = chunk == min(iteration.steps) and schedule.nearly_clean(step)
                    yield whole + (linear + pair if twice else 0)


def footprint(
    config: TransformerConfig, vae: VaeConfig, schedule: Schedule, itemsize: int
) -> Footprint:
    settings, sampler = schedule.settings, schedule.sampler
    tokens, active = CHUNK * settings.frame_tokens, min(sampler.window_size, schedule.chunks)
    compresses = settings.kv.budget is not None and schedule.capacity < schedule.chunks
    runner = chunk_runner_memory(settings, config.shape, tokens, active, compresses, itemsize)
    halves = 2 if settings.image or settings.video else 1  # an input also needs the VAE's encoder
    coder = vae.depth * vae.embed_dim**2 * (4 * vae.attention + 2 * vae.mlp_ratio)
    rows = most_rows(settings.prompts.values(), 10, config.text_len)
    gates = config.layers * (2 - settings.distilled) * (settings.steps + 1) * 2 * config.dim * 4
    frames = max(TIME_STRIDE * CHUNK, sampler.prefix_frames if settings.video else 0)
    pixels = 3 * frames * settings.width * settings.height
    last = schedule.chunks - 2  # the last chunk after which a snapshot is saved
    middle = range(max(last - sampler.window_size, schedule.first), last + 1)
    live = (min(len(schedule.live_chunks(chunk)), schedule.capacity) for chunk in middle)
    return Footprint(
        pass_tokens=tokens,
        seen_keys=schedule.capacity * tokens,
        text_rows=min(len(settings.prompts), active + 1) * rows + NULL_ROWS,
        latent_frames=CHUNK * schedule.chunks,
        vae=round(halves * coder * itemsize),
        encoding=text_encoder_bytes(config.text_dim, len(settings.prompts), rows, 4),
        decoding=round(2.6 * 4 * pixels),
        runner=runner if middle else runner._replace(saved=0),
        held=gates + (active + 1) * tokens * 3 * config.head_dim,  # and the RoPE tables
        host=2 * pixels,
        saved_kv=max(live, default=0) / schedule.capacity,
    )


def workload(
    config: TransformerConfig, vae: VaeConfig, schedule: Schedule, itemsize: int
) -> Workload:
    """Describe a video's work. The constants are counts from `scripts/cost.py`."""
    settings = schedule.settings
    tokens, text = CHUNK * settings.frame_tokens, text_encoder_weights(config.text_dim)
    chunks = range(schedule.first, schedule.chunks)
    seen = tokens * fmean(
        min(len(schedule.visible(chunk, step)), schedule.capacity)
        for chunk in chunks[:: len(chunks) // 50 + 1]
        for step in range(settings.steps)
    )
    # The VAE's tiles are 32 cells wide and start every 24, and hold three latent frames.
    sides = (side // SPACE_STRIDE for side in (settings.width, settings.height))
    across, down = ([min(32, side - start) for start in range(0, side, 24)] for side in sides)
    tiles = [TILE_FRAMES * width * height for width in across for height in down]
    cells = sum(tiles) * CHUNK // TILE_FRAMES * len(chunks) * vae.depth * vae.embed_dim
    attention = vae.attention * (8 * vae.embed_dim + 4 * sum(n * n for n in tiles) / sum(tiles))
    prompts = sum(min(len(each) // 4, config.text_len) for each in settings.prompts.values())
    return Workload(
        pass_tokens=tokens,
        pass_branches=1,
        seen_keys=seen,
        convolution_flops=0,
        vae_flops=cells * (attention + 4 * vae.mlp_ratio * vae.embed_dim),
        vae_bytes=cells * 61 * itemsize,
        weight_bytes=2 * config.parameters,
        text_bytes=4 * text,
        text_flops=2 * text * prompts,
        slowest=1.65,  # the papers' times on an A800 are up to 1.62 times the estimate without it
    )
