"""Fit skyreels-mini's presets to its weights, and write the values into its file of presets.

    python -m scripts.mini.skyreels.tune

As in TeaCache, a quartic maps the change in the timestep modulation to the change in the residual.
Each threshold is then the one whose share of computed work is nearest to the published preset's.
"""

import random
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from flowgen.caching.policy import NoCache, uncached
from flowgen.caching.predictors import Predictor
from flowgen.caching.signals import relative_change
from flowgen.config.options import Options
from flowgen.engine.forecast import forecast
from flowgen.engine.generate import sample
from flowgen.engine.loop import SamplingLoop
from flowgen.engine.run import Run
from flowgen.models.network import Generation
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


def begin(mini: Mini, seed: int, options: Options) -> tuple[Generation, Run]:
    settings, run = mini.start(Subject.draw(random.Random(seed)).prompt, options | {"seed": seed})
    return mini.model.begin(settings, mini.model.encode_text(settings), run), run


def fit_polynomial(mini: Mini, seeds: range) -> list[float]:
    signals, changes = [], []
    for seed in seeds:
        generation, _ = begin(mini, seed, {"policy": "flowcache"})  # for its signal
        plan = generation.plan
        runner = generation.runner(0, plan.scheduler(plan.windows[0]))
        scheduler = replace(plan, settings=uncached(plan.settings)).scheduler(plan.windows[0])
        before: dict[int, Tensor] = {}
        for iteration, _ in SamplingLoop(NoCache(), scheduler, runner, Predictor(runner)).run():
            for chunk in iteration.steps:
                if chunk in before:
                    signals.append(runner.change(chunk))
                    changes.append(relative_change(runner.residual(chunk), before[chunk]))
                before[chunk] = runner.residual(chunk).clone()
    return [float(f"{value:.6g}") for value in np.polyfit(signals, changes, 4)]


def computed_share(mini: Mini, policy: str, polynomial: list[float], threshold: float) -> float:
    overrides = {"cache.polynomial": polynomial, "cache.threshold": threshold}
    shares = []
    for seed in range(2):
        generation, run = begin(mini, seed, {"policy": policy, "overrides": overrides})
        if (counted := forecast(generation.plan)).certain:
            return counted.expected.reuse()["computed_fraction"]
        next(sample(generation, run))
        shares.append(run.stats.reuse()["computed_fraction"])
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
