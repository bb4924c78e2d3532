"""`flowgen generate`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from flowgen.cli.console import ProgressDisplay, say
from flowgen.errors import InputError
from flowgen.settings import DEFAULT_POLICY

if TYPE_CHECKING:
    from flowgen.report import Report
    from flowgen.settings.resolve import Options


def _video(text: str) -> Any:
    return Option(help=text, rich_help_panel="Video (the model sets the defaults)")


def _inputs(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Start and end")


def _files(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Output")


def generate(
    prompt: Annotated[str, Argument(help="What the video shows.")],
    model: Annotated[
        str,
        Option(
            help="skyreels, skyreels-14b, skyreels-14b-720p, magi, magi-base, magi-24b, "
            "magi-24b-base, or the toys skyreels-mini and magi-mini."
        ),
    ] = "skyreels",
    policy: Annotated[
        str,
        Option(
            help="none; teacache, flowcache or motioncache with -slow or -fast; or a YAML file."
        ),
    ] = DEFAULT_POLICY,
    kv_budget: Annotated[
        int | None, Option(help="Compress the history's keys and values to this many chunks.")
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(help="Local weights: a folder, or a MAGI config file.")
    ] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: the GPU.")] = None,
    dtype: Annotated[
        str | None, Option(help="bfloat16 (default on a GPU) or float32 (on a CPU).")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A sampler., cache., kv. or engine. key."),
    ] = None,
    seed: Annotated[int, _video("Gives the same noise under every policy and device.")] = 0,
    frames: Annotated[int | None, _video("The length in frames; any count works.")] = None,
    seconds: Annotated[float | None, _video("The length in seconds.")] = None,
    width: Annotated[int | None, _video("A multiple of 16.")] = None,
    height: Annotated[int | None, _video("A multiple of 16.")] = None,
    fps: Annotated[float | None, _video("Frames per second.")] = None,
    steps: Annotated[int | None, _video("Denoising steps for each chunk.")] = None,
    guidance: Annotated[float | None, _video("How closely to follow the prompt.")] = None,
    negative: Annotated[str | None, _video("What the video should not show (SkyReels).")] = None,
    image: Annotated[Path | None, _inputs("Start from this picture.")] = None,
    end_image: Annotated[Path | None, _inputs("End on this picture (SkyReels).")] = None,
    video: Annotated[Path | None, _inputs("Continue this clip from its end.")] = None,
    keep_clip: Annotated[
        bool, _inputs("Put the clip, without sound, before the new frames.", "--keep-clip")
    ] = False,
    output: Annotated[Path | None, _files("Default: a new name under outputs/.")] = None,
    report: Annotated[Path | None, _files("Default: beside the video, as .json.")] = None,
    save_latents: Annotated[Path | None, _files("Also write latents, as safetensors.")] = None,
    lossless: Annotated[
        bool, _files("Keep the exact RGB frames. Few players can show them.", "--lossless")
    ] = False,
    dry_run: Annotated[
        bool, _files("Print a forecast of the report, and make nothing.", "--dry-run")
    ] = False,
    as_json: Annotated[bool, _files("Print the report, not the video's path.", "--json")] = False,
) -> None:
    """Make one video and its report."""
    from flowgen.generator import Generator

    options: Options = {
        "policy": policy,
        "negative": negative,
        "seed": seed,
        "frames": frames,
        "seconds": seconds,
        "width": width,
        "height": height,
        "fps": fps,
        "steps": steps,
        "guidance": guidance,
        "lossless": lossless,
        "image": image,
        "end_image": end_image,
        "video": video,
        "keep_clip": keep_clip,
        "kv_budget": kv_budget,
        "overrides": dict(map(_parse_assignment, assignments or ())),
    }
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


def _parse_assignment(text: str) -> tuple[str, Any]:
    """Lists and null are JSON. Any other value stays text, which its setting's type converts."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, such as cache.threshold=0.2, not {text!r}.")
    if value != "null" and not value.startswith("["):
        return key, value
    try:
        return key, json.loads(value)
    except ValueError as error:
        raise InputError(f"{key} cannot be {value!r}: write a list as [1, 0.5].") from error


def _summary(report: "Report") -> str:
    pflops, seconds = report["pflops"], report["latency_s"]
    return (
        f"Made {report['video']['frames']} frames in {seconds['total']:.1f} s "
        f"({seconds['denoise']:.1f} s denoising), with "
        f"{pflops['executed'] / pflops['no_reuse']:.0%} of the FLOPs of --policy none "
        "at the same sampler settings."
    )
