"""The options that shape a video, which several commands take."""

from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

from flowgen.config import DEFAULT_MODEL, DEFAULT_POLICY
from flowgen.errors import InputError

if TYPE_CHECKING:
    from flowgen.api import Generator
    from flowgen.config.options import Options

Command = Callable[..., None]


def panel(title: str) -> Callable[..., Any]:
    """Return a maker of options that the help lists under this title."""

    def option(text: str, *names: str, **more: Any) -> Any:
        return Option(*names, help=text, rich_help_panel=title, **more)

    return option


def model_names() -> list[str]:
    from flowgen.models.base import MODELS

    return list(MODELS)


def _policy_names() -> list[str]:
    from flowgen.caching.policy import POLICIES
    from flowgen.config.presets import preset_names, without_presets

    return [*preset_names(DEFAULT_MODEL), *without_presets(POLICIES)]


# In the order of the help, after any of a command's own.
PANELS = (
    "Video (the model sets the defaults)",
    "Start and end",
    "Trying and building on a result",
    "Output",
    "Model",
    "Speed and memory",
    "Jobs",
    "For research",
)
_video, _inputs, loop, files, _weights, speed, jobs, research = map(panel, PANELS)

Policies = Annotated[str, Option(help="Presets or YAML files, with commas between.")]
Prompts = Annotated[Path | None, Option(help="Or a file of prompts.")]
Device = Annotated[str | None, speed("cpu, cuda or cuda:N. Default: the GPU.")]
Trace = Annotated[
    Path | None, research("Also write each step's signal and decision, as JSON lines.")
]
DELIVERY = ("output_size", "output_fps")  # for the commands that make videos to watch
POLICIES = (
    "none; auto; teacache, flowcache or motioncache with -slow or -fast; or a YAML file. Pictures "
    "and the other models have other defaults."
)


def _shared(
    model: Annotated[
        str, _weights("One of `flowgen models`.", autocompletion=model_names)
    ] = DEFAULT_MODEL,
    checkpoint: Annotated[
        Path | None, _weights("Local weights: a folder, a transformer's file, or a MAGI config.")
    ] = None,
    text_encoder: Annotated[Path | None, _weights("A UMT5 file (not for MAGI).")] = None,
    vae: Annotated[Path | None, _weights("A Wan 2.1 VAE file (not for MAGI).")] = None,
    lora: Annotated[
        list[str] | None, _weights("Merge a LoRA (not for MAGI).", metavar="FILE[:STRENGTH]")
    ] = None,
    seed: Annotated[str, _video("A number, or `random` for generate and batch.", metavar="N")] = 0,  # type: ignore[assignment]
    frames: Annotated[int | None, _video("The length in frames; any count works.")] = None,
    seconds: Annotated[float | None, _video("The length in seconds.")] = None,
    width: Annotated[int | None, _video("A multiple of 16.")] = None,
    height: Annotated[int | None, _video("A multiple of 16.")] = None,
    aspect: Annotated[str | None, _video("The frame's shape, such as 9:16, or `input`.")] = None,
    fps: Annotated[float | None, _video("The frames a second that the model makes.")] = None,
    steps: Annotated[int | None, research("Denoising steps for each chunk.")] = None,
    guidance: Annotated[float | None, _video("How closely to follow the prompt.")] = None,
    negative: Annotated[str | None, _video("What the video should not show (SkyReels).")] = None,
    prompt_at: Annotated[
        list[str] | None,
        _video("Another prompt from this time on, in seconds or as 1:30.", metavar="TIME=PROMPT"),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        research("A sampler., cache., kv. or engine. key.", "--set", metavar="KEY=VALUE"),
    ] = None,
    image: Annotated[Path | None, _inputs("Start from this picture.")] = None,
    end_image: Annotated[Path | None, _inputs("End on this picture (SkyReels).")] = None,
    video: Annotated[Path | None, _inputs("Continue this clip from its end.")] = None,
    clip_matrix: Annotated[
        str | None,
        research("bt601 or bt709, for a clip without colour tags. Default: by its size."),
    ] = None,
    keep_clip: Annotated[
        bool, _inputs("Put the clip first, with its sound, and keep its size and rate.")
    ] = False,
    policy: Annotated[str, speed(POLICIES, autocompletion=_policy_names)] = DEFAULT_POLICY,
    speedup: Annotated[
        float | None, speed("Make the policy need this many times fewer FLOPs than none.")
    ] = None,
    kv_budget: Annotated[
        int | None, research("Compress the history's keys and values to this many chunks.")
    ] = None,
    kv_bits: Annotated[int | None, research("Store keys and values in 8 or 4 bits.")] = None,
    device: Device = None,
    dtype: Annotated[
        str | None, research("bfloat16 (default on a GPU), float16 (on an older GPU) or float32.")
    ] = None,
    max_memory: Annotated[
        float | None,
        speed("Fit the device's share into this. Default: what is free.", metavar="GB"),
    ] = None,
    output_size: Annotated[
        str | None, files("Scale the file to this size, such as 1920x1080.", metavar="WxH")
    ] = None,
    output_fps: Annotated[
        float | None, files("Interpolate the file to this frame rate, at the same speed.")
    ] = None,
    lossless: Annotated[
        bool, files("Keep the exact RGB frames. Few players can show them.")
    ] = False,
    metadata: Annotated[
        bool | None,
        files(
            "Put the prompts and settings into the video. Default: only an opaque name for them."
        ),
    ] = None,
) -> None:
    """Declare the shared options. typer reads this signature, and nothing calls it."""


