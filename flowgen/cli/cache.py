"""`flowgen cache`"""

import json
from typing import Annotated

from typer import Option

from flowgen.cli.console import say
from flowgen.cli.forecasts import counted, size


def cache(
    clear: Annotated[
        list[str] | None, Option(help="Delete all files of this kind.", metavar="KIND")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the list as JSON.")] = False,
) -> None:
    """List what flowgen keeps on disk, or clear a kind of it."""
    from flowgen.workflows import cache as kept

    for name, freed in kept.clear(clear or ()).items():
        say(f"Cleared {size(freed / 1e9)} of {name}. {kept.KINDS[name].loss}")
    found = kept.describe()
    if as_json:
        print(json.dumps(found, indent=2))
    elif not clear:
        print(f"In {found['folder']}:\n")
        for kind in found["kinds"]:
            amount = f"{size(kind['bytes'] / 1e9)} in {counted(kind['files'], 'file')}"
            print(f"{kind['name']}: {amount if kind['files'] else 'nothing'}")
            print(f"    {kind['holds']}\n    If cleared: {kind['loss']}")
        print(
            f"\nThe models' weights are in {found['hub']}. `hf cache` lists and deletes those. A "
            "stopped run's state is in the .unfinished folder beside its video."
        )
