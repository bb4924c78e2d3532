"""`flowgen doctor`"""

import json
from typing import Annotated

from rich.console import Console
from rich.text import Text
from typer import Exit, Option

from flowgen.cli.console import console, say
from flowgen.cli.options import Device
from flowgen.version import __version__

SCHEMA = 1


def doctor(
    device: Device = None,
    as_json: Annotated[bool, Option("--json", help="Print the checks for a bug report.")] = False,
) -> None:
    """Check that flowgen works on this machine, in about a minute and with no download."""
    from flowgen.workflows.doctor.checks import run_checks

    lines, checks = console if as_json else Console(soft_wrap=True), []
    for check in run_checks(device):
        checks.append(check)
        mark = ("ok      ", "green") if check.ok else ("FAILED  ", "red")
        lines.print(Text.assemble(mark, (check.name, "bold"), f": {check.detail}"))
    failed = [check.name for check in checks if not check.ok]
    if as_json:
        result = {"schema": SCHEMA, "version": __version__, "ok": not failed}
        print(json.dumps(result | {"checks": [check._asdict() for check in checks]}, indent=2))
    if failed:
        say(f"{len(failed)} of {len(checks)} checks failed: {'; '.join(failed)}.", style="red")
        raise Exit(1)
    say(f"All {len(checks)} checks passed.")
