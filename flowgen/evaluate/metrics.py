"""How close frames are to the plain sampler's, before any encoding."""

import math
from statistics import fmean
from typing import Any

import torch
from numpy import ndarray
from skimage.metrics import structural_similarity
from torch import Tensor

IDENTICAL = 100.0  # dB, for frames without any error; JSON has no infinity
MOVING = 10.5 / 255  # a pixel moves if a channel of the reference changes by over 10 levels
# As Wang and others defined it: a Gaussian window of 11 pixels.
SSIM = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
LPIPS_SIDE = 32  # the least that its network takes


def decibels(squared_error: float) -> float:
    return min(-10 * math.log10(squared_error), IDENTICAL) if squared_error else IDENTICAL


def psnr(frames: ndarray, reference: ndarray) -> float:
    """`Judge.measure`'s `psnr`, without its slower figures."""
    errors = (
        (made / 255 - plain / 255) ** 2 for made, plain in zip(frames, reference, strict=True)
    )
    return decibels(fmean(error.mean() for error in errors))


class Judge:
    """`lpips_problem` says why LPIPS is not measured, if it is not."""

    def __init__(self, device: torch.device, lpips: bool, side: int) -> None:
        self.device = device
        self.lpips: Any = None
        self.lpips_problem: str | None = "it was not asked for; see --lpips"
        if lpips and side < LPIPS_SIDE:
            self.lpips_problem = f"it needs frames of {LPIPS_SIDE} pixels a side"
        elif lpips:
            try:
                from torchmetrics.image import lpip

                self.lpips = lpip.LearnedPerceptualImagePatchSimilarity("alex", normalize=True)
                self.lpips_problem = None
            except ImportError:
                self.lpips_problem = "its packages are missing; install flowgen's lpips extra"
            except (OSError, RuntimeError) as error:
                self.lpips_problem = f"its network could not be loaded ({error})"

    @torch.inference_mode()
    def measure(self, frames: ndarray, reference: ndarray) -> dict[str, Any]:
        """Both are uint8 `[T, H, W, 3]`. One frame is held at a time."""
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
                moving = (plain - before).abs().amax(1) > MOVING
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
