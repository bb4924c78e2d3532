"""`flowgen batch`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

from flowgen.cli.console import BatchDisplay, say
from flowgen.cli.options import (
    files,
    generator_and_options,
    jobs,
    with_shared_options,
)

LISTED = 20  # failed jobs, at the end


@with_shared_options()
def batch(
    file: Annotated[str, Argument(help="Text, CSV, TSV, JSON, JSON Lines or YAML; - is stdin.")],
    output_dir: Annotated[Path, files("For the videos, and nothing else.", "--output-dir", "-o")],
    report_dir: Annotated[Path | None, files("Default: DIR-reports, beside it.")] = None,
    samples: Annotated[int | None, jobs("Videos for each row. Default: 1; vbench 5.")] = None,
    layout: Annotated[str | None, jobs("Name the videos for vbench or physics-iq.")] = None,
    names: Annotated[Path | None, jobs("vbench: the short prompts that name the videos.")] = None,
    dimension: Annotated[list[str] | None, jobs("Only this VBench dimension; repeatable.")] = None,
    inputs: Annotated[Path | None, jobs("The folder of the rows' pictures and clips.")] = None,
    shard: Annotated[str | None, jobs("K/N: only every Nth job, from the Kth; K from 0.")] = None,
    workers: Annotated[int | None, jobs("Run this many models at once, on Ray.")] = None,
    ray_address: Annotated[str | None, jobs("Join this cluster: HOST:PORT or auto.")] = None,
    overwrite: Annotated[
        bool, files("Replace videos that were made with other settings.", "--overwrite")
    ] = False,
    dry_run: Annotated[
        bool, files("Print the jobs, their cost and what is done.", "--dry-run")
    ] = False,
    as_json: Annotated[bool, files("Print the summary, not its path.", "--json")] = False,
    **shared: Any,
) -> None:
    """Make the videos of a prompt file. Run it again to go on where it stopped."""
    from flowgen.workflows.batch.folder import to_text

    generator, options = generator_and_options(**shared)
    with BatchDisplay() as display:
        summary = generator.batch(
            file,
            output_dir,
            report_dir=report_dir,
            samples=samples,
            layout=layout,
            names=names,
            inputs=inputs,
            dimensions=dimension or (),
            shard=shard,
            workers=workers,
            ray_address=ray_address,
            overwrite=overwrite,
            dry_run=dry_run,
            listener=display,
            **options,
        )
    counts = summary["counts"]
    say(", ".join(f"{count:,} {name}" for name, count in counts.items() if count or name == "jobs"))
    path = Path(summary["report_dir"], "summary.json")
    print(to_text(summary) if dry_run or as_json else f"{path}\n", end="")
    if not dry_run and counts["done"] < counts["jobs"]:
        for job in [job for job in summary["jobs"] if job["status"] != "done"][:LISTED]:
            say(f"Line {job['line']}, {job['output']}: {job['message']}", style="red")
        say(f"{path} lists them all. The same command tries them again.")
        raise Exit(1)
