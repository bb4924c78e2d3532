"""Measure a mini model: does it draw what is asked, and what does each preset cost and keep?

    python -m scripts.measure.check magi-mini

The exit status is 1 if a target is missed.
"""

import argparse
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import fmean

from torch import Tensor

from flowgen.config.options import Options
from flowgen.config.presets import preset_names
from scripts.measure.judge import judge
from scripts.mini.sampling import Mini
from scripts.mini.scenes import COLOURS, DIRECTIONS, Subject

Row = tuple[float, float, float]  # fewer FLOPs, faster denoising, PSNR

CORRECT, FEWER_FLOPS = 0.8, 2.5  # the targets, for `none` and for SkyReels' `motioncache-fast`
FIRST_SEED = 1000  # tuning uses seeds below this
UNSEEN_SEED = 2000  # and no setting was chosen on the seeds from here on
# For each model: the length at which policies are compared, and its rows besides the presets.
COMPARED: dict[str, tuple[int, dict[str, Options]]] = {
    "skyreels-mini": (97, {"none, 17 steps": {"steps": 17, "overrides": {"sampler.ar_step": 2}}}),
    "magi-mini": (168, {"none, 32 steps": {"steps": 32}, "none, budget 1": {"kv_budget": 1}}),
}


def balanced_subjects(count: int, seed: int = FIRST_SEED) -> list[Subject]:
    """Every pairing of colour and direction comes once before any comes twice."""
    rng = random.Random(seed)
    pairs = rng.sample(list(product(COLOURS, DIRECTIONS)), len(COLOURS) * len(DIRECTIONS))
    drawn = (Subject.draw(rng) for _ in range(count))
    return [
        Subject(pairs[n % len(pairs)][0], other.shape, pairs[n % len(pairs)][1], other.scene)
        for n, other in enumerate(drawn)
    ]


def psnr(frames: Tensor, reference: Tensor) -> float:
    return float(-10 * ((frames.float() - reference) / 255).square().mean().log10())


def compare(mini: Mini, prompt: str, seed: int) -> Iterator[tuple[str, Row]]:
    """Each variant against the plain sampler with the same history."""
    frames, others = COMPARED[mini.spec.name]
    shared: Options = {"seed": seed, "frames": frames, "policy": "none"}
    presets = preset_names(mini.spec.presets)
    variants: dict[str, Options] = {name: {"policy": name} for name in presets if name != "none"}
    references = {}
    for name, options in (variants | others).items():
        unbounded = mini.start(prompt, shared | options)[0].kv.budget is not None
        if unbounded not in references:
            history: Options = {
                "overrides": {"sampler.noise2clean_kvrange": []} if unbounded else {}
            }
            references[unbounded] = mini.clip(prompt, shared | history)
        (reference, plain), (clip, run) = references[unbounded], mini.clip(prompt, shared | options)
        time = plain.seconds["denoise"] / run.seconds["denoise"]
        yield name, (plain.stats.flops / run.stats.flops, time, psnr(clip, reference))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=COMPARED)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--clips", type=int, default=40, help="uncached clips to judge")
    parser.add_argument("--compared", type=int, default=8, help="prompts to run every preset on")
    parser.add_argument("--shift", type=float, help="for the clips that are judged")
    arguments = parser.parse_args()
    sampler = {"shift": arguments.shift} if arguments.shift else {}

    mini, correct = Mini(arguments.model, arguments.checkpoint), 0
    for seed, subject in enumerate(balanced_subjects(arguments.clips), FIRST_SEED):
        seen = judge(
            mini.clip(subject.prompt, {"seed": seed, "policy": "none", "sampler": sampler})[0]
        )
        correct += seen == (subject.colour, subject.direction)
        print(f"{subject.prompt}: {seen}", file=sys.stderr)
    rows: dict[str, list[Row]] = defaultdict(list)
    for seed, subject in enumerate(balanced_subjects(arguments.compared), FIRST_SEED):
        for name, measured in compare(mini, subject.prompt, seed):
            rows[name].append(measured)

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
    fast = rows["motioncache-fast"] if arguments.model == "skyreels-mini" else []
    cheap = all(flops >= FEWER_FLOPS for flops, _, _ in fast)
    sys.exit(0 if cheap and correct >= CORRECT * arguments.clips else 1)


if __name__ == "__main__":
    main()
