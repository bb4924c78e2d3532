"""`flowgen batch`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

from flowgen.cli.console import BatchDisplay, say
from flowgen.cli.forecasts import counted, of_campaigns
from flowgen.cli.options import (
    files,
    generator_and_options,
    loop,
    with_shared_options,
)

LISTED = 20  # failed jobs, at the end


@with_shared_options(many=True)
def batch(
    file: Annotated[
        str,
        Argument(
            help="Text, CSV, TSV, JSON, JSON Lines or YAML; - is stdin; or a folder of videos."
        ),
    ],
    output_dir: Annotated[Path, files("For the videos, and nothing else.", "--output-dir", "-o")],
    report_dir: Annotated[Path | None, files("Default: DIR-reports, beside it.")] = None,
    draft: Annotated[
        bool, loop("Make cheap versions with the same composition.", "--draft")
    ] = False,
    final: Annotated[
        bool, loop("Make the videos of which each `from` is a draft.", "--final")
    ] = False,
    kind: Annotated[
        str, files("mp4, webm, gif or webp, unless a row's `output` says.", "--format")
    ] = "mp4",
    as_json: Annotated[bool, files("Print the summary, not its path.", "--json")] = False,
    **shared: Any,
) -> None:
    """Make the videos of a prompt file. Run it again to go on where it stopped."""
    from flowgen.workflows.batch.folder import SHEET, to_text

    own: dict[str, Any] = {"draft": draft, "final": final, "format": kind}
    generator, options = generator_and_options(**shared)
    with BatchDisplay() as display:
        summary = generator.batch(
            file, output_dir, report_dir=report_dir, listener=display, **own, **options
        )
    dry_run = shared["dry_run"]
    counts = summary["counts"]
    states = (f"{count:,} {name}" for name, count in counts.items() if count and name != "jobs")
    say(", ".join([counted(counts["jobs"], "job"), *states]))
    if dry_run:
        say("\n".join(of_campaigns([summary["campaign"]])))
    elif (sheet := Path(summary["report_dir"], SHEET)).exists():
        say(f"The contact sheet: {sheet}")
    path = Path(summary["report_dir"], "summary.json")
    print(to_text(summary) if dry_run or as_json else f"{path}\n", end="")
    if not dry_run and counts["done"] < counts["jobs"]:
        for job in [job for job in summary["jobs"] if job["status"] != "done"][:LISTED]:
            say(f"Line {job['line']}, {job['output']}: {job['message']}", style="red")
        say(f"{path} lists them all. The same command tries them again.")
        raise Exit(1)
