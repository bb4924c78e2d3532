"""`flowgen download`"""

from typing import Annotated

from typer import Argument

from flowgen.cli.console import ProgressDisplay


def download(model: Annotated[str, Argument(help="As for `generate --model`.")]) -> None:
    """Fetch a model's weights ahead of time, and print their folder."""
    import torch

    from flowgen.models import hub
    from flowgen.models.registry import find_model

    card = find_model(model)
    folder = hub.download(card, ProgressDisplay())
    card = card.with_weights(folder).completed()
    card.load(torch.device("meta"), torch.float32)  # checks, and reads no weights
    print(folder)
