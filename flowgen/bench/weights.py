"""Random weights for a benchmark."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError

from flowgen.engine.memory import GIGA
from flowgen.errors import InputError, RunError
from flowgen.models.contract import Card
from flowgen.version import __version__

COMPANIONS = 6 * 10**9  # parameters of a text encoder and a VAE, at most
DTYPE = torch.bfloat16


def random_checkpoint(card: Card[Any], scale: bool, device: torch.device, parent: Path) -> Path:
    """A folder under `parent`, which is made unless an earlier benchmark left it there."""
    folder = parent / f"{card.name}-{'scale' if scale else 'random'}-{__version__}"
    if folder.is_dir():
        return folder
    try:
        parent.mkdir(parents=True, exist_ok=True)
        needed = 0 if scale else (card.parameters + COMPANIONS) * DTYPE.itemsize
        if (free := shutil.disk_usage(parent).free) < needed:
            raise InputError(
                f"Random weights of {card.name} take {needed / GIGA:.0f} GB, and {parent} has "
                f"{free / GIGA:.0f} GB free. Name another place with --weights-dir."
            )
        with TemporaryDirectory(".partial", dir=parent) as partial:
            card.write_random(Path(partial, folder.name), scale, device, DTYPE)
            Path(partial, folder.name).rename(folder)
    except (OSError, SafetensorError) as error:
        if not folder.is_dir():  # or another benchmark has just made it
            raise RunError(
                f"Cannot write random weights in {parent}: {error}. Name another place with "
                "--weights-dir."
            ) from error
    return folder
