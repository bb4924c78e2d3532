"""The weight files that a user gives: parts that replace a model's own, and LoRAs."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, ValidationError

from flowgen.config.validation import Section
from flowgen.errors import InputError
from flowgen.paths import expand

PART_KEYS = ("checkpoint", "text_encoder", "vae")
MAX_LORAS, MAX_STRENGTH = 32, 100
EXAMPLE = "--lora style.safetensors:0.8"


class Lora(Section):
    path: str
    strength: float = Field(default=1, ge=-MAX_STRENGTH, le=MAX_STRENGTH)


class Parts(NamedTuple):
    """Absolute paths. What is None comes from the model's own source."""

    checkpoint: Path | None = None
    text_encoder: Path | None = None
    vae: Path | None = None
    lora: tuple[Lora, ...] = ()

    def updated(self, values: Mapping[str, Any]) -> "Parts":
        """Return these parts with those that some options or settings name."""
        named = (key for key in PART_KEYS if values.get(key) is not None)
        given: dict[str, Any] = {key: expand(values[key]).absolute() for key in named}
        return self._replace(**given, lora=tuple(parse_loras(values.get("lora"))))

    @property
    def paths(self) -> list[Path]:
        return [*filter(None, self[:3]), *(Path(lora.path) for lora in self.lora)]


def parse_loras(given: Any) -> list[Lora]:
    """Parse one or a list of `FILE[:STRENGTH]` or `(file, strength)`, or a report's list."""
    if isinstance(given, Mapping) and "path" not in given:
        given = list(given.items())
    pair = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], int | float)
    listed = given if isinstance(given, list | tuple) and not pair else [given]
    loras = [_lora(each) for each in listed if each is not None and each not in ("", "none")]
    if len(loras) > MAX_LORAS:
        raise InputError(f"--lora takes up to {MAX_LORAS} files, not {len(loras)}.")
    return loras


def split_strength(text: str) -> tuple[str, str]:
    """Split `FILE[:STRENGTH]`. A colon that no number follows belongs to the name."""
    parts = re.fullmatch(r"(.+): *([-+]?(?:\d+[.,]?\d*|[.,]\d+)) *", text, re.DOTALL)
    if not parts or os.path.isfile(expand(text)):  # noqa: PTH113
        return text, "1"
    return parts[1].rstrip(), parts[2].replace(",", ".")


def _lora(given: Any) -> Lora:
    if isinstance(given, Lora):
        return given
    if isinstance(given, Mapping) and "path" in given and given.keys() <= {"path", "strength"}:
        path, strength = given["path"], given.get("strength", 1)
    elif isinstance(given, tuple | list) and len(given) == 2:
        path, strength = given
    elif isinstance(given, str | os.PathLike):
        path, strength = split_strength(str(given))
    else:
        raise InputError(f"--lora takes FILE[:STRENGTH], as in {EXAMPLE}, not {given!r:.60}.")
    try:
        return Lora(path=str(expand(path).absolute()), strength=strength)
    except ValidationError as error:
        raise InputError(
            f"--lora {path} cannot have the strength {strength!r:.40}. Give a number from "
            f"-{MAX_STRENGTH} to {MAX_STRENGTH}; 1 is what it was trained at."
        ) from error
