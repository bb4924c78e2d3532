"""What a SkyReels video costs: its plan, its memory besides the KV cache, and its other work.

Each term of the memory counts tensors that are alive together. `scripts/trace_memory.py` checks
the sums against the real code.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import fmean

from flowgen.caching.costs import Iteration, linear_path_change
from flowgen.config.schema import PATCH_VALUES, TIME_STRIDE
from flowgen.models.plan import VideoPlan
from flowgen.models.resources import (
    Footprint,
    RunnerMemory,
    Workload,
    most_rows,
    text_encoder_bytes,
)
from flowgen.models.skyreels.schedule import (
    SkyReelsSettings,
    Window,
    distinct_timesteps,
    new_windows,
)
from flowgen.models.skyreels.scheduler import SkyReelsPass, SkyReelsScheduler
from flowgen.models.wan import cost as wan
from flowgen.models.wan.config import TransformerConfig, VaeConfig


@dataclass(frozen=True, kw_only=True)
class SkyReelsPlan(VideoPlan[SkyReelsSettings]):
    keeps_hidden_states = True

    config: TransformerConfig
    text_rows: int  # how many text keys cross-attention reads
    # The change of the adaLN modulation, by window, chunk and iteration. It depends only on the
    # timestep, so it is known beforehand once the weights are there.
    modulation_change: Callable[[Window, int | None, int], float] | None = None

    @cached_property
    def windows(self) -> list[Window]:
        return new_windows(self.settings)[1]

    @property
    def latent_frames_per_chunk(self) -> int:
        return self.settings.sampler.causal_block_size

    def text_keys(self, current: SkyReelsPass) -> int:
        return self.text_rows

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
        texts = self.settings.branches * (1 + len(self.settings.prompt_at))
        time = wan.time_flops(self.config, len(distinct_timesteps(self.settings)))
        return texts * wan.text_flops(self.config, self.text_rows) + time

    def paper_baseline(self) -> int:
        return sum(map(self._paper_window, self.windows))

    def _paper_window(self, window: Window) -> int:
        """Count every chunk and the text in every iteration, but only unmasked attention."""
        config, tokens = self.config, window.block * self.settings.frame_tokens
        total = wan.text_flops(config, config.text_len)
        for chunk in range(window.chunks):
            keys = tokens * (chunk + 1 if self.settings.causal else window.chunks)
            layer = sum(self.dit.layer_flops(tokens, tokens, keys, config.text_len))
            total += config.layers * layer + 2 * tokens * self.dit.patch_flops
        return window.iterations * self.settings.branches * total


def footprint(
    config: TransformerConfig, vae: VaeConfig, settings: SkyReelsSettings, itemsize: int, tile: int
) -> Footprint:
    windows, branches, budget = new_windows(settings)[1], settings.branches, settings.kv.budget
    window = max(windows, key=lambda each: each.frames)
    tokens, chunk = window.frames * settings.frame_tokens, window.block * settings.frame_tokens
    passing = branches * (chunk if settings.causal else tokens)
    # Residuals, embeddings, the RoPE table, and the latents with their solvers' copies.
    held = config.dim * (4 * branches + itemsize) + 4 * config.head_dim + 8 * 4 * PATCH_VALUES
    compressing = 0
    if budget is not None and window.chunks > budget + 1:
        compressing = wan.compression_bytes(config, passing, budget, itemsize)
    rows = most_rows(settings.texts.values(), 2, config.text_len)
    waiting = TIME_STRIDE * window.frames * itemsize if tile else 0
    return Footprint(
        pass_tokens=passing,
        seen_keys=branches * window.capacity(budget) * chunk if settings.causal else 0,
        text_rows=min(1 + len(settings.prompt_at), window.chunks) * branches * rows,
        latent_frames=sum(each.frames for each in windows),
        vae=wan.vae_weights(vae) * itemsize,
        encoding=text_encoder_bytes(config.text_dim, len(settings.texts), rows, itemsize),
        decoding=wan.decoding_values(vae, settings, window.frames, tile) * itemsize,
        runner=RunnerMemory(tokens * held, compressing),
        host=3 * settings.width * settings.height * (waiting + 3 * 4 * settings.clip_frames),
        keeps_runner=False,
    )


def workload(
    config: TransformerConfig, vae: VaeConfig, settings: SkyReelsSettings, itemsize: int
) -> Workload:
    """Describe a video's work. The constants are counts from `scripts/cost.py`."""
    windows = new_windows(settings)[1]
    window = windows[-1]
    chunk = window.block * settings.frame_tokens
    seen = fmean(chunk * (c + 1 if settings.causal else window.chunks) for c in window.sampled)
    # A later window encodes its overlap, which costs about half as much as decoding it.
    frames = sum(TIME_STRIDE * (each.frames + each.prefix * each.block / 2) - 3 for each in windows)
    return Workload(
        pass_tokens=chunk if settings.causal else chunk * window.chunks,
        pass_branches=settings.branches,
        seen_keys=seen,
        **wan.other_work(config, vae, settings, frames, settings.texts.values(), itemsize),
    )
