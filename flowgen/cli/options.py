"""The options that shape a video, which several commands take."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

from flowgen.errors import InputError

if TYPE_CHECKING:
    from flowgen.config.resolve import Options


def _video(text: str) -> Any:
    return Option(help=text, rich_help_panel="Video (the model sets the defaults)")


def inputs(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Start and end")


def files(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Output")


Model = Annotated[
    str,
    Option(
        help="skyreels, skyreels-14b, skyreels-14b-720p, magi, magi-base, magi-24b, "
        "magi-24b-base, or the toys skyreels-mini and magi-mini."
    ),
]
Policy = Annotated[
    str,
    Option(
        help="none; auto; teacache, flowcache or motioncache with -slow or -fast; or a YAML file."
    ),
]
Policies = Annotated[str, Option(help="Presets or YAML files, with commas between.")]
Prompts = Annotated[Path | None, Option(help="Or a file of prompts.")]
KVBudget = Annotated[
    int | None, Option(help="Compress the history's keys and values to this many chunks.")
]
KVBits = Annotated[int | None, Option(help="Store keys and values in 8 or 4 bits.")]
MaxMemory = Annotated[
    float | None,
    Option(metavar="GB", help="Fit the device's share into this. Default: what is free."),
]
PromptAt = Annotated[
    list[str] | None,
    Option(metavar="TIME=PROMPT", help="Another prompt from this time on, in seconds or as 1:30."),
]
Speedup = Annotated[
    float | None, Option(help="Make the policy need this many times fewer FLOPs than none.")
]
Checkpoint = Annotated[Path | None, Option(help="Local weights: a folder, or a MAGI config file.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: the GPU.")]
Dtype = Annotated[str | None, Option(help="bfloat16 (default on a GPU) or float32 (on a CPU).")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A sampler., cache., kv. or engine. key."),
]
Seed = Annotated[int, _video("Gives the same noise under every policy and device.")]
Frames = Annotated[int | None, _video("The length in frames; any count works.")]
Seconds = Annotated[float | None, _video("The length in seconds.")]
Side = Annotated[int | None, _video("A multiple of 16.")]
Fps = Annotated[float | None, _video("Frames per second.")]
Steps = Annotated[int | None, _video("Denoising steps for each chunk.")]
Guidance = Annotated[float | None, _video("How closely to follow the prompt.")]
Negative = Annotated[str | None, _video("What the video should not show (SkyReels).")]
Image = Annotated[Path | None, inputs("Start from this picture.")]
EndImage = Annotated[Path | None, inputs("End on this picture (SkyReels).")]
Video = Annotated[Path | None, inputs("Continue this clip from its end.")]
KeepClip = Annotated[
    bool, inputs("Put the clip, without sound, before the new frames.", "--keep-clip")
]
Lossless = Annotated[
    bool, files("Keep the exact RGB frames. Few players can show them.", "--lossless")
]


def video_options(arguments: Mapping[str, Any]) -> "Options":
    """Those of a command's arguments that are options of the library."""
    from flowgen.config.resolve import Options

    chosen = {name: arguments[name] for name in Options.__annotations__ if name in arguments}
    overrides = dict(map(_parse_assignment, arguments["assignments"] or ()))
    return cast("Options", chosen | {"overrides": overrides})


def policy_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def prompt_list(given: list[str], file: Path | None) -> list[str]:
    from flowgen.io.prompts.file import read_prompts

    if bool(given) == (file is not None):
        raise InputError("Give either a prompt or --prompts FILE.")
    if named := [prompt for prompt in given if prompt.lower().endswith(".txt")]:
        raise InputError(f"For a file of prompts, write --prompts {named[0]}.")
    return given if file is None else read_prompts(file)


def _parse_assignment(text: str) -> tuple[str, Any]:
    from flowgen.config.resolve import parse_value

    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, such as cache.threshold=0.2, not {text!r}.")
    return key, parse_value(key, value)
