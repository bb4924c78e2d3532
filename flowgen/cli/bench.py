"""`flowgen bench`"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flowgen.cli import options as shared
from flowgen.cli.console import ProgressDisplay, say


def _method(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Method")


def bench(
    model: shared.Model = "skyreels",
    policies: shared.Policies = "teacache-fast,flowcache-fast,motioncache-fast,auto",
    speedup: shared.Speedup = None,
    kv_budget: shared.KVBudget = None,
    kv_bits: shared.KVBits = None,
    checkpoint: shared.Checkpoint = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    max_memory: shared.MaxMemory = None,
    assignments: shared.Assignments = None,
    repeats: Annotated[int, _method("Timed runs of each policy.")] = 3,
    random_weights: Annotated[
        bool, _method("Make weights of the model's shape; no download.", "--random-weights")
    ] = False,
    scale: Annotated[
        bool, _method("Time the model's small random likeness, which suits a CPU.", "--scale")
    ] = False,
    weights_dir: Annotated[Path | None, _method("Keep random weights here for next time.")] = None,
    peer: Annotated[
        bool | None, _method("Time diffusers too. Default: where it makes the same video.")
    ] = None,
    mp4: Annotated[bool, _method("Time writing the MP4, which needs ffmpeg.")] = True,
    profile: Annotated[
        bool, _method("Run each policy once more, under the profiler.", "--profile")
    ] = False,
    prompt: Annotated[str | None, _method("In place of a fixed one.")] = None,
    seed: shared.Seed = 0,
    frames: shared.Frames = None,
    seconds: shared.Seconds = None,
    width: shared.Side = None,
    height: shared.Side = None,
    fps: shared.Fps = None,
    steps: shared.Steps = None,
    guidance: shared.Guidance = None,
    negative: shared.Negative = None,
    report: Annotated[Path | None, shared.files("Default: a new name under outputs/.")] = None,
    as_json: Annotated[bool, shared.files("Print the figures, not the table.", "--json")] = False,
) -> None:
    """Time policies side by side, against the device's matrix rate and against diffusers."""
    options = shared.video_options(locals())
    from flowgen.bench.table import text
    from flowgen.generator import Generator

    generator = Generator(model, checkpoint=checkpoint, device=device, dtype=dtype)
    with ProgressDisplay() as display:
        result = generator.bench(
            shared.policy_list(policies),
            prompt=prompt,
            repeats=repeats,
            random_weights=random_weights,
            scale=scale,
            weights_dir=weights_dir,
            peer=peer,
            mp4=mp4,
            profile=profile,
            report=report,
            listener=display,
            **options,
        )
    say(f"The figures are in {result['path']}.")
    print(json.dumps(result, indent=2) if as_json else text(result))
