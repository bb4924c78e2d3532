"""Policy presets: the YAML files that ship with flowgen, and users' own."""

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError
from yaml import SafeDumper, YAMLError, dump, safe_load
from yaml.reader import ReaderError

from flowgen.errors import InputError
from flowgen.paths import expand
from flowgen.settings.problems import explain
from flowgen.settings.section import Section

SCHEMA = 1
MAX_BYTES = 1_000_000
_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
ROOT = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "presets"

NumberOrText = Annotated[int | float | str, Field(union_mode="left_to_right")]


class Preset(Section):
    version: int = Field(default=SCHEMA, alias="schema", ge=1)
    description: str = ""
    speedup: float | None = Field(default=None, ge=1, le=1000)  # unless --speedup gives another
    cache: dict[str, Any]
    kv: dict[str, Any] = Field(default_factory=dict)
    # Settings, by their dotted keys, and the transformer's `parameters`.
    tuned_for: dict[str, NumberOrText] = Field(default_factory=dict)
    sources: dict[str, str] = Field(default_factory=dict)  # of each value above
    fitted_on: dict[str, Any] = Field(default_factory=dict)  # a calibration's record


class _Dumper(SafeDumper):
    """OmegaConf refuses text with a stray `${`, unless that and the backslashes before it are
    escaped."""


_Dumper.add_representer(
    str, lambda dumper, text: dumper.represent_str(re.sub(r"(\\*)\$\{", r"\1\1\\${", text))
)


def to_yaml(preset: dict[str, Any]) -> str:
    return dump(preset, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def preset_names(folder: str) -> list[str]:
    return sorted(path.stem for path in (ROOT / folder).glob("*.yaml"))


def find_preset(folder: str, policy: str) -> tuple[str, Preset]:
    """The full name and the content of a preset, or of the file that `policy` names."""
    names = preset_names(folder)
    for name in (policy.lower(), f"{policy.lower()}-slow"):
        if name in names:
            # Ours need none of OmegaConf's leniency, and its import would delay every refusal.
            content = safe_load((ROOT / folder / f"{name}.yaml").read_bytes())
            return name, _validated(content)
    path = expand(policy)
    if path.suffix.lower() in (".yaml", ".yml") or len(path.parts) > 1 or path.is_file():
        return policy, read_preset(path)
    nearest = "".join(f" Did you mean {near}?" for near in get_close_matches(policy, names, 1))
    raise InputError(
        f"There is no policy {policy!r}.{nearest} Use {', '.join(names)} or a YAML file's path."
    )


def read_preset(path: Path) -> Preset:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    example = "`flowgen presets skyreels flowcache` prints an example."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the {MAX_BYTES:,} bytes of a preset. {example}")
        with path.open("rb") as file:  # as bytes, so that YAML itself reads a byte order mark
            content = OmegaConf.to_container(OmegaConf.load(file), resolve=False)
    except OSError as error:
        raise InputError(f"Cannot read the preset {path}: {error.strerror or error}.") from error
    except (YAMLError, OmegaConfBaseException) as error:
        cause = " ".join(str(error).split())
        kind = "UTF-8 or UTF-16 text" if isinstance(error, ReaderError) else "YAML"
        raise InputError(f"{path} is not valid {kind}: {cause}. {example}") from error
    if not isinstance(content, dict) or not isinstance(content.get("cache"), dict):
        raise InputError(f"{path} has no `cache:` section with settings under it. {example}")
    if isinstance(version := content.get("schema"), int) and version > SCHEMA:
        raise InputError(
            f"{path} has schema {version}, and this flowgen reads up to {SCHEMA}. Upgrade flowgen."
        )
    try:
        return _validated(content)
    except ValidationError as error:
        keys = [field.alias or name for name, field in Preset.model_fields.items()]
        raise InputError(f"In {path}: {explain(error, keys)}") from error


def _validated(content: dict[Any, Any]) -> Preset:
    return Preset.model_validate({k: v for k, v in content.items() if v is not None})
