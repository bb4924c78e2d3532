"""The JSON files of a checkpoint."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from flowgen.errors import InputError

M = TypeVar("M", bound=BaseModel)


def required(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"{path} is missing. Download the whole checkpoint.")
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(required(path).read_bytes()))
    except (ValueError, TypeError, OSError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Correct it or download it again."
        ) from error


def read_config(path: Path, kind: type[M], wanted: str) -> M:
    try:
        return kind.model_validate(read_json(path))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise InputError(
            f"{path} is not the config of {wanted}. {key}: {problem['msg']}."
        ) from error
