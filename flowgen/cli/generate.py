"""`flowgen generate`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from flowgen.cli import options as shared
from flowgen.cli.console import ProgressDisplay, say
from flowgen.cli.options import files
from flowgen.config import DEFAULT_POLICY

if TYPE_CHECKING:
    from flowgen.engine.report import Report


def generate(
    prompt: Annotated[str, Argument(help="What the video shows.")],
    model: shared.Model = "skyreels",
    policy: shared.Policy = DEFAULT_POLICY,
    speedup: shared.Speedup = None,
    kv_budget: shared.KVBudget = None,
    kv_bits: shared.KVBits = None,
    checkpoint: shared.Checkpoint = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    max_memory: shared.MaxMemory = None,
    assignments: shared.Assignments = None,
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
    keep_clip: shared.KeepClip = False,
    output: Annotated[Path | None, files("Default: a new name under outputs/.")] = None,
    report: Annotated[Path | None, files("Default: beside the video, as .json.")] = None,
    save_latents: Annotated[Path | None, files("Also write latents, as safetensors.")] = None,
    lossless: shared.Lossless = False,
    dry_run: Annotated[
        bool, files("Print a forecast of the report, and make nothing.", "--dry-run")
    ] = False,
    as_json: Annotated[bool, files("Print the report, not the video's path.", "--json")] = False,
) -> None:
    """Make one video and its report."""
    options = shared.video_options(locals())
    from flowgen.api import Generator

    generator = Generator(model, checkpoint=checkpoint, device=device, dtype=dtype)
    with ProgressDisplay() as display:
        if dry_run:
            result = generator.dry_run(prompt, **options)
            for message in result["warnings"]:
                display.warning(message)
        else:
            result = generator.generate(
                prompt,
                output=output,
                report=report,
                save_latents=save_latents,
                listener=display,
                **options,
            )
    if not dry_run:
        say(_summary(result))
    print(json.dumps(result, indent=2) if dry_run or as_json else result["video"]["path"])


def _summary(report: "Report") -> str:
    pflops, seconds = report["pflops"], report["latency_s"]
    return (
        f"Made {report['video']['frames']} frames in {seconds['total']:.1f} s "
        f"({seconds['denoise']:.1f} s denoising), with "
        f"{pflops['executed'] / pflops['no_reuse']:.0%} of the FLOPs of --policy none "
        "at the same sampler settings."
    )
