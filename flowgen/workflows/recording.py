"""Records a video's frames and per-token reuse, and measures its fidelity to a reference video."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from skimage.metrics import structural_similarity
from torch import Tensor

from flowgen.attention.plugged import AttentionKernel
from flowgen.caching.costs import IterationCost, RunStats
from flowgen.caching.policy import Policy
from flowgen.config.schema import Settings
from flowgen.engine.latent_store import Piece
from flowgen.engine.report import Report
from flowgen.engine.request import Request
from flowgen.engine.trace import Trace
from flowgen.listener import Listener
from flowgen.models.network import Segment
from flowgen.pipeline import Pipeline

MAX_PSNR = 100.0  # dB, for frames without any error; JSON has no infinity
MOTION_THRESHOLD = 10.5 / 255  # a pixel moves if a reference channel changes by over 10 levels
# As Wang and others defined it: a Gaussian window of 11 pixels.
SSIM = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
LPIPS_MIN_SIDE = 32  # the least that its network takes


@dataclass(frozen=True)
class Recording:
    """A finished video, with its frames memory-mapped from disk."""

    report: Report
    stats: RunStats
    frames: np.ndarray  # uint8 [T, H, W, 3]
    # float32 [T, rows, columns]: the share of its steps on which each token was computed.
    computed: np.ndarray

    @property
    def seconds(self) -> float:
        """Return the time from text embeddings to frames.

        The text encoder is left out, since only the first run of a prompt has to wait for it.
        """
        return sum(self.report["latency_s"][stage] for stage in ("denoise", "decode"))

    @property
    def steps(self) -> int:
        return self.report["settings"]["steps"]


def record(
    pipeline: Pipeline,
    request: Request,
    plain: Settings,
    file: Path,
    listener: Listener | None,
    policy: Policy | None = None,
    trace: Callable[[dict[str, Any]], None] | None = None,
    keep: Callable[[Piece], None] | None = None,
    kernel: AttentionKernel | None = None,
) -> Recording:
    """Run `request` on the same noise as `plain`, and store the raw frames in `file`.

    `trace` gets each line of the run's trace, and `keep` each piece of its latents.
    """
    started, settings = time.perf_counter(), request.settings
    entries: list[tuple[int, IterationCost]] = []
    run = pipeline.start(
        request,
        listener,
        noise_of=plain,
        policy=policy,
        kernel=kernel,
        trace=Trace(trace) if trace else None,
        on_iteration=lambda window, entry: entries.append((window, entry)),
    )
    places: list[tuple[int, int, int]] = []

    def segments() -> Iterator[Segment]:
        for segment in pipeline.stream(request, run):
            if keep and segment.latents.numel():
                keep((segment.window, segment.latents))
            places.extend((segment.window, *place) for place in segment.places)
            yield segment

    frames = stored_frames(segments(), file, settings)

    # For each window and chunk, how far each token's compute count lies from the chunk's mean.
    deviations: dict[tuple[int, int], Any] = defaultdict(float)
    for window, entry in entries:
        for chunk, tokens, size, weight in entry.token_passes:
            counts = torch.bincount(tokens.cpu(), minlength=size).float() * weight
            deviations[window, chunk] += counts - counts.mean()

    def share(window: int, chunk: int, frame: int) -> Tensor:
        total = torch.full(settings.grid, sum(run.stats.shares.get((window, chunk), [0.0])))
        if (window, chunk) in deviations:
            total += deviations[window, chunk].view(-1, *settings.grid)[frame]
        return total / settings.steps

    return Recording(
        report=pipeline.report(request, run, time.perf_counter() - started, None),
        stats=run.stats,
        frames=frames,
        computed=torch.stack([share(*place) for place in places]).numpy(),
    )


def stored_frames(segments: Iterable[Segment], file: Path, settings: Settings) -> ndarray:
    """Write a video's raw frames to a new file, and return them memory-mapped."""
    file.unlink(missing_ok=True)  # an earlier video's may still be mapped
    with file.open("wb") as stream:  # writing to a memory map would crash on a full disk
        for segment in segments:
            stream.write(segment.frames.numpy().data)
    shape = (settings.frames, settings.height, settings.width, 3)
    return np.memmap(file, np.uint8, "r", shape=shape)


def decibels(squared_error: float) -> float:
    return min(-10 * math.log10(squared_error), MAX_PSNR) if squared_error else MAX_PSNR


def psnr(frames: ndarray, reference: ndarray) -> float:
    """Return the PSNR as `Metrics.measure` does, without computing its slower metrics."""
    errors = (
        (made / 255 - plain / 255) ** 2 for made, plain in zip(frames, reference, strict=True)
    )
    return decibels(fmean(error.mean() for error in errors))


def _lpips() -> Any:
    from torchmetrics.image import lpip

    return lpip.LearnedPerceptualImagePatchSimilarity("alex", normalize=True)


def lpips_problem(side: int) -> str | None:
    """Return why LPIPS cannot be measured on frames with this shorter side, if it cannot."""
    if side < LPIPS_MIN_SIDE:
        return f"it needs frames of {LPIPS_MIN_SIDE} pixels a side"
    try:
        _lpips()
    except ImportError:
        return "its packages are missing; install flowgen's lpips extra"
    except (OSError, RuntimeError) as error:
        return f"its network could not be loaded ({error})"
    return None


class Metrics:
    """PSNR, SSIM and optional LPIPS."""

    def __init__(self, device: torch.device, lpips: bool) -> None:
        self.device, self.lpips = device, _lpips() if lpips else None

    @torch.inference_mode()
    def measure(self, frames: ndarray, reference: ndarray) -> dict[str, Any]:
        """Compare two uint8 `[T, H, W, 3]` videos, holding one frame at a time in memory."""
        errors, ssim, lpips = [], [], []
        moving_error, moving_pixels, before = 0.0, 0, None
        for pair in zip(frames, reference, strict=True):
            made, plain = map(self._image, pair)
            error = (made - plain).square().mean(1)
            errors.append(float(error.mean()))
            ssim.append(float(structural_similarity(*pair, **SSIM)) if errors[-1] else 1.0)
            if self.lpips is not None:
                lpips.append(float(self.lpips.to(self.device)(made, plain)))
                self.lpips.reset()
            if before is not None:
                moving = (plain - before).abs().amax(1) > MOTION_THRESHOLD
                moving_error += float(error[moving].sum())
                moving_pixels += int(moving.sum())
            before = plain
        return {
            "psnr": decibels(fmean(errors)),
            "psnr_moving": decibels(moving_error / moving_pixels) if moving_pixels else None,
            "ssim": fmean(ssim),
            "lpips": fmean(lpips) if lpips else None,
            "per_frame": {
                "psnr": list(map(decibels, errors)),
                "ssim": ssim,
                "lpips": lpips or None,
            },
        }

    def _image(self, frame: ndarray) -> Tensor:
        return torch.tensor(frame, device=self.device).permute(2, 0, 1)[None] / 255
