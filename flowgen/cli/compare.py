"""`flowgen compare`"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from flowgen.cli.console import ProgressDisplay, say_table
from flowgen.cli.options import (
    Policies,
    Prompts,
    files,
    generator_and_options,
    policy_list,
    prompt_list,
    with_shared_options,
)


@with_shared_options("policy", "keep_clip")
def compare(
    output_dir: Annotated[Path, files("For compare.json, compare.mp4 and compare.html.")],
    prompt: Annotated[str | None, Argument(help="What the video shows.")] = None,
    prompts: Prompts = None,
    policies: Policies = "teacache-fast,flowcache-fast,motioncache-fast",
    lpips: Annotated[
        bool, Option("--lpips", help="Also measure LPIPS; needs the lpips extra.")
    ] = False,
    as_json: Annotated[bool, files("Print the figures, not the page's path.", "--json")] = False,
    **shared: Any,
) -> None:
    """Measure policies against the uncached video, and against simply taking fewer steps."""
    from flowgen.paths import expand
    from flowgen.workflows.compare.results import table

    texts = prompt_list([] if prompt is None else [prompt], prompts)
    names = policy_list(policies)
    generator, options = generator_and_options(**shared)
    with ProgressDisplay() as display:
        result = generator.compare(
            texts, names, output_dir, lpips=lpips, listener=display, **options
        )

    say_table(table(result["rows"]))
    print(json.dumps(result, indent=2) if as_json else expand(output_dir) / "compare.html")
