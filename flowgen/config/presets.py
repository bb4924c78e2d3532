"""Loads and merges policy presets: the YAML files that ship with flowgen, and users' own."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import Field, ValidationError
from yaml import SafeDumper, YAMLError, dump, safe_load
from yaml.reader import ReaderError

from flowgen.config import DEFAULT_POLICY
from flowgen.config.validation import Section, explain
from flowgen.errors import InputError, did_you_mean
from flowgen.paths import expand
from flowgen.registry import Registry

SCHEMA = 1
BASE = "policies"  # the file that every model's own extends
MAX_BYTES = 1_000_000
_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
ROOT = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "presets"

NumberOrText = Annotated[int | float | str, Field(union_mode="left_to_right")]


class Preset(Section):
    """The validated content of a preset file."""

    version: int = Field(default=SCHEMA, alias="schema", ge=1)
    description: str = ""
    speedup: float | None = Field(default=None, ge=1, le=1000)  # unless --speedup gives another
    cache: dict[str, Any]
    kv: dict[str, Any] = Field(default_factory=dict)
    # Settings, by their dotted keys, and the transformer's `parameters`.
    tuned_for: dict[str, NumberOrText] = Field(default_factory=dict)
    sources: dict[str, str] = Field(default_factory=dict)  # where each value above comes from
    fitted_on: dict[str, Any] = Field(default_factory=dict)  # written by `flowgen calibrate`

    @property
    def method(self) -> str:
        return str(self.cache.get("method", "")).lower()


class _Dumper(SafeDumper):
    """A dumper that escapes `${` and the backslashes before it, or OmegaConf would refuse them."""


_Dumper.add_representer(
    str, lambda dumper, text: dumper.represent_str(re.sub(r"(\\*)\$\{", r"\1\1\\${", text))
)


def to_yaml(preset: dict[str, Any]) -> str:
    return dump(preset, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def preset_names(model: str | Path) -> list[str]:
    """Return a model's preset names. A published cache is listed only if the model tunes it."""
    sections = {name for file in _model_files(model)[1:] for name in file if "-" in name}
    return sorted({"none", "auto", *sections})


def without_presets(policies: Registry[Any]) -> list[str]:
    """Return the policies that policies.yaml does not cover. They run on their own defaults."""
    covered = {section.partition("-")[0] for section in _model_files(BASE)[0]}
    return [name for name in policies if name not in covered]


def find_preset(model: str | Path, policies: Registry[Any], policy: str) -> tuple[str, Preset]:
    """Return the full name and the content of a preset, or of the file that `policy` names."""
    if name := _full_name(model, policy):
        return name, Preset.model_validate(_bundled(model, name))
    if (name := policy.lower()) in without_presets(policies):
        summary = (policies[name].__doc__ or "").partition("\n")[0]
        return name, Preset(description=summary, cache={"method": name})
    path = expand(policy)
    if path.suffix.lower() in (".yaml", ".yml") or len(path.parts) > 1 or path.is_file():
        return policy, _read_preset(path, model)
    names = [*preset_names(model), *without_presets(policies)]
    if policy == DEFAULT_POLICY:
        raise InputError(
            f"This model has no preset for the default, {policy}. Give --policy with one of "
            f"{', '.join(names)} or a YAML file's path."
        )
    number = re.fullmatch(r"[\d.]+", policy)
    advice = f" For a threshold, add --set cache.threshold={policy}." if number else None
    raise InputError(
        f"There is no policy {policy!r}.{advice or did_you_mean(policy, names)} Use "
        f"{', '.join(names)} or a YAML file's path."
    )


def is_named(model: str | Path, policies: Registry[Any], policy: str) -> bool:
    """Return whether `policy` is a name, and not the path of a file."""
    return bool(_full_name(model, policy)) or policy.lower() in without_presets(policies)


def preset_file(model: str | Path, policy: str) -> list[Path]:
    """Return the path that `policy` may name, unless it names a bundled preset."""
    return [] if _full_name(model, policy) else [expand(policy)]


def _full_name(model: str | Path, policy: str) -> str | None:
    names = preset_names(model)
    return next((n for n in (policy.lower(), f"{policy.lower()}-slow") if n in names), None)


