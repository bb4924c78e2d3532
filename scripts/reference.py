"""Write docs/reference.md from the commands' options and the settings' classes.

    python -m scripts.reference

Types, defaults and help are read from flowgen's own declarations, because typer, click and pydantic
each describe them differently from one version to the next.
"""

import inspect
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.main import get_command

from flowgen.caching.policy import POLICIES
from flowgen.cli.app import app
from flowgen.config.options import NOT_FLAGS
from flowgen.config.schema import EngineSettings, KVSettings, Settings
from flowgen.config.validation import flag
from flowgen.models.base import MODELS

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

METAVARS = {str: "TEXT", int: "N", float: "X", Path: "PATH"}
KINDS = {str: "text", int: "integer", float: "number", bool: "`true`, `false`"}
BOUNDS = {
    "ge": "at least {}",
    "gt": "above {}",
    "le": "at most {}",
    "lt": "below {}",
    "multiple_of": "a multiple of {}",
    "max_length": "up to {} characters",
}

INTRODUCTION = """\
# Options and settings

`python -m scripts.reference` generates this page from the code. Do not edit it by hand.

It covers the built-in models and policies. [Models](models.md) has each model's default size,
length and step count. Put `--` before a prompt that starts with a dash."""
SETTINGS = """\
Give a setting with `--set KEY=VALUE`, which you can repeat. Write a list as `[1, 0.5]`, and no
value as `null`."""
CACHE = """\
The defaults below apply where a preset gives no value. `flowgen presets MODEL POLICY` prints the
values that a preset really uses. Only a preset can set `cache.method`, the policy's name."""


class Option(NamedTuple):
    usage: str
    help: str
    default: str


class Setting(NamedTuple):
    key: str
    description: str
    values: str
    default: str


def commands() -> dict[str, Any]:
    group: Any = get_command(app)
    return dict(group.commands)


def options(command: Any) -> Iterator[Option]:
    """Yield a command's arguments and options, in the order of their declaration."""
    parameters = {parameter.name: parameter for parameter in command.params}
    for name, declared in inspect.signature(command.callback).parameters.items():
        annotation, info = get_args(declared.annotation)
        parameter, kind = parameters[name], _members(annotation)[0]
        repeats = get_origin(kind) is list
        if parameter.param_type_name == "argument":
            usage = name.upper()
        elif kind is bool:
            usage = " / ".join([*parameter.opts, *parameter.secondary_opts])
        else:
            metavar = info.metavar or METAVARS[get_args(kind)[0] if repeats else kind]
            usage = f"{parameter.opts[0]} {metavar}"
        yield Option(
            f"`{usage}{' ...' if repeats else ''}`", info.help or "", _default(declared.default)
        )


def _default(value: object) -> str:
    if value is inspect.Parameter.empty:
        return "required"
    if value is None or value is False:
        return ""
    return "on" if value is True else _code(value)


def settings(section: str, owner: type[BaseModel]) -> Iterator[Setting]:
    for name, field in owner.model_fields.items():
        if (key := f"{section}.{name}") != "cache.method":
            default = field.get_default(call_default_factory=True)
            shown = "required" if field.is_required() else _code(default)
            yield Setting(f"`{key}`", field.description or "", _field_values(field), shown)


def sampler_classes() -> dict[str, type[BaseModel]]:
    """Return the class of each family's `sampler.` settings, by the family's first model."""
    first: dict[Any, str] = {}
    for name in MODELS.built_in:
        first.setdefault(MODELS[name].settings_type.model_fields["sampler"].annotation, name)
    return {name: owner for owner, name in first.items()}


def _members(annotation: Any) -> list[Any]:
    """Return the members of a union other than None, or else the type itself."""
    union = get_origin(annotation) in (Union, UnionType)
    return (
        [kind for kind in get_args(annotation) if kind is not NoneType] if union else [annotation]
    )


def _field_values(field: FieldInfo) -> str:
    return _values(_members(field.annotation)[0], field.metadata)


