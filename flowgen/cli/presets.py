"""`flowgen presets`"""

from typing import Annotated

from rich.console import Console
from rich.table import Table
from typer import Argument


def presets(
    model: Annotated[str | None, Argument(help="List only this model's.")] = None,
    policy: Annotated[str | None, Argument(help="Print this one, as YAML for --policy.")] = None,
) -> None:
    """List the policy presets, or print one with every value and its source."""
    import yaml

    from flowgen.models.registry import MODELS, find_model
    from flowgen.settings.presets import find_preset, preset_names
    from flowgen.settings.resolve import resolve

    cards = list(MODELS.values()) if model is None else [find_model(model)]
    if policy is not None:
        preset = find_preset(cards[0].presets, policy)[1].model_dump(by_alias=True)
        preset = {key: value for key, value in preset.items() if value or key == "kv"}
        settings = resolve(cards[0], "any prompt", {"policy": policy})[0]
        resolved = settings.model_dump(include={"cache", "kv"})
        print(yaml.safe_dump(preset | resolved, sort_keys=False), end="")
        return
    console = Console(highlight=False)
    for card in cards:
        table = Table.grid(padding=(0, 2), pad_edge=True)
        for name in preset_names(card.presets):
            table.add_row(name, find_preset(card.presets, name)[1].description)
        console.print(f"[bold]{card.name}[/]: {card.description}", table, "")
