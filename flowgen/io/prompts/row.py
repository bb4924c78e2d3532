"""Normalises one row of a prompt file: maps key aliases to option names and converts the values."""

import re
import unicodedata
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

from flowgen.config.options import SECTIONS, parse_value
from flowgen.config.other_tools import advice_for
from flowgen.config.parts import PART_KEYS, split_strength
from flowgen.config.schema import parse_size
from flowgen.config.timed_prompts import parse_spans
from flowgen.errors import InputError

INT_KEYS = ("seed", "width", "height", "frames", "steps", "kv_budget", "kv_bits")
FLOAT_KEYS = ("seconds", "fps", "guidance", "speedup", "output_fps")
TEXT_KEYS = (
    "prompt",
    "negative",
    "output",
    "policy",
    "model",
    "image",
    "end_image",
    "video",
    "scenario",
    "aspect",
    "from",
    "redo_from",
    "output_size",
    *PART_KEYS,
)
ALIASES = {
    "prompt": "prompts prompten prompttext positiveprompt promptpositive",
    "caption": "text description",  # the prompt, if there is none
    "negative": "negativeprompt promptnegative",
    "output": "outputname outputfile filename videoname generatedvideoname",
    "image": "imagepath imagename imagefile startimage firstframe inputimage",
    "end_image": "lastframe",
    "video": "clip videopath",
    "frames": "numframes framecount durationframes lengthframes",
    "seconds": "duration lengths lengthseconds",
    "size": "resolution",
    "steps": "numinferencesteps",
    "guidance": "guidancescale",
    "dimension": "dimensions",
    "prompt_at": "",
    "lora": "loras",
    "aspect": "aspectratio",
}
KEYS = {key.replace("_", ""): key for key in (*TEXT_KEYS, *INT_KEYS, *FLOAT_KEYS, *ALIASES)}
KEYS |= {alias: key for key, aliases in ALIASES.items() for alias in aliases.split()}
UNITS = re.compile(r"[(\[](s|secs?|seconds|px|pixels|wxh|optional|required|english)[)\]]")
SILENTLY_IGNORED = ("auxiliary_info", "category", "image_type")  # of the benchmarks' own files
NOT_TYPOS = ("speed", "weight", "weights", "mode")


class Pairs(list[tuple[str, Any]]):
    """A JSON or YAML object as key-value pairs, since a dict would hide a repeated key."""


class Story(list[str]):
    """The prompts of one video, in the order in which they take over."""


class Record(NamedTuple):
    """A raw row, with its keys and values as the file spells them."""

    line: int
    pairs: list[tuple[str, Any]]


class Row(NamedTuple):
    """A validated row."""

    line: int
    values: dict[str, Any]  # the non-empty values, by canonical key


@lru_cache(1000)
def proper_key(spelt: str) -> str | None:
    """Return the canonical key for a user's spelling, or None if it is unknown."""
    spelt = unicodedata.normalize("NFKC", spelt).strip().casefold()
    if "." in spelt and spelt.partition(".")[0] in SECTIONS:
        return spelt
    return KEYS.get(_bare(spelt)) or KEYS.get(_bare(UNITS.sub("", spelt)))


def key_for(spelt: str) -> str | None:
    """Return the key that does what another tool's name for a setting does, if there is one."""
    option = re.fullmatch(r"Use --(?:set )?([\w.-]+?)(=\w+)?\.", advice_for(spelt) or "")
    return proper_key(option[1]) if option else None


def to_row(record: Record, ignored: set[str]) -> Row:
    """Validate and convert a record. Its unknown keys are added to `ignored`."""
    values: dict[str, Any] = {}
    for spelt, value in record.pairs:
        value = value.strip() if isinstance(value, str) else value
        if value is None or value == "":
            continue
        if spelt in SECTIONS and isinstance(value, Pairs):
            values |= {f"{spelt}.{name}": inner for name, inner in value}
        elif (key := proper_key(spelt)) is None:
            _refuse_typo(spelt)
            ignored.add(spelt)
        elif key in values:
            raise InputError(f"it gives the {key} twice, the second time as {spelt!r}. Keep one.")
        elif isinstance(value, Story):
            values[key], *later = (_converted(key, each.strip()) for each in value)
            values |= {"story": later} if later else {}
        else:
            values[key] = _converted(key, value)
    if "story" in values and "prompt_at" in values:
        raise InputError("it has both a list of prompts and prompt_at. Keep one.")
    if caption := values.pop("caption", None):
        values.setdefault("prompt", caption)
    if "from" in values:
        values.setdefault("prompt", "")  # the earlier video has one
    if "prompt" not in values:
        keys = [repr(spelt[:40]) for spelt, value in record.pairs if value not in (None, "")]
        raise InputError(f"it has no prompt, only {', '.join(keys[:5]) or 'gaps'}. Give one.")
    for key, side in zip(("width", "height"), values.pop("size", ()), strict=False):
        if values.setdefault(key, side) != side:
            raise InputError(f"its size and its {key} differ. Give one of them.")
    return Row(record.line, values)