def _values(kind: Any, constraints: Sequence[Any] = ()) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        inner = [each for extra in arguments[1:] for each in getattr(extra, "metadata", [extra])]
        return _values(arguments[0], [*constraints, *inner])
    if origin is Literal:
        return ", ".join(map(_code, arguments))
    if origin is list:
        return f"a list of up to {max(getattr(c, 'max_length', 0) for c in constraints):,}"
    return ", ".join(_bounds(constraints)) or KINDS[kind]


def _bounds(constraints: Sequence[Any]) -> list[str]:
    found = {
        name: f"{value:,.12g}"
        for name in BOUNDS
        for constraint in constraints
        if (value := getattr(constraint, name, None)) is not None
    }
    closed = [f"{found.pop('ge')} to {found.pop('le')}"] if {"ge", "le"} <= found.keys() else []
    return closed + [BOUNDS[name].format(value) for name, value in found.items()]


def _code(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in cells) + " |"

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])


def _names(names: Iterable[str]) -> str:
    return ", ".join(map(_code, names))


def _options_table(listed: Iterable[Option]) -> str:
    def meaning(option: Option) -> str:
        notes = {"": "", "required": " Required."}
        return option.help + notes.get(option.default, f" Default: {option.default}.")

    return _table(("Option", "Meaning"), ((option.usage, meaning(option)) for option in listed))


def _command_sections(named: Mapping[str, Any]) -> Iterator[str]:
    users: dict[Option, list[str]] = defaultdict(list)
    for name, command in named.items():
        for option in options(command):
            users[option].append(name)
    shared = {o: names for o, names in users.items() if len(names) > 1 and o.usage[1] == "-"}

    yield from ("## Commands", "Most also take [shared options](#shared-options).")
    for name, command in named.items():
        yield f"### flowgen {name}"
        yield inspect.getdoc(command.callback) or ""
        yield _options_table(option for option in options(command) if option not in shared)

    yield "## Shared options"
    groups: dict[tuple[str, ...], list[Option]] = defaultdict(list)
    for option, names in shared.items():
        groups[tuple(names)].append(option)
    for group in sorted(groups, key=len, reverse=True):
        yield f"For {_names(group)}:"
        yield _options_table(groups[group])


def _limits() -> Iterator[tuple[str, str]]:
    for name, field in Settings.model_fields.items():
        if _bounds(field.metadata) and name not in NOT_FLAGS:
            label = "PROMPT" if name == "prompt" else flag(name)
            yield _code(label), _values(_members(field.annotation)[0], field.metadata)


def _cache_sections() -> Iterator[str]:
    """Yield a table for each set of policies that share settings, so that a key stands once."""
    users: dict[str, dict[str, Setting]] = defaultdict(dict)
    for name in POLICIES.built_in:
        for setting in settings("cache", POLICIES[name]):
            users[setting.key][name] = setting
    groups: dict[tuple[str, ...], list[Setting]] = defaultdict(list)
    for variants in users.values():
        usual, *_ = variants.values()
        others = (
            f"; {name}: {own.default}" for name, own in variants.items() if own[3] != usual[3]
        )
        groups[tuple(variants)].append(usual._replace(default=usual.default + "".join(others)))
    for names, group in groups.items():
        yield from (f"For {_names(names)}:", _settings_table(group))


def _settings_table(listed: Iterable[Setting]) -> str:
    """Leave out the values where the description names them, or the default shows their type."""

    def row(setting: Setting) -> tuple[str, str, str]:
        named = all(value in setting.description for value in setting.values.split(", "))
        values = "" if named or setting.values == KINDS[bool] else f" ({setting.values})"
        return setting.key, setting.description + values, setting.default

    return _table(("Key", "Meaning", "Default"), map(row, listed))


def _setting_sections() -> Iterator[str]:
    samplers = sampler_classes()
    yield from ("## Settings", SETTINGS)
    for name, owner in samplers.items():
        yield f"### Sampler of the {name} models"
        yield _settings_table(settings("sampler", owner))
    yield from ("### Cache", CACHE, *_cache_sections())
    yield from ("### KV cache", _settings_table(settings("kv", KVSettings)))
    yield from ("### Engine", _settings_table(settings("engine", EngineSettings)))


def render() -> str:
    limits = ("## Limits", _table(("Option", "Values"), _limits()))
    blocks = (INTRODUCTION, *_command_sections(commands()), *limits, *_setting_sections())
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
