"""Fit magi-mini's thresholds to its weights, and write them into presets/magi-mini.yaml.

    python -m scripts.mini.magi.tune

Each is the one that saves the share of FLOPs that the published preset saves on the 4.5B model.
"""

import random
from functools import partial

import torch

from flowgen.config.options import Options
from flowgen.engine.generate import sample
from scripts.mini.sampling import Mini
from scripts.mini.scenes import Subject
from scripts.mini.thresholds import fit_threshold, write_value

FRAMES = 168
# Published PFLOPs over those of the same preset at a threshold of 0, on MAGI-1 4.5B.
SHARES = {
    "teacache-slow": 129 / 139,
    "teacache-fast": 101 / 139,
    "flowcache-slow": 161 / 217,
    "flowcache-fast": 140 / 217,
    "motioncache-slow": 100 / 121,
    "motioncache-fast": 64 / 121,
}


def computed_share(mini: Mini, policy: str, threshold: float) -> float:
    options: Options = {"policy": policy, "frames": FRAMES}
    options["overrides"] = {"cache.threshold": threshold}
    settings, run = mini.start(Subject.draw(random.Random(0)).prompt, options)
    for _ in sample(mini.model.begin(settings, mini.model.encode_text(settings), run), run):
        pass
    return run.stats.flops / run.forecast.expected.flops


@torch.inference_mode()
def main() -> None:
    mini = Mini("magi-mini")
    for policy, share in SHARES.items():
        print(policy, end=": ")
        threshold = fit_threshold(partial(computed_share, mini, policy), share, 0.002, 0.1)
        write_value("magi-mini", policy, "threshold", threshold)


if __name__ == "__main__":
    main()
