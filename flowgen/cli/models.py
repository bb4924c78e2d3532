"""`flowgen presets` and `flowgen download`"""

from typing import Annotated

from rich.console import Console
from rich.table import Table
from typer import Argument

from flowgen.cli.console import ProgressDisplay


def presets(
    model: Annotated[str | None, Argument(help="List only this model's.")] = None,
    policy: Annotated[str | None, Argument(help="Print this one, as YAML for --policy.")] = None,
) -> None:
    """List the policy presets, or print one with every value and its source."""
    import yaml

    from flowgen.caching.policy import POLICIES
    from flowgen.config.presets import preset_names, without_presets
    from flowgen.models.base import MODELS, find_model

    specs = list(map(find_model, MODELS if model is None else [model]))
    if policy is not None:
        preset = specs[0].preset(policy)[1].model_dump(by_alias=True)
        preset = {key: value for key, value in preset.items() if value or key == "kv"}
        settings = specs[0].resolve("any prompt", {"policy": policy})[0]
        resolved = settings.model_dump(include={"cache", "kv"})
        print(yaml.safe_dump(preset | resolved, sort_keys=False), end="")
        return
    console = Console(highlight=False)
    for spec in specs:
        table = Table.grid(padding=(0, 2), pad_edge=True)
        for name in (*preset_names(spec.presets), *without_presets(POLICIES)):
            table.add_row(name, spec.preset(name)[1].description)
        console.print(f"[bold]{spec.name}[/]: {spec.description}", table, "")


def download(model: Annotated[str, Argument(help="As for `generate --model`.")]) -> None:
    """Fetch a model's weights ahead of time, and print their folder."""
    from flowgen.io import hub
    from flowgen.models.base import find_model

    spec = find_model(model)
    folder = hub.download(spec, ProgressDisplay())
    spec.with_weights(folder).with_extra_files().check_weights()
    print(folder)
