"""The models, by the name that `--model` takes."""

from difflib import get_close_matches
from typing import Any

from flowgen.errors import InputError
from flowgen.models.contract import Card
from flowgen.models.magi.card import CARDS as MAGI
from flowgen.models.skyreels.card import CARDS as SKYREELS

CARDS: list[Card[Any]] = [*SKYREELS, *MAGI]
MODELS = {card.name: card for card in CARDS}


def find_model(name: str) -> Card[Any]:
    if name not in MODELS:
        nearest = "".join(f" Did you mean {near}?" for near in get_close_matches(name, MODELS, 1))
        raise InputError(f"There is no model {name!r}.{nearest} The models: {', '.join(MODELS)}.")
    return MODELS[name]
