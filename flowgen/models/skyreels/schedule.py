"""SkyReels' settings and sigmas, a video's windows, and which chunk takes which step when."""

import math
from array import array
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Literal

from pydantic import Field, field_validator

from flowgen.caching.costs import Iteration
from flowgen.config.schema import TIME_STRIDE, Settings
from flowgen.config.validation import Section
from flowgen.errors import InputError
from flowgen.models.wan.config import latent_frames, pixel_frames

MAX_WINDOW = 4093  # frames; upstream's RoPE table ends at 1024 latent frames

WAITING = 999  # the timestep of a chunk that has not started
FINISHED = 0


class SamplerSettings(Section):
    attention: Literal["block_causal", "full"] = Field(
        default="block_causal", description="Whether attention is masked to hide later chunks"
    )
    causal_block_size: int = Field(
        default=5, ge=1, le=1024, description="Latent frames in a chunk, each four video frames"
    )
    ar_step: int = Field(
        default=5,
        ge=0,
        le=1000,
        description="Steps by which a chunk trails the one before; 0 is synchronous",
    )
    base_num_frames: int = Field(
        default=97, ge=1, le=MAX_WINDOW, description="Frames in a window: 4k + 1, in whole chunks"
    )
    overlap_history: int = Field(
        default=17,
        ge=1,
        le=MAX_WINDOW,
        description="Frames that a window takes from the one before: 4k + 1, a chunk or more",
    )
    addnoise_condition: int = Field(
        default=20, ge=0, le=999, description="Noise on a window's given frames, in thousandths"
    )
    shift: float = Field(
        default=8, ge=0.1, le=100, description="How far the steps crowd towards high noise"
    )

    @field_validator("base_num_frames", "overlap_history")
    @classmethod
    def _holds_whole_latent_frames(cls, frames: int) -> int:
        if extra := (frames - 1) % TIME_STRIDE:
            below = frames - extra
            raise ValueError(f"it must be 4k + 1, such as {below} or {below + TIME_STRIDE}")
        return frames


class SkyReelsSettings(Settings):
    sampler: SamplerSettings = Field(default_factory=SamplerSettings)

    @property
    def branches(self) -> int:
        return 2 if self.guidance > 1 else 1

    @property
    def causal(self) -> bool:
        return self.sampler.attention == "block_causal"

    def stored_chunks(self, window: "Window") -> int:
        """Return the KV cache's size in chunks."""
        is_read = self.causal and self.reads_cached_keys(window.chunks)
        return window.capacity(self.kv.budget) if is_read else 0

    @property
    def clip_frames(self) -> int:
        return self.sampler.overlap_history

    @property
    def texts(self) -> dict[str, str]:
        """Return the first prompt of each CFG branch, and then the later prompts, by name."""
        both = [("prompt", self.prompt), ("negative prompt", self.negative)]
        return dict(both[: self.branches]) | self.prompts


@cache
def flow_sigmas(steps: int, shift: float) -> tuple[tuple[float, ...], tuple[int, ...]]:
    """Return the solver's `steps + 1` sigmas and the DiT's `steps` timesteps, as upstream's."""
    start = array("f", [0.999])[0]
    grid = (start * (1 - step / steps) for step in range(steps))
    sigmas = [shift * u / (1 + (shift - 1) * u) for u in grid]
    return (*array("f", sigmas), 0.0), tuple(int(1000 * sigma) for sigma in sigmas)


def distinct_timesteps(settings: SkyReelsSettings) -> list[int]:
    step_timesteps = flow_sigmas(settings.steps, settings.sampler.shift)[1]
    return sorted({*step_timesteps, WAITING, FINISHED, settings.sampler.addnoise_condition})


@dataclass(frozen=True)
class Window:
    """The chunks that are sampled together. The first `prefix` and last `suffix` are given."""

    chunks: int
    prefix: int
    block: int  # latent frames in a chunk
    lag: int  # steps by which a chunk trails the one before
    step_timesteps: tuple[int, ...]
    prefix_noise: int  # in thousandths, and so also the prefix's timestep
    suffix: int = 0  # 1 for an end image, which is held clean and never decoded
    clean: int = 0  # 1 for a start image that is held clean as the first frame of a larger chunk

    @property
    def frames(self) -> int:
        return self.chunks * self.block

    @property
    def sampled(self) -> range:
        """Return the chunks that start as noise."""
        return range(self.prefix, self.chunks - self.suffix)

    @property
    def iterations(self) -> int:
        return len(self.step_timesteps) + (len(self.sampled) - 1) * self.lag

    def capacity(self, budget: int | None) -> int:
        """Return the KV cache's peak size in chunks, which it reaches when a chunk starts."""
        if budget is None:
            return self.chunks
        held = [self.prefix]
        for chunk in self.sampled:
            oldest = min(self.iteration((chunk - self.prefix) * self.lag, 1).steps)
            held.append(min(oldest, budget) + chunk + 1 - oldest)
        return max(held)

    def span(self, first: int, last: int | None = None) -> range:
        """Return the latent frames of a chunk, or of the chunks from `first` to `last`."""
        return range(first * self.block, ((first if last is None else last) + 1) * self.block)

    def step(self, chunk: int, index: int) -> int:
        """Return a chunk's step in an iteration: negative while it waits, too large once done."""
        return index - (chunk - self.prefix) * self.lag

    def timestep(self, chunk: int, index: int) -> int:
        if chunk < self.prefix:
            return self.prefix_noise
        if chunk not in self.sampled:
            return FINISHED
        step = self.step(chunk, index)
        if step < 0:
            return WAITING
        return self.step_timesteps[step] if step < len(self.step_timesteps) else FINISHED

    def timesteps(self, index: int) -> list[int]:
        return [self.timestep(chunk, index) for chunk in range(self.chunks)]

    def frame_timesteps(self, first: int, timesteps: list[int]) -> tuple[int, ...]:
        """Spread the timesteps of the chunks from `first` on: one for all frames, or one each."""
        each = [timestep for timestep in timesteps for _ in range(self.block)]
        if first == 0:
            each[: self.clean] = [FINISHED] * self.clean
        return tuple(each[:1] if len(set(each)) == 1 else each)

    def iteration(self, index: int, branches: int) -> Iteration:
        steps = {chunk: self.step(chunk, index) for chunk in self.sampled}
        active = {
            chunk: step for chunk, step in steps.items() if 0 <= step < len(self.step_timesteps)
        }
        return Iteration(index, self.iterations, active, len(self.step_timesteps) - 1, branches)


