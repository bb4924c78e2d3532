"""Settings that the user left alone follow those that the user gave."""

import json
from collections.abc import Iterator, Set
from typing import Any

from flowgen.errors import InputError
from flowgen.media.inputs import Inputs
from flowgen.models.contract import Card, Need
from flowgen.settings.schema import Settings


def flatten(settings: Settings) -> dict[str, Any]:
    """Every value by its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in settings.model_dump().items():
        inner = value.items() if isinstance(value, dict) else None
        flat |= {key: value} if inner is None else {f"{key}.{name}": v for name, v in inner}
    return flat


def follow(
    card: Card[Any], settings: Settings, chosen: Set[str], inputs: Inputs
) -> tuple[Settings, list[str]]:
    """`chosen` has the keys that the user set. A clash with one of them is refused."""
    if settings.keep_clip and settings.video is None:
        raise InputError("--keep-clip needs a clip to keep. Give one with --video.")
    length, before = inputs.clip_length(settings.fps), flatten(settings)
    changes: dict[str, list[str]] = {}
    for need in [*_orientation(settings, chosen, inputs), *card.needs(settings, chosen, length)]:
        if before[need.key] == need.value:
            continue
        wanted = _assignment(need.key, need.value)
        if need.key in chosen:
            raise InputError(
                f"{need.cause} needs {wanted}, but you set "
                f"{_assignment(need.key, before[need.key])}. Leave that out, and it will follow."
            )
        settings = settings.changed(need.key, need.value)
        if not need.quiet:
            changes.setdefault(need.cause, []).append(wanted)
    if length is not None and length < settings.clip_frames:
        raise InputError(
            f"--video is {length} frames long at {settings.fps:g} fps, and {card.name} continues "
            f"from the last {settings.clip_frames}. Give a longer clip, or its last frame as "
            "--image."
        )
    return settings, [f"{cause} sets {', '.join(made)}." for cause, made in changes.items()]


def _orientation(settings: Settings, chosen: Set[str], inputs: Inputs) -> Iterator[Need]:
    if inputs.sizes and not {"width", "height"} & chosen:
        width, height = next(iter(inputs.sizes.values()))
        if (width - height) * (settings.width - settings.height) < 0:
            cause = f"A {'portrait' if height > width else 'landscape'} input"
            yield Need("width", settings.height, cause)
            yield Need("height", settings.width, cause)


def _assignment(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"
