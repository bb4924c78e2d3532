"""Set `auto` against FlowCache, MotionCache and fewer steps, at 2, 3 and 4 times fewer FLOPs.

    python -m scripts.contest skyreels FOLDER

Each published cache is calibrated for each cost. `auto` is not. One comparison then runs them all
on other prompts, with any --variants of `auto`. FOLDER keeps the presets and the comparison, and a
rerun goes on from those. The exit status is 1 if a target is missed.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flowgen import Generator
from flowgen.caching.auto import FIRST_EMPHASIS
from flowgen.caching.costs import COST_TOLERANCE
from flowgen.cli.console import ProgressDisplay
from flowgen.config.presets import SCHEMA
from flowgen.io.prompts.file import PromptFile
from flowgen.workflows.calibrate.job import PROMPTS, TOY_PROMPTS
from flowgen.workflows.compare.results import baseline_name
from scripts.mini.check import balanced_subjects

SPEEDUPS = (2, 3, 4)
CACHES = ("flowcache", "motioncache")
LEADS = {"the better cache": 4, "fewer steps": 3}  # the targets, in dB
WHOLE = {"budget": None}  # every row has the same history
VARIANTS: dict[str, dict[str, Any]] = {
    "emphasis": {"emphasis": FIRST_EMPHASIS},
    "in-step": {"stale_cost": 1, "balance": False},
    "apart": {"stale_cost": 0},
    "guidance": {"reuse_guidance_from": 0.5},
}
COUNT, FIRST_SEED = 16, 2000  # nothing was tuned on these seeds


def run(generator: Generator, toy: bool, arguments: argparse.Namespace) -> None:
    folder, presets = arguments.folder, []
    shape: Any = {"steps": arguments.steps, "frames": arguments.frames}
    shape["overrides"] = {"sampler.shift": arguments.shift} if arguments.shift else {}
    fitting, speedups = (TOY_PROMPTS if toy else PROMPTS)[: arguments.fit], arguments.speedups
    generator.dry_run("a", policy="auto", speedup=max(speedups), **shape)  # or refuse
    for speedup in speedups:
        for name in ("auto", *arguments.variants):
            presets.append(folder / f"{name}-{speedup}.yaml")
            auto = {"method": "auto", **VARIANTS.get(name, {})}
            presets[-1].write_text(
                json.dumps({"schema": SCHEMA, "speedup": speedup, "cache": auto})
            )
        for cache in CACHES:
            presets.append(folder / f"{cache}-{speedup}.yaml")
            if not presets[-1].exists():
                print(f"Calibrating {cache} for {speedup}x", file=sys.stderr)
                generator.calibrate(
                    fitting,
                    presets[-1],
                    policy=cache,
                    speedup=speedup,
                    kv=WHOLE,
                    held_out=[],
                    **shape,
                )
    if toy:
        drawn = (subject.prompt for subject in balanced_subjects(2 * COUNT, FIRST_SEED))
        prompts = [prompt for prompt in drawn if prompt not in fitting][:COUNT]
    else:
        prompts = PromptFile(Path(__file__).with_name("contest_prompts.txt")).only_prompts()
    options: Any = shape | {"seed": FIRST_SEED}
    prompts = prompts[: arguments.prompts]
    with ProgressDisplay() as display:
        generator.compare(prompts, list(map(str, presets)), folder, listener=display, **options)


def verdicts(
    rows: list[dict[str, Any]], speedups: list[int], variants: list[str]
) -> Iterator[bool]:
    """Prints the table, and says of each target whether it is met."""
    by_name = {row["policy"]: row for row in rows}
    by_stem = {Path(name).stem: row for name, row in by_name.items() if not row["same_cost_as"]}
    print("| Cost | Policy | Fewer FLOPs | PSNR dB | Spread | Worst | Moving |")
    print("|---|---|--:|--:|--:|--:|--:|")
    notes = []
    for speedup in speedups:
        auto, *caches = (by_stem[f"{name}-{speedup}"] for name in ("auto", *CACHES))
        fewer = by_name[baseline_name(auto["policy"])]
        names = ("auto", *CACHES, f"{fewer['steps']:g} steps", *variants)
        others = (by_stem[f"{name}-{speedup}"] for name in variants)
        for name, row in zip(names, (auto, *caches, fewer, *others), strict=True):
            keys = ("psnr", "psnr_spread", "psnr_worst", "psnr_moving")
            figures = " | ".join(f"{row[key]:.1f}" for key in keys)
            print(f"| {speedup}x | {name} | {row['fewer_flops']:.2f}x | {figures} |")
        rivals = (max(row["psnr"] for row in caches), fewer["psnr"])
        for (name, target), theirs in zip(LEADS.items(), rivals, strict=True):
            notes.append(f"At {speedup}x auto leads {name} by {auto['psnr'] - theirs:.1f} dB.")
            yield auto["psnr"] - theirs >= target
        miss = max(
            abs(speedup * video["pflops"] / by_name["none"]["pflops"] - 1)
            for row in (auto, *caches)
            for video in row["videos"]
        )
        notes.append(f"At {speedup}x the largest miss is {miss:.1%} of the FLOPs asked for.")
        yield miss <= COST_TOLERANCE
    print("", *notes, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--frames", type=int)
    parser.add_argument("--shift", type=float)
    parser.add_argument("--speedups", type=int, nargs="+", default=SPEEDUPS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[])
    parser.add_argument("--prompts", type=int, default=COUNT, choices=range(2, COUNT + 1))
    parser.add_argument("--fit", type=int, default=2, choices=range(1, 5), help="prompts to fit on")
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    record, asked = arguments.folder / "contest.txt", repr(vars(arguments) | {"folder": None})
    if record.exists() and record.read_text() != asked:
        parser.error(f"{arguments.folder} holds another contest: {record.read_text()}")
    record.write_text(asked)
    if not (figures := arguments.folder / "compare.json").exists():
        generator = Generator(arguments.model, checkpoint=arguments.checkpoint)
        run(generator, arguments.model.endswith("-mini"), arguments)
    content = json.loads(figures.read_bytes())
    print(
        f"{content['model']}, {content['settings']['steps']} steps", *content["warnings"], sep="\n"
    )
    sys.exit(not all(list(verdicts(content["rows"], arguments.speedups, arguments.variants))))


if __name__ == "__main__":
    main()
