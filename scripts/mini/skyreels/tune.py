"""Fit skyreels-mini's presets to its weights, and write the values into its file of presets.

    python -m scripts.mini.skyreels.tune

As in TeaCache, a quartic maps the change in the timestep modulation to the change in the residual.
Each threshold is then the one whose share of computed work is nearest to the published preset's.
"""

import random
from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from flowgen.cache.signals import relative_change
from flowgen.models.skyreels.sampler import WindowSampler
from flowgen.models.skyreels.sampling import Sampling
from flowgen.models.skyreels.schedule import plan_windows
from flowgen.settings.resolve import Options
from scripts.mini.sampling import Mini
from scripts.mini.scenes import Subject
from scripts.mini.thresholds import fit_threshold, write_value

# Published PFLOPs over those of the same engine without reuse, on SkyReels-V2 1.3B.
SHARES = {
    "teacache-slow": 138 / 270,
    "teacache-fast": 116 / 270,
    "flowcache-slow": 22.5 / 50,
    "flowcache-fast": 17.5 / 50,
    "motioncache-slow": 19 / 50,
    "motioncache-fast": 16 / 50,
}


def begin(mini: Mini, seed: int, options: Options) -> Sampling:
    settings, run = mini.start(Subject.draw(random.Random(seed)).prompt, options | {"seed": seed})
    prompts = mini.model.encode(settings.texts.values())
    return Sampling(mini.model.transformer, settings, prompts, run)


def fit_polynomial(mini: Mini, seeds: range) -> list[float]:
    signals, changes = [], []
    for seed in seeds:
        sampling = begin(mini, seed, {"policy": "none"})
        window = plan_windows(sampling.video.settings)[0]
        sampler = WindowSampler(sampling.video, window, sampling.draw(window.frames))
        before: dict[int, Tensor] = {}
        for iteration, _ in sampler.run(sampling.draw):
            residuals = sampler.denoiser.predictor.residuals.split(window.block, dim=1)
            for chunk in iteration.steps:
                if chunk in before:
                    signals.append(sampling.video.times.change(window, chunk, iteration.index))
                    changes.append(relative_change(residuals[chunk], before[chunk]))
                before[chunk] = residuals[chunk].clone()
    return [float(f"{value:.6g}") for value in np.polyfit(signals, changes, 4)]


def computed_share(mini: Mini, policy: str, polynomial: list[float], threshold: float) -> float:
    overrides = {"cache.polynomial": polynomial, "cache.threshold": threshold}
    shares = []
    for seed in range(2):
        sampling = begin(mini, seed, {"policy": policy, "overrides": overrides})
        if sampling.run.forecast.certain:
            return sampling.run.forecast.expected.reuse()["computed_fraction"]
        sampling.window(0, plan_windows(sampling.video.settings)[0], None)
        shares.append(sampling.run.ledger.reuse()["computed_fraction"])
    return fmean(shares)


@torch.inference_mode()
def main() -> None:
    mini = Mini("skyreels-mini")
    polynomial = fit_polynomial(mini, range(4))
    print(f"polynomial: {polynomial}")
    write_value("skyreels-mini", "published", "polynomial", polynomial)
    for policy, target in SHARES.items():
        print(policy, end=": ")
        threshold = fit_threshold(
            partial(computed_share, mini, policy, polynomial), target, 0.01, 2
        )
        write_value("skyreels-mini", policy, "threshold", threshold)


if __name__ == "__main__":
    main()