def _job_options(
    samples: Annotated[int | None, jobs("Videos for each prompt. Default: 1; vbench 5.")] = None,
    layout: Annotated[str | None, jobs("Name the videos for vbench or physics-iq.")] = None,
    names: Annotated[Path | None, jobs("vbench: the short prompts that name the videos.")] = None,
    dimensions: Annotated[
        list[str] | None, jobs("Only this VBench dimension.", "--dimension")
    ] = None,
    inputs: Annotated[
        Path | None, jobs("The folder of the rows' pictures, clips and LoRAs.")
    ] = None,
    shard: Annotated[str | None, jobs("K/N: only every Nth job, from the Kth; K from 0.")] = None,
    workers: Annotated[int | None, jobs("Run this many models at once, on Ray.")] = None,
    ray_address: Annotated[str | None, jobs("Join this cluster: HOST:PORT or auto.")] = None,
    overwrite: Annotated[
        bool, jobs("Replace videos that were made with other settings.", "--overwrite")
    ] = False,
    dry_run: Annotated[
        bool, jobs("Print the jobs, their cost and what is done.", "--dry-run")
    ] = False,
    card: Annotated[
        str | None, jobs("With --dry-run: forecast for this GPU, such as h100.")
    ] = None,
) -> None:
    """Declare the options of the commands that run many jobs."""


def with_shared_options(*left_out: str, many: bool = False) -> Callable[[Command], Command]:
    """Give a command the shared options, which it receives in its `**shared` parameter."""

    def decorate(command: Command) -> Command:
        *own, _ = signature(command).parameters.values()
        omitted = {*left_out, *(parameter.name for parameter in own)}
        shared = [p for p in signature(_shared).parameters.values() if p.name not in omitted]
        shared += signature(_job_options).parameters.values() if many else ()
        required = [parameter for parameter in own if parameter.default is parameter.empty]
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in sorted([*required, *shared, *own[len(required) :]], key=_place)
        ]
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _place(parameter: Parameter) -> int:
    """Return where an option's panel stands. The help follows the order of the parameters."""
    title = parameter.annotation.__metadata__[0].rich_help_panel
    return PANELS.index(title) if title in PANELS else -1


def generator_and_options(**shared: Any) -> tuple["Generator", "Options"]:
    """Split the shared options into a `Generator` and the options of its methods."""
    overrides = dict(map(_parse_assignment, shared.pop("assignments") or ()))
    from flowgen.api import Generator

    placement = {name: shared.pop(name) for name in ("device", "dtype")}
    with suppress(TypeError, ValueError):  # anything else is explained with the other settings
        shared["seed"] = int(shared["seed"])
    generator = Generator(shared.pop("model") or DEFAULT_MODEL, **placement)
    lists = {name: shared.get(name) or None for name in ("lora", "prompt_at")}
    return generator, cast("Options", shared | lists | {"overrides": overrides})


def takes_step_caches(model: str | None) -> bool:
    from flowgen.models.base import find_model

    return not find_model(model or DEFAULT_MODEL).no_step_cache


def policy_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def prompt_list(given: list[str], file: Path | None) -> list[str] | Path:
    if bool(given) == (file is not None):
        raise InputError("Give either a prompt or --prompts FILE.")
    if named := [prompt for prompt in given if prompt.lower().endswith(".txt")]:
        raise InputError(f"For a file of prompts, write --prompts {named[0]}.")
    return file or given


def _parse_assignment(text: str) -> tuple[str, Any]:
    from flowgen.config.options import parse_value

    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, such as cache.threshold=0.2, not {text!r}.")
    return key, parse_value(key, value)