def _bare(spelt: str) -> str:
    return re.sub(r"[\W_]", "", spelt.casefold())


@lru_cache(1000)
def _refuse_typo(spelt: str) -> None:
    start = _bare(re.split(r"[(\[]", spelt)[0])
    if start == "length" or KEYS.get(start) in ("size", *INT_KEYS, *FLOAT_KEYS):  # unknown unit
        raise InputError(f"{spelt!r} is unclear. Use a plain key, such as frames, seconds or size.")
    for near in get_close_matches(_bare(spelt), KEYS, 1, cutoff=0.75):
        if (
            start not in NOT_TYPOS
            and abs(len(near) - len(_bare(spelt))) <= 1
            and KEYS[near] not in ("caption", "from")
        ):
            raise InputError(
                f"there is no key {spelt!r}. Did you mean {KEYS[near]}? If it holds your own "
                f"notes, rename it to {f'my_notes_{spelt}'!r}, and it is ignored."
            )


def _converted(key: str, value: Any) -> Any:
    if "." in key:
        return parse_value(key, value) if isinstance(value, str) else value
    if key == "prompt_at":  # a cell has one TIME=PROMPT on each line
        if isinstance(value, str):
            value = [line for line in value.splitlines() if line.strip()]
        return parse_spans(value if isinstance(value, list) else [value])
    if key == "lora":  # and one FILE[:STRENGTH]
        listed = value if isinstance(value, list) else str(value).splitlines()
        if not all(isinstance(each, str) for each in listed):
            raise InputError("its lora must be FILE:STRENGTH, or a list of those.")
        files = (each.strip() for each in listed if each.strip().lower() not in ("", "none"))
        return list(map(split_strength, files))
    if key == "dimension":
        names = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        return set(re.findall(r"\w+", names.casefold()))
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"its {key} cannot be {str(value)[:40]}. Give one text or number.")
    if key == "size":
        if sides := parse_size(value):
            return sides
        raise InputError(f"its size cannot be {value!r}. Write it as 960x544, the width first.")
    if key in INT_KEYS or key in FLOAT_KEYS:
        return _number(key, unicodedata.normalize("NFKC", str(value)))
    if re.search(r"[\0\ud800-\udfff]", str(value)):
        raise InputError(f"its {key} holds a NUL or half a character. Remove that.")
    if key in ("prompt", "caption", "negative"):  # as if it had been typed, not pasted
        return unicodedata.normalize("NFC", str(value)).replace("\xa0", " ")
    return str(value)


def _number(key: str, text: str) -> int | float:
    """Parse a number as a spreadsheet may write it, with any locale's separators."""
    if text.isdecimal() and len(text) < 16:
        return int(text)
    grouped = re.fullmatch(r"[1-9]\d{0,2}([ ,.'\u2019])\d{3}(\1\d{3})*", text)
    if grouped and key in INT_KEYS and not re.fullmatch(r"\d+[.,]000", text):
        return int(text.replace(grouped[1], ""))
    power = r"([eE][+-]?\d\d?)?" if key in FLOAT_KEYS else ""  # in a seed, it means lost digits
    plain = re.fullmatch(r"[+-]?(\d{1,15}([.,]\d*)?|[.,]\d+)" + power, text)
    if plain and not (grouped and key in INT_KEYS):  # no setting with decimals comes near 1,000
        number = float(text.replace(",", "."))
        if number.is_integer() or key in FLOAT_KEYS:
            return int(number) if number.is_integer() else number
    example = "1000" if key in INT_KEYS else "2.5"
    raise InputError(f"its {key} cannot be {text[:40]!r}. Write a plain number, such as {example}.")
