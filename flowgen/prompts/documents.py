"""JSON, JSON Lines and YAML: a list of prompts or of rows, which may stand under `prompts`."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from flowgen.errors import LineError
from flowgen.prompts.row import Record, proper_key

LISTS = ("prompts", "jobs", "rows")  # the keys beside one of these apply to all its rows
GAP = re.compile(r"[\s,]*")
Pairs = list[tuple[str, Any]]


class _Object(Pairs):
    """A dict would hide a repeated key."""


def json_records(text: str) -> Iterator[Record]:
    decoder, line, counted = json.JSONDecoder(object_pairs_hook=_Object), 1, 0

    def values(position: int, shared: Pairs, closed: bool) -> Iterator[Record]:
        nonlocal line, counted
        while position := _next_value(text, position, closed):
            start = position - 1
            line, counted = line + text.count("\n", counted, start), start
            value, position = decoder.raw_decode(text, start)
            if not closed and isinstance(value, _Object) and (key := _list_key(value)):
                opening = re.compile(rf'"{key}"\s*:\s*\[').search(text, start)
                others = [pair for pair in value if pair[0] != key]
                yield from values(opening.end() if opening else start, others, closed=True)
            elif not closed and type(value) is list:
                yield from values(start + 1, shared, closed=True)
            else:
                yield from _record(line, value, shared)

    try:
        yield from values(0, [], closed=False)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "a value is too large")
        raise LineError(getattr(error, "lineno", line), f"it is not JSON ({cause}).") from error


def _next_value(text: str, position: int, closed: bool) -> int:
    """One past where it starts, or 0 at the end of the list or of the text."""
    position = GAP.match(text, position).end()  # type: ignore[union-attr]
    return 0 if text[position : position + 1] == "]" * closed else position + 1


def yaml_records(text: str) -> Iterator[Record]:
    """From its nodes, which know their lines and leave `no` or `007` as text."""
    try:
        for node in yaml.compose_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            shared: Pairs = []
            if isinstance(node, yaml.MappingNode) and (key := _list_key(top := _plain(node, 2))):
                shared = [pair for pair in top if pair[0] != key]
                node = next(value for name, value in node.value if name.value == key)
            for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                if item is node and isinstance(node, yaml.ScalarNode) and node.value:
                    raise LineError(1, "it is not a list. Start each prompt's line with `- `.")
                yield from _record(item.start_mark.line + 1, _plain(item, 2), shared)
    except yaml.YAMLError as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise LineError(
            mark.line + 1 if mark else 1,
            f"it is not YAML ({cause}). Indent with spaces, and quote a prompt that holds `: `.",
        ) from error


def _plain(node: yaml.Node, depth: int) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if not depth:
        return []
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, depth - 1) for item in node.value]
    own = _Object((str(key.value), _plain(value, depth - 1)) for key, value in node.value)
    for key, value in node.value:
        if key.value == "<<" and isinstance(value, yaml.MappingNode):
            own = _Object(_with([pair for pair in own if pair[0] != "<<"], _plain(value, depth)))
    return own


def _list_key(pairs: Pairs) -> str | None:
    return next((key for key, value in pairs if key.lower() in LISTS and type(value) is list), None)


def _record(line: int, value: Any, shared: Pairs) -> Iterator[Record]:
    if value not in (None, "", []):
        pairs = value if isinstance(value, _Object) else [("prompt", value)]
        yield Record(line, _with(pairs, shared))


def _with(own: Pairs, shared: Pairs) -> Pairs:
    keys = {proper_key(key) for key, _ in own} if shared else ()
    return [*own, *(pair for pair in shared if (proper_key(pair[0]) or "") not in keys)]
