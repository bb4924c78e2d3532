"""The options that shape a video, which several commands take."""

from collections.abc import Callable
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

from flowgen.config import DEFAULT_POLICY
from flowgen.errors import InputError

if TYPE_CHECKING:
    from flowgen.api import Generator
    from flowgen.config.resolve import Options

Command = Callable[..., None]


def _video(text: str) -> Any:
    return Option(help=text, rich_help_panel="Video (the model sets the defaults)")


def _inputs(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Start and end")


def files(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Output")


Policies = Annotated[str, Option(help="Presets or YAML files, with commas between.")]
Prompts = Annotated[Path | None, Option(help="Or a file of prompts.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: the GPU.")]
MODELS = (
    "skyreels, skyreels-14b, skyreels-14b-720p, magi, magi-base, magi-24b, magi-24b-base, or the "
    "toys skyreels-mini and magi-mini."
)
POLICIES = "none; auto; teacache, flowcache or motioncache with -slow or -fast; or a YAML file."


def _shared(
    model: Annotated[str, Option(help=MODELS)] = "skyreels",
    policy: Annotated[str, Option(help=POLICIES)] = DEFAULT_POLICY,
    speedup: Annotated[
        float | None, Option(help="Make the policy need this many times fewer FLOPs than none.")
    ] = None,
    kv_budget: Annotated[
        int | None, Option(help="Compress the history's keys and values to this many chunks.")
    ] = None,
    kv_bits: Annotated[int | None, Option(help="Store keys and values in 8 or 4 bits.")] = None,
    checkpoint: Annotated[
        Path | None, Option(help="Local weights: a folder, or a MAGI config file.")
    ] = None,
    device: Device = None,
    dtype: Annotated[
        str | None, Option(help="bfloat16 (default on a GPU) or float32 (on a CPU).")
    ] = None,
    max_memory: Annotated[
        float | None,
        Option(metavar="GB", help="Fit the device's share into this. Default: what is free."),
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
    prompt_at: Annotated[
        list[str] | None,
        Option(
            metavar="TIME=PROMPT", help="Another prompt from this time on, in seconds or as 1:30."
        ),
    ] = None,
    image: Annotated[Path | None, _inputs("Start from this picture.")] = None,
    end_image: Annotated[Path | None, _inputs("End on this picture (SkyReels).")] = None,
    video: Annotated[Path | None, _inputs("Continue this clip from its end.")] = None,
    keep_clip: Annotated[
        bool, _inputs("Put the clip, with its sound, before the new frames.", "--keep-clip")
    ] = False,
    lossless: Annotated[
        bool, files("Keep the exact RGB frames. Few players can show them.", "--lossless")
    ] = False,
) -> None:
    """Declare the shared options. typer reads this signature, and nothing calls it."""


def with_shared_options(*left_out: str) -> Callable[[Command], Command]:
    """Give a command the shared options, which it receives in its `**shared` parameter."""

    def decorate(command: Command) -> Command:
        *own, _ = signature(command).parameters.values()
        omitted = {*left_out, *(parameter.name for parameter in own)}
        shared = [p for p in signature(_shared).parameters.values() if p.name not in omitted]
        required = [parameter for parameter in own if parameter.default is parameter.empty]
        parameters = [*required, *shared, *own[len(required) :]]
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def generator_and_options(**shared: Any) -> tuple["Generator", "Options"]:
    """Split the shared options into a `Generator` and the options of its methods."""
    overrides = dict(map(_parse_assignment, shared.pop("assignments") or ()))
    from flowgen.api import Generator

    placement = {name: shared.pop(name) for name in ("model", "checkpoint", "device", "dtype")}
    return Generator(**placement), cast("Options", shared | {"overrides": overrides})


def policy_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def prompt_list(given: list[str], file: Path | None) -> list[str] | Path:
    if bool(given) == (file is not None):
        raise InputError("Give either a prompt or --prompts FILE.")
    if named := [prompt for prompt in given if prompt.lower().endswith(".txt")]:
        raise InputError(f"For a file of prompts, write --prompts {named[0]}.")
    return file or given


def _parse_assignment(text: str) -> tuple[str, Any]:
    from flowgen.config.resolve import parse_value

    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, such as cache.threshold=0.2, not {text!r}.")
    return key, parse_value(key, value)