def plan_windows(settings: SkyReelsSettings) -> list[Window]:
    """Return the windows that make at least `settings.frames` frames from whole chunks."""
    sampler = settings.sampler
    block = sampler.causal_block_size
    step_timesteps = flow_sigmas(settings.steps, sampler.shift)[1]

    base, overlap = latent_frames(sampler.base_num_frames), latent_frames(sampler.overlap_history)

    def window(frames: int, prefix: int) -> Window:
        lag = min(sampler.ar_step, settings.steps)
        noise = sampler.addnoise_condition if prefix else 0
        chunks = max(math.ceil(frames / block), prefix + 1)
        return Window(chunks, prefix, block, lag, step_timesteps, noise)

    # A clip's end is the first window's overlap, and an image its first latent frame.
    length = latent_frames(settings.frames + (sampler.overlap_history if settings.video else 0))
    first = overlap // block if settings.video else int(bool(settings.image) and block == 1)
    windows = [window(length, first)]
    if settings.video or windows[0].frames > base:
        _check_joins(sampler, several=windows[0].frames > base)
        windows = [
            window(min(base, length - start), overlap // block if start else first)
            for start in range(0, max(length - overlap, 1), base - overlap)
        ]
    if settings.image and block > 1:
        windows[0] = replace(windows[0], clean=1)
    if settings.end_image is not None:
        windows[-1] = replace(windows[-1], chunks=windows[-1].chunks + 1, suffix=1)
    return windows


def new_windows(settings: SkyReelsSettings) -> tuple[int, list[Window]]:
    """Return how many windows are reused whole, and the rest. Reused chunks join the prefix."""
    windows = plan_windows(settings)
    for number, window in enumerate(windows):
        chunks = chunk_frames(settings, number, window)
        given = sum(chunk.stop <= settings.reused_frames for chunk in chunks)
        if given < window.sampled.stop:
            break
    if given > window.prefix:
        noise = settings.sampler.addnoise_condition
        window = replace(window, prefix=given, prefix_noise=noise, clean=0)
    return number, [window, *windows[number + 1 :]]


def generated_frames(settings: SkyReelsSettings) -> int:
    windows = plan_windows(settings)
    shared = (len(windows) - (settings.video is None)) * settings.sampler.overlap_history
    return sum(pixel_frames(window.frames - window.suffix) for window in windows) - shared


def chunk_frames(settings: SkyReelsSettings, number: int, window: Window) -> list[range]:
    """Return the video frames that each chunk of a window covers. A clip's are negative."""
    overlap = settings.sampler.overlap_history
    start = number * (settings.sampler.base_num_frames - overlap)
    if settings.video:
        start -= overlap
    edges = [max(pixel_frames(chunk * window.block), 0) for chunk in range(window.chunks + 1)]
    return [range(start + first, start + stop) for first, stop in pairwise(edges)]


def _check_joins(sampler: SamplerSettings, several: bool) -> None:
    block = sampler.causal_block_size
    base, overlap = latent_frames(sampler.base_num_frames), latent_frames(sampler.overlap_history)
    if several and base % block:
        valid = (n for n in (base - base % block, base - base % block + block) if n)
        raise InputError(
            f"sampler.base_num_frames={sampler.base_num_frames} is {base} latent frames, which "
            f"sampler.causal_block_size={block} does not divide. Set the window to "
            f"{' or '.join(str(pixel_frames(n)) for n in valid)} frames, or change the block size."
        )
    if overlap >= base:
        raise InputError(
            f"sampler.overlap_history={sampler.overlap_history} leaves no new frames in a window "
            f"of sampler.base_num_frames={sampler.base_num_frames}. Make the window longer than "
            "the overlap."
        )
    if overlap < block:
        raise InputError(
            f"sampler.overlap_history={sampler.overlap_history} is less than one chunk of "
            f"sampler.causal_block_size={block}, so the windows would be unrelated. Set it to "
            f"{pixel_frames(block)} or more."
        )