@cache
def _model_files(model: str | Path) -> list[dict[str, Any]]:
    """Return the content of a model's file, after that of the files which it extends."""
    content = safe_load((ROOT / f"{model}.yaml" if isinstance(model, str) else model).read_bytes())
    return [*([] if model == BASE else _model_files(content.pop("extends", BASE))), content]


@cache
def _bundled(model: str | Path, name: str) -> dict[str, Any]:
    """Merge the sections that apply to a preset, as the head of policies.yaml describes."""
    method, _, speed = name.partition("-")
    keys = ("published", method, name) if speed else (name,)
    sections = (file[key] for file in _model_files(model) for key in keys if key in file)
    preset = _merged({"cache": {"method": method}}, *sections)
    usual, sources = preset.pop("source", ""), preset.get("sources", {})
    values = [*preset["cache"], *preset.get("kv", ()), *preset.keys() & {"speedup"}]
    preset["sources"] = {key: sources.get(key, usual) for key in values if key != "method"}
    if preset.pop("derived", False):
        preset["description"] += " (derived)"
    return preset


def _merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    from omegaconf import OmegaConf

    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.merge(*layers), resolve=False))


def _extended(content: dict[str, Any], path: Path, model: str | Path) -> dict[str, Any]:
    """Lay a user's preset over the one that it `extends`."""
    parent = str(content.pop("extends"))
    if not (name := _full_name(model, parent)):
        raise InputError(f"{path} cannot extend {parent!r}. Use {', '.join(preset_names(model))}.")
    base, own = _bundled(model, name), content["cache"]
    if str(own.get("method", base["cache"]["method"])).lower() != base["cache"]["method"]:
        raise InputError(f"{path} extends {name} and sets another cache.method. Leave one out.")
    if "signal" in base["cache"] and own.get("signal", signal := base["cache"]["signal"]) != signal:
        if "threshold" not in own:
            raise InputError(
                f"The threshold of {name} was tuned on cache.signal={signal}. Give {path} a "
                "cache.threshold of its own."
            )
        own.setdefault("polynomial", None)  # the inherited one fits only the old signal
    changed = [*own, *content.get("kv", ()), *content.keys() & {"speedup"}]
    sources = {"sources": {key: f"Set in {path.name}" for key in changed if key != "method"}}
    # OmegaConf refuses to merge a mapping into a list, before the setting's own check can name it.
    inherited = {key: value for key, value in base["cache"].items() if key not in own}
    return _merged(base | {"cache": inherited}, sources, content)


def _read_preset(path: Path, model: str | Path) -> Preset:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    example = "`flowgen presets skyreels flowcache` prints an example."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the {MAX_BYTES:,} bytes of a preset. {example}")
        with path.open("rb") as file:  # as bytes, so that YAML itself reads a byte order mark
            content: Any = OmegaConf.to_container(OmegaConf.load(file), resolve=False)
    except OSError as error:
        raise InputError(f"Cannot read the preset {path}: {error.strerror or error}.") from error
    except (YAMLError, OmegaConfBaseException) as error:
        cause = " ".join(str(error).split())
        kind = "UTF-8 or UTF-16 text" if isinstance(error, ReaderError) else "YAML"
        raise InputError(f"{path} is not valid {kind}: {cause}. {example}") from error
    given = content.items() if isinstance(content, dict) else ()
    content = {str(key): value for key, value in given if value is not None}
    if "extends" in content:
        content.setdefault("cache", {})
    if not isinstance(content.get("cache"), dict):
        raise InputError(f"{path} has no `cache:` section with settings under it. {example}")
    if isinstance(version := content.get("schema"), int) and version > SCHEMA:
        raise InputError(
            f"{path} has schema {version}, and this flowgen reads up to {SCHEMA}. Upgrade flowgen."
        )
    try:
        preset = Preset.model_validate(
            {key: value for key, value in content.items() if key != "extends"}
        )
        if "extends" in content:
            return Preset.model_validate(_extended(content, path, model))
        return preset
    except ValidationError as error:
        keys = ["extends", *(field.alias or name for name, field in Preset.model_fields.items())]
        raise InputError(f"In {path}: {explain(error, keys)}") from error
