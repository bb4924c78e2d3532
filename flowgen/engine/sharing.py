"""Decides what a video's file tells of its making, and keeps the whole record on this machine.

By default the file holds only the record's name. That is a keyed hash, so that nobody can test a
guess at the prompt against it, and yet one machine gives the same video the same bytes.
"""

import hmac
import json
import math
import os
import re
import secrets
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from flowgen.config.parts import PART_KEYS
from flowgen.config.schema import INPUT_KEYS, Affects, EarlierRun, EngineSettings
from flowgen.engine.recipe import canonical_json
from flowgen.io.caches import assets, shares, trim_cache, write_cache_file
from flowgen.paths import file_name
from flowgen.version import __version__

SCHEMA = 1  # of the record in a video's metadata, and of a stored one
MAX_BYTES = 100_000_000  # of each share: about 30,000 videos. The least recently used go first


def record_name(record: EarlierRun) -> str:
    content = canonical_json(_portable(record.model_dump())).encode()
    return hmac.digest(_key(assets()), content, "sha256").hex()[:32]


def video_comment(record: EarlierRun) -> str | None:
    """Return the comment for a video's metadata: the name, the record too, or else nothing."""
    content: dict[str, Any] = {"schema": SCHEMA, "record": record_name(record)}
    if (wanted := record.settings["metadata"]) is False:
        return None
    if wanted:
        shared = _portable(_used_part(record))
        content |= {"flowgen": __version__, "prompt": shared["settings"]["prompt"], **shared}
    return canonical_json(content)


def record_file(record: EarlierRun) -> bytes:
    return json.dumps({"schema": SCHEMA, **record.model_dump()}).encode()


def keep_record(record: EarlierRun, bulk: bool) -> None:
    """Store a record, with its paths, in the share of single videos or in that of `bulk` work."""
    folder = shares("records")[bulk]
    write_cache_file(folder / f"{SCHEMA}-{record_name(record)}.json", record_file(record))
    trim_cache(folder, MAX_BYTES)


def stored_record(name: object) -> Any:
    """Return the stored record of this name, or None."""
    if not isinstance(name, str) or not re.fullmatch("[0-9a-f]{32}", name):
        return None
    for folder in shares("records"):
        with suppress(OSError, ValueError):
            content = json.loads((path := folder / f"{SCHEMA}-{name}.json").read_bytes())
            with suppress(OSError):  # another user's file
                os.utime(path)
            return content
    return None


def settings_without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Return settings with files' names in place of their paths."""
    keys = settings.keys() & {*INPUT_KEYS, *PART_KEYS, "policy"}
    named = settings | {key: file_name(settings[key]) for key in keys if settings[key]}
    if settings.get("lora"):
        named["lora"] = [lora | {"path": file_name(lora["path"])} for lora in settings["lora"]]
    if settings.get("draft_of"):
        named["draft_of"] = settings_without_paths(settings["draft_of"])
    return named


def _portable(record: dict[str, Any]) -> dict[str, Any]:
    """Return a record with nothing of this machine, or of how the video was asked for, in it."""
    settings = settings_without_paths(record["settings"])
    settings |= {"device": None, "max_memory": None}
    rounding = EngineSettings.affecting(Affects.ROUNDING)  # the others suit a run to one machine
    settings["engine"] = {k: v for k, v in settings.get("engine", {}).items() if k in rounding}
    settings["earlier_runs"] = list(map(_portable, settings.get("earlier_runs", ())))
    return {key: record[key] for key in record if key != "chosen"} | {"settings": settings}


def _used_part(record: EarlierRun) -> dict[str, Any]:
    """Return a record without the runs and the prompts that no frame of its video comes from."""
    used, runs = {each["prompt"] for each in record.prompts}, list[dict[str, Any]]()
    stop = math.inf  # the frame from which later runs have replaced this one
    for run in reversed([*record.earlier_runs, record]):
        if (first := run.settings["reused_frames"]) >= stop:
            continue
        spans = [span for span in run.settings["prompt_at"] if span["prompt"] in used]
        prompt = run.settings["prompt"]
        if prompt not in used:  # it held only where the frames came from an earlier run
            prompt = spans.pop(0)["prompt"] if spans else record.prompts[0]["prompt"]
        settings = run.settings | {"prompt": prompt, "prompt_at": spans, "earlier_runs": []}
        prompts = [each for each in run.prompts if each["prompt"] in used]
        runs.insert(0, run.model_dump() | {"settings": settings, "prompts": prompts})
        stop = first
    *earlier, last = runs
    return last | {"settings": last["settings"] | {"earlier_runs": earlier}}


@cache
def _key(folder: Path) -> bytes:
    """Return this machine's key. Where none can be stored, each process has its own."""
    path, key = folder / "record-key", secrets.token_bytes(32)
    if not os.path.exists(path):  # noqa: PTH110
        write_cache_file(path, key)
    with suppress(OSError):
        return path.read_bytes() or key
    return key
