"""`flowgen compare`"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from flowgen.cli.console import ProgressDisplay, say, say_table
from flowgen.cli.forecasts import counted, of_campaigns, span
from flowgen.cli.options import (
    DELIVERY,
    Prompts,
    Trace,
    files,
    generator_and_options,
    jobs,
    panel,
    policy_list,
    prompt_list,
    takes_step_caches,
    with_shared_options,
)

POLICIES = "teacache-fast,flowcache-fast,motioncache-fast"
_rows = panel("Rows")


@with_shared_options(*DELIVERY, "policy", "keep_clip", many=True)
def compare(
    output_dir: Annotated[Path, files("For the page, tables and figures.", "--output-dir", "-o")],
    prompt: Annotated[str | None, Argument(help="What the video shows.")] = None,
    prompts: Prompts = None,
    policies: Annotated[str, _rows("Presets or YAML files, with commas between.")] = POLICIES,
    sweep: Annotated[
        list[str] | None, _rows("A row for each value of a setting.", metavar="KEY=A,B,C")
    ] = None,
    papers: Annotated[
        bool, _rows("Repeat the papers' tables, with any --policies.", "--papers")
    ] = False,
    rivals: Annotated[
        bool | None, _rows("Also run fewer steps at each row's cost. Default: unless --papers.")
    ] = None,
    lpips: Annotated[bool, _rows("Also measure LPIPS; needs the lpips extra.", "--lpips")] = False,
    floor: Annotated[
        bool, _rows("On three prompts, also measure how far rounding alone moves the reference.")
    ] = True,
    scores: Annotated[
        list[Path] | None, _rows("Add the results of VBench or Physics-IQ in this file or folder.")
    ] = None,
    same_seed: Annotated[bool, jobs("Give every prompt the same seed.", "--same-seed")] = False,
    merge: Annotated[list[Path] | None, jobs("Take over the results in a shard's folder.")] = None,
    keep_videos: Annotated[
        bool, files("Keep every row's videos, as --layout does too.", "--keep-videos")
    ] = False,
    trace: Trace = None,
    as_json: Annotated[bool, files("Print the figures, not the page's path.", "--json")] = False,
    **shared: Any,
) -> None:
    """Measure policies against the uncached video. Run it again to go on where it stopped."""
    from flowgen.paths import expand
    from flowgen.workflows.compare.papers import side_by_side
    from flowgen.workflows.compare.tables import table

    texts = prompt_list([] if prompt is None else [prompt], prompts)
    if policies == POLICIES and papers:
        policies = ""
    elif policies == POLICIES and not takes_step_caches(shared["model"]):
        policies = "none"
    names = policy_list(policies)
    own: dict[str, Any] = {"sweep": sweep, "papers": papers, "rivals": rivals, "floor": floor}
    own |= {"scores": scores or (), "merge": merge or (), "lpips": lpips, "trace": trace}
    own |= {"same_seed": same_seed, "keep_videos": keep_videos}
    generator, options = generator_and_options(**shared)
    with ProgressDisplay() as display:
        result = generator.compare(texts, names, output_dir, listener=display, **own, **options)

    if shared["dry_run"]:
        parts = result.get("comparisons", {"": result}).values()
        for each in parts:
            rows = (
                [row["policy"], f"{row['videos']:,}", span(row["at_least"], row["at_most"])]
                for row in each["remaining"]
            )
            say_table([["Policy", "Videos left", "PFLOPs"], *rows])
            if floors := each["campaign"]["videos"] - sum(r["videos"] for r in each["remaining"]):
                say(f"The floor takes {counted(floors, 'more uncached video')}.")
        say("\n".join(of_campaigns([each["campaign"] for each in parts])))
    elif papers:
        say_table(side_by_side(result["rows"]))
        say("\n".join(result["notes"]))
    elif result["rows"]:
        say_table(table(result["rows"]))
    page = expand(output_dir) / ("papers.md" if papers else "compare.html")
    if as_json or shared["dry_run"]:
        print(json.dumps(result, indent=2))
    elif result["rows"]:  # a shard may have no prompts
        print(page)
