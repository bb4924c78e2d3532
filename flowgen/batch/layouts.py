"""Which videos a file's rows stand for, and what each is called."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from flowgen.batch.order import MAX_SAMPLES, Order
from flowgen.errors import InputError
from flowgen.media.destination import default_stem
from flowgen.paths import expand
from flowgen.prompts.file import PromptFile
from flowgen.prompts.row import Row
from flowgen.settings.resolve import Options
from flowgen.settings.schema import SEEDS

VBENCH_SAMPLES, PHYSICS_SECONDS = 5, 5
PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".avif")
CLIPS = (".mp4", ".mov", ".mkv", ".webm", ".avi")


class Draft(NamedTuple):
    """A video whose settings have not been checked."""

    row: Row
    name: str
    seed: int


def drafts(source: PromptFile, order: Order, options: Options) -> Iterator[Draft]:
    seed = options.get("seed") or 0
    if order.layout == "vbench":
        return _vbench(source, order, seed)
    if order.layout == "physics-iq":
        return _physics_iq(source, order, options, seed)
    return _plain(_selected(source.rows, order), order.samples or 1, seed)


def _plain(rows: list[Row], samples: int, seed: int) -> Iterator[Draft]:
    """A name depends on its row alone, so that editing the file renames no other video."""
    repeats: Counter[str] = Counter()
    for row in rows:
        values = row.values
        shaping = sorted(item for item in values.items() if item[0] not in ("seed", "dimension"))
        mark = _digest(repr(shaping))[:5].hex()
        first = values.get("seed", seed + samples * repeats[mark])
        repeats[mark] += "seed" not in values
        for index in range(samples):
            if "output" in values:
                stem = _stem(values["output"]) + f"-{index}" * (samples > 1)
            else:
                stem = f"{default_stem(values['prompt'], first + index)}-{mark}"
            yield Draft(row, f"{stem}.mp4", first + index)


def _vbench(source: PromptFile, order: Order, seed: int) -> Iterator[Draft]:
    """A seed follows from its name, so it is the same in any selection and under any policy."""
    labels = source if order.names is None else PromptFile(order.names)
    if len(labels.rows) != len(source.rows):
        raise InputError(
            f"{source.name} has {len(source.rows):,} prompts and --names has "
            f"{len(labels.rows):,}. They pair in order, so give one name for each prompt."
        )
    rows = []
    for row, label in zip(source.rows, labels.rows, strict=True):
        if "output" in row.values:
            source.note(row.line, "--layout vbench names the videos. Use --names, not `output`.")
        dimensions = row.values.get("dimension", set()) | label.values.get("dimension", set())
        named = {"output": label.values["prompt"], "dimension": dimensions}
        rows.append(Row(row.line, row.values | named))
    # The first prompt of a name stands for it, whichever dimension lists the name.
    prompts = {row.values["output"]: row.values["prompt"] for row in reversed(rows)}
    if unlike := [
        row.line for row in rows if row.values["prompt"] != prompts[row.values["output"]]
    ]:
        source.warnings.append(
            f"{len(unlike)} prompts, the first on line {unlike[0]}, have the name of an earlier "
            "one, which is made instead."
        )
    for line, values in _selected(rows, order):
        name = values["output"]
        first = int.from_bytes(_digest(name)[:4]) + MAX_SAMPLES * seed
        row = Row(line, values | {"prompt": prompts[name]})
        for index in range(order.samples or VBENCH_SAMPLES):
            own = values["seed"] + index if "seed" in values else (first + index) % SEEDS
            yield Draft(row, f"{name}-{index}.mp4", own)


def _physics_iq(source: PromptFile, order: Order, options: Options, seed: int) -> Iterator[Draft]:
    fixed = ("frames", "seconds", "image", "video", "keep_clip")
    if order.samples not in (None, 1) or any(options.get(key) for key in fixed):
        raise InputError(
            "--layout physics-iq makes one video of five seconds for each input. Leave out "
            "--samples, --frames, --seconds, --image, --video and --keep-clip."
        )
    if order.inputs is None and not order.dry_run:
        raise InputError("--layout physics-iq needs --inputs, such as the folder switch-frames.")
    inputs = None if order.inputs is None else _numbered(expand(order.inputs))
    if inputs is None:
        source.warnings.append("Without --inputs, the costs are of videos from the prompts alone.")
    for line, values in _selected(source.rows, order):
        if "take-1" not in values.get("scenario", "take-1"):
            continue
        name = _stem(values.get("output", ""))
        if not re.match(r"\d{4}_", name) or values.keys() & {*fixed}:
            source.note(line, "it needs a generated_video_name like 0001_x.mp4, and no length.")
        elif inputs is not None and len(found := inputs[name[:4]]) != 1:
            source.note(
                line,
                f"{order.inputs} has {len(found)} pictures or clips that start with {name[:4]}. "
                "Name a folder with one, such as switch-frames or conditioning-videos/24FPS.",
            )
        else:
            start: dict[str, Any] = {"seconds": PHYSICS_SECONDS}
            if inputs is not None:
                start["video" if found[0].suffix.lower() in CLIPS else "image"] = str(found[0])
            yield Draft(Row(line, values | start), f"{name}.mp4", values.get("seed", seed))


def _numbered(folder: Path) -> dict[str, list[Path]]:
    if not folder.is_dir():
        raise InputError(f"--inputs {folder} is not a folder.")
    found = defaultdict(list)
    for path in folder.absolute().rglob("*"):
        if re.match(r"\d{4}\D", path.name) and path.suffix.lower() in PICTURES + CLIPS:
            found[path.name[:4]].append(path)
    return found


def _selected(rows: list[Row], order: Order) -> list[Row]:
    if not (wanted := set(order.dimensions)):
        return rows
    known = {name for row in rows for name in row.values.get("dimension", ())}
    if missing := wanted - known:
        choices = ", ".join(sorted(known)) or "VBench_full_info.json, as the file or as --names"
        raise InputError(f"No prompt has the dimension {min(missing)!r}. Use {choices}.")
    return [row for row in rows if wanted & row.values.get("dimension", set())]


def _stem(name: str) -> str:
    return name[:-4] if name.lower().endswith(".mp4") else name


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
