"""`flowgen compare`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flowgen.cli import options as shared
from flowgen.cli.console import ProgressDisplay, say_table


def compare(
    output_dir: Annotated[Path, shared.files("For compare.json, compare.mp4 and compare.html.")],
    prompt: Annotated[str | None, Argument(help="What the video shows.")] = None,
    prompts: shared.Prompts = None,
    policies: shared.Policies = "teacache-fast,flowcache-fast,motioncache-fast",
    model: shared.Model = "skyreels",
    speedup: shared.Speedup = None,
    kv_budget: shared.KVBudget = None,
    kv_bits: shared.KVBits = None,
    checkpoint: shared.Checkpoint = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    max_memory: shared.MaxMemory = None,
    assignments: shared.Assignments = None,
    lpips: Annotated[
        bool, Option("--lpips", help="Also measure LPIPS; needs the lpips extra.")
    ] = False,
    seed: shared.Seed = 0,
    frames: shared.Frames = None,
    seconds: shared.Seconds = None,
    width: shared.Side = None,
    height: shared.Side = None,
    fps: shared.Fps = None,
    steps: shared.Steps = None,
    guidance: shared.Guidance = None,
    negative: shared.Negative = None,
    prompt_at: shared.PromptAt = None,
    image: shared.Image = None,
    end_image: shared.EndImage = None,
    video: shared.Video = None,
    lossless: shared.Lossless = False,
    as_json: Annotated[
        bool, shared.files("Print the figures, not the page's path.", "--json")
    ] = False,
) -> None:
    """Measure policies against the uncached video, and against simply taking fewer steps."""
    options = shared.video_options(locals())
    from flowgen.api import Generator
    from flowgen.paths import expand
    from flowgen.workflows.compare.results import table

    texts = shared.prompt_list([] if prompt is None else [prompt], prompts)
    names = shared.policy_list(policies)
    generator = Generator(model, checkpoint=checkpoint, device=device, dtype=dtype)
    with ProgressDisplay() as display:
        result = generator.compare(
            texts, names, output_dir, lpips=lpips, listener=display, **options
        )

    say_table(table(result["rows"]))
    print(json.dumps(result, indent=2) if as_json else expand(output_dir) / "compare.html")
