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
from flowgen.config.resolve import NOT_FLAGS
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
    "min_length": "length at least {}",
    "max_length": "length at most {}",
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
values that a preset really uses. `cache.method` names the policy, and only a preset can set it."""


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
        yield Option(f"`{usage}{' ...' * repeats}`", info.help or "", _default(declared.default))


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
    optional = NoneType in get_args(field.annotation)
    return _values(_members(field.annotation)[0], field.metadata) + ", or `null`" * optional


def _values(kind: Any, constraints: Sequence[Any] = ()) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        inner = [each for extra in arguments[1:] for each in getattr(extra, "metadata", [extra])]
        return _values(arguments[0], [*constraints, *inner])
    if origin is Literal:
        return ", ".join(map(_code, arguments))
    name = f"list of ({_values(arguments[0])})" if origin is list else KINDS[kind]
    return ", ".join([name, *_bounds(constraints)])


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


def _command_sections(named: Mapping[str, Any]) -> Iterator[str]:
    users: dict[Option, list[str]] = defaultdict(list)
    for name, command in named.items():
        for option in options(command):
            users[option].append(name)
    shared = {o: names for o, names in users.items() if len(names) > 1 and o.usage[1] == "-"}
    header = ("Option", "Meaning", "Default")

    yield "## Commands"
    for name, command in named.items():
        yield f"### flowgen {name}"
        yield inspect.getdoc(command.callback) or ""
        yield _table(header, (option for option in options(command) if option not in shared))
        if any(name in names for names in shared.values()):
            yield "It also takes [shared options](#shared-options)."

    yield "## Shared options"
    groups: dict[tuple[str, ...], list[Option]] = defaultdict(list)
    for option, names in shared.items():
        groups[tuple(names)].append(option)
    for group in sorted(groups, key=len, reverse=True):
        yield f"For {_names(group)}:"
        yield _table(header, groups[group])


def _limits() -> Iterator[tuple[str, str]]:
    for name, field in Settings.model_fields.items():
        if _bounds(field.metadata) and name not in NOT_FLAGS:
            label = "PROMPT" if name == "prompt" else flag(name)
            yield _code(label), _values(_members(field.annotation)[0], field.metadata)


def _cache_rows() -> Iterator[tuple[str, ...]]:
    """Yield one row for the policies that agree on a setting, and keep a key's rows together."""
    users: dict[str, dict[Setting, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in POLICIES.built_in:
        for setting in settings("cache", POLICIES[name]):
            users[setting.key][setting].append(name)
    for variants in users.values():
        for setting, names in variants.items():
            yield (*setting, "all" if len(names) == len(POLICIES.built_in) else _names(names))


def _setting_sections() -> Iterator[str]:
    header, samplers = ("Key", "Meaning", "Values", "Default"), sampler_classes()
    yield from ("## Settings", SETTINGS)
    for name, owner in samplers.items():
        yield f"### Sampler of the {name} models"
        yield _table(header, settings("sampler", owner))

    yield from ("### Cache", CACHE, _table((*header, "Policies"), _cache_rows()))
    yield "Each model supports only some values of these settings. The first is its default."
    choices = [MODELS[name].cache_choices for name in samplers]
    keys = dict.fromkeys(key for own in choices for key in own)
    rows = (
        [f"`cache.{key}`", *(_names(own.get(key, ())) or "all" for own in choices)] for key in keys
    )
    yield _table(("Key", *map(_code, samplers)), rows)

    yield from ("### KV cache", _table(header, settings("kv", KVSettings)))
    yield from ("### Engine", _table(header, settings("engine", EngineSettings)))


def render() -> str:
    limits = ("## Limits", _table(("Option", "Values"), _limits()))
    blocks = (INTRODUCTION, *_command_sections(commands()), *limits, *_setting_sections())
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
