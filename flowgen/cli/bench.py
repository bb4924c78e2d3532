"""`flowgen bench`"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flowgen.cli.console import ProgressDisplay, aligned, say
from flowgen.cli.options import (
    DELIVERY,
    Policies,
    files,
    generator_and_options,
    policy_list,
    takes_step_caches,
    with_shared_options,
)

WEIGHTS = {"real": "", "random": " with random weights", "scale": "'s scale model"}
CACHES = "teacache-fast,flowcache-fast,motioncache-fast,auto"


def _method(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Method")


@with_shared_options(
    *DELIVERY,
    "policy",
    "prompt_at",
    "image",
    "end_image",
    "video",
    "clip_matrix",
    "keep_clip",
    "lossless",
)
def bench(
    policies: Policies = CACHES,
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
    tuned_peer: Annotated[
        bool | None,
        _method("Also time diffusers compiled, with its fastest attention. Default: on a GPU."),
    ] = None,
    mp4: Annotated[bool, _method("Time writing the MP4, which needs ffmpeg.")] = True,
    profile: Annotated[
        bool, _method("Run each policy once more, under the profiler.", "--profile")
    ] = False,
    prompt: Annotated[str | None, _method("In place of a fixed one.")] = None,
    report: Annotated[Path | None, files("Default: a new name under outputs/.")] = None,
    as_json: Annotated[bool, files("Print the figures, not the table.", "--json")] = False,
    **shared: Any,
) -> None:
    """Time policies side by side, against the device's matrix rate and against diffusers."""

    if policies == CACHES and not takes_step_caches(shared["model"]):
        policies = "none"
    generator, options = generator_and_options(**shared)
    with ProgressDisplay() as display:
        result = generator.bench(
            policy_list(policies),
            prompt=prompt,
            repeats=repeats,
            random_weights=random_weights,
            scale=scale,
            weights_dir=weights_dir,
            peer=peer,
            tuned_peer=tuned_peer,
            mp4=mp4,
            profile=profile,
            report=report,
            listener=display,
            **options,
        )
    say(f"The figures are in {result['path']}.")
    print(json.dumps(result, indent=2) if as_json else text(result))


def text(result: dict[str, Any]) -> str:
    return "\n".join(_lines(result))


def _lines(result: dict[str, Any]) -> Iterator[str]:
    rows, rate, machine = result["rows"], result["matrix_tflops_per_s"], result["hardware"]
    video = "{frames} frames of {width}x{height}, {steps} steps".format(**result["settings"])
    yield f"{result['model']}{WEIGHTS[result['weights']]}: {video}"
    yield f"{machine['device_name']}, {machine['dtype']}, {_kernels(rows[0])}"
    for row in rows:
        if row["hardware"] and _kernels(row) != _kernels(rows[0]):
            yield f"{row['policy']}: {_kernels(row)}"
    yield "Matrix rate: {median:.3g} TFLOP/s ({min:.3g} to {max:.3g})".format(**rate)
    yield f"Loading: {result['load_s']:.1f} s. Repeats: {result['repeats']}; times are medians."
    for cells in (_sampling, _stages):
        table = [cells(row) for row in rows]
        yield ""
        yield from aligned([list(table[0]), *(list(line.values()) for line in table)])
    if (difference := result["peer_difference"]) is not None:
        yield f"\ndiffusers' latents differ from none's by {difference:.1e} of their norm."
    if result["peer_tuning"]:
        yield f"Tuned, diffusers runs with {result['peer_tuning']}."
    for row in rows:
        if row["profile"]:
            shares = [[name[:70], f"{share:.1%}"] for name, share in row["profile"].items()]
            yield ""
            yield from aligned([[f"Sampling under {row['policy']}", "Share"], *shares])


def _kernels(row: dict[str, Any]) -> str:
    used = row["hardware"]
    attention = " and ".join(dict.fromkeys((used["attention"], used["token_attention"])))
    extras = {
        "fused": used["fused"],
        "compiled": used["compiled"],
        "FP8": row["settings"]["engine"]["fp8"],
    }
    return ", ".join([f"{attention} attention", *(name for name in extras if extras[name])])


def _shown(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def _sampling(row: dict[str, Any]) -> dict[str, str]:
    seconds = row["latency_s"]["denoise"]
    return {
        "Policy": row["policy"],
        "Sampling s": f"{seconds['median']:.2f}",
        "Range": "{min:.2f}-{max:.2f}".format(**seconds) if len(seconds["runs"]) > 1 else "",
        "Fewer FLOPs": _shown(row["fewer_flops"], "{:.2f}x"),
        "Faster": _shown(row["faster"], "{:.2f}x"),
        "Faster/fewer": _shown(row["faster_over_fewer"], "{:.2f}"),
        "Vs diffusers": _shown(row["faster_than_peer"], "{:.2f}x"),
        "Vs tuned": _shown(row["faster_than_tuned_peer"], "{:.2f}x"),
        "TFLOP/s": _shown(row["tflops_per_s"], "{:.3g}"),
        "Of rate": _shown(row["of_matrix_rate"], "{:.0%}"),
    }


def _stages(row: dict[str, Any]) -> dict[str, str]:
    seconds = {stage: own["median"] for stage, own in row["latency_s"].items()}
    peaks = row["peak_memory_gb"]
    return {
        "Policy": row["policy"],
        **{
            f"{stage.capitalize()} s": _shown(seconds.get(stage), "{:.2f}")
            for stage in ("text", "decode", "write", "total")
        },
        "Frames/s": _shown(row["frames_per_second"], "{:.3g}"),
        "Token passes": _shown(row["token_passes"] or None, "{}"),
        "Compression": _shown(row["compression_share"], "{:.2%}"),
        "GPU GB": _shown(peaks["device"], "{:.2f}"),
        "Forecast": _shown(peaks.get("device_forecast"), "{:.2f}"),
        "Host GB": _shown(peaks["host"], "{:.2f}"),
    }
