"""Finding a model's weights: in the package, in the hub's local cache, or on the hub."""

from pathlib import Path
from typing import Any

from flowgen.errors import InputError, RunError
from flowgen.models.contract import Card


def local_folder(card: Card[Any]) -> Path | None:
    """Where the complete weights already are. Never uses the network."""
    if isinstance(card.source, Path):
        return card.source
    try:
        folder = _snapshot(card, local_files_only=True)
        card.with_weights(folder)
    except (OSError, InputError):  # never downloaded, or interrupted
        return None
    return folder


def download(card: Card[Any]) -> Path:
    """The weights' folder, after fetching what is missing with huggingface-hub's progress bars."""
    if folder := local_folder(card):
        return folder
    try:
        return _snapshot(card, local_files_only=False)
    except Exception as error:  # its HTTP and Xet clients share no base class
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(
            f"Could not download {card.source}: {cause.rstrip('.')}. Check the network and the "
            "free space under HF_HOME, then run the command again; finished files are kept. "
            "--checkpoint FOLDER and the mini models need no download."
        ) from error


def _snapshot(card: Card[Any], local_files_only: bool) -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            str(card.source), allow_patterns=list(card.hub_files), local_files_only=local_files_only
        )
    )
