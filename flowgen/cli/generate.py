"""`flowgen generate`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from flowgen.cli.console import ProgressDisplay, say
from flowgen.cli.forecast import describe
from flowgen.cli.options import (
    files,
    generator_and_options,
    with_shared_options,
)
from flowgen.errors import InputError

if TYPE_CHECKING:
    from flowgen.engine.report import Report


@with_shared_options()
def generate(
    prompt: Annotated[str, Argument(help="What the video shows.")],
    output: Annotated[Path | None, files("Default: a new name under outputs/.")] = None,
    report: Annotated[Path | None, files("Default: beside the video, as .json.")] = None,
    save_latents: Annotated[Path | None, files("Also write latents, as safetensors.")] = None,
    dry_run: Annotated[
        bool, files("Print a forecast of the report, and make nothing.", "--dry-run")
    ] = False,
    card: Annotated[
        str | None, files("With --dry-run: forecast for this GPU, such as h100 or rtx4090.")
    ] = None,
    as_json: Annotated[bool, files("Print the report, not the video's path.", "--json")] = False,
    **shared: Any,
) -> None:
    """Make one video and its report."""
    if card and not dry_run:
        raise InputError("--card is for a forecast. Add --dry-run, or choose a GPU with --device.")
    generator, options = generator_and_options(**shared)
    with ProgressDisplay() as display:
        if dry_run:
            result = generator.dry_run(
                prompt,
                output=output,
                report=report,
                save_latents=save_latents,
                card=card,
                **options,
            )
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
    say("\n".join(describe(result)) if dry_run else _summary(result))
    print(json.dumps(result, indent=2) if dry_run or as_json else result["video"]["path"])


def _summary(report: "Report") -> str:
    pflops, seconds = report["pflops"], report["latency_s"]
    return (
        f"Made {report['video']['frames']} frames in {seconds['total']:.1f} s "
        f"({seconds['denoise']:.1f} s denoising), with "
        f"{pflops['executed'] / pflops['no_reuse']:.0%} of the FLOPs of --policy none "
        "at the same sampler settings."
    )
