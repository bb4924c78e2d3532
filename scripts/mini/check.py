"""Measure the mini model: does it draw what is asked, and what does each preset cost and keep?

    python -m scripts.mini.check

The exit status is 1 if a target is missed.
"""

import argparse
import random
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import fmean

from torch import Tensor

from flowgen.settings.presets import preset_names
from flowgen.settings.resolve import Options
from scripts.mini.judge import judge
from scripts.mini.sampling import Mini
from scripts.mini.scenes import COLOURS, DIRECTIONS, Subject

CORRECT, FEWER_FLOPS = 0.8, 2.5  # the targets, for `none` and for `motioncache-fast`
FIRST_SEED = 1000  # tuning uses seeds below this


def balanced_subjects(count: int) -> list[Subject]:
    """Every pairing of colour and direction comes once before any comes twice."""
    rng = random.Random(FIRST_SEED)
    pairs = rng.sample(list(product(COLOURS, DIRECTIONS)), len(COLOURS) * len(DIRECTIONS))
    drawn = (Subject.draw(rng) for _ in range(count))
    return [
        Subject(pairs[n % len(pairs)][0], other.shape, pairs[n % len(pairs)][1], other.scene)
        for n, other in enumerate(drawn)
    ]


def psnr(frames: Tensor, reference: Tensor) -> float:
    return float(-10 * ((frames.float() - reference) / 255).square().mean().log10())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--clips", type=int, default=40, help="uncached clips to judge")
    parser.add_argument("--compared", type=int, default=8, help="of those, run every preset on")
    arguments = parser.parse_args()

    mini = Mini(arguments.checkpoint)
    variants: dict[str, Options] = {
        name: {"policy": name} for name in preset_names("skyreels-mini") if name != "none"
    }
    variants["none, 17 steps"] = {
        "policy": "none",
        "steps": 17,
        "overrides": {"sampler.ar_step": 2},
    }
    correct = 0
    rows: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    for number, subject in enumerate(balanced_subjects(arguments.clips)):
        seed: Options = {"seed": FIRST_SEED + number}
        reference, plain = mini.clip(subject.prompt, seed | {"policy": "none"})
        seen = judge(reference)
        correct += seen == (subject.colour, subject.direction)
        print(f"{subject.prompt}: {seen}", file=sys.stderr)
        for name, options in variants.items() if number < arguments.compared else ():
            frames, run = mini.clip(subject.prompt, seed | options)
            time = plain.seconds["denoise"] / run.seconds["denoise"]
            rows[name].append(
                (plain.ledger.flops / run.ledger.flops, time, psnr(frames, reference))
            )

    print("| Policy | Fewer FLOPs | Least | Faster denoising | PSNR dB | Worst |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, row in rows.items():
        flops, times, decibels = zip(*row, strict=True)
        print(
            f"| {name} | {fmean(flops):.2f}x | {min(flops):.2f}x | {fmean(times):.2f}x | "
            f"{fmean(decibels):.1f} | {min(decibels):.1f} |"
        )
    print(
        f"\n{correct} of {arguments.clips} uncached clips have the colour and direction asked for."
    )
    cheap = all(flops >= FEWER_FLOPS for flops, _, _ in rows["motioncache-fast"])
    sys.exit(0 if cheap and correct >= CORRECT * arguments.clips else 1)


if __name__ == "__main__":
    main()
