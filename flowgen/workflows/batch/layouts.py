"""Expands prompt rows into named, seeded videos, and checks that the disk can hold those names."""

import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from flowgen.config.options import Options
from flowgen.config.schema import SEEDS
from flowgen.engine.outputs import default_stem
from flowgen.errors import InputError
from flowgen.io.mp4 import FORMATS
from flowgen.io.prompts.file import PromptFile
from flowgen.io.prompts.row import Row
from flowgen.paths import expand, file_name
from flowgen.workflows.batch.jobs import MAX_SAMPLES, BatchOptions
from flowgen.workflows.seeds import RANDOM_SEEDS

VBENCH_SAMPLES, PHYSICS_SECONDS, PHYSICS_FPS = 5, 5, 24
PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".avif")
CLIPS = (".mp4", ".mov", ".mkv", ".webm", ".avi")
DEFAULT_NAME_MAX = 255  # bytes in a name
WINDOWS_FORBIDDEN = re.compile(r'[<>:"|?*\\]')  # also on disks and shares that serve Windows


class NamedRow(NamedTuple):
    """One video's row, file name and seed, before its settings are checked."""

    row: Row
    name: str
    seed: int
    sample: int = 0


def name_rows(source: PromptFile, batch: BatchOptions, options: Options) -> Iterator[NamedRow]:
    seed = int(options.get("seed") or 0)
    if batch.layout == "vbench":
        return _vbench(source, batch, seed)
    if batch.layout == "physics-iq":
        return _physics_iq(source, batch, options, seed)
    return _plain(_selected(source.rows, batch), batch, seed)


def _plain(rows: list[Row], batch: BatchOptions, seed: int) -> Iterator[NamedRow]:
    """Name each video from its row alone, so that editing the file renames no other video."""
    repeats: Counter[str] = Counter()
    samples, queue = batch.samples or 1, batch.queue
    for row in rows:
        values = row.values
        content = sorted(item for item in values.items() if item[0] not in ("seed", "dimension"))
        tag = _digest(repr(content))[:5].hex()
        start = (seed + int(tag, 16)) % RANDOM_SEEDS if queue and queue.scatters_seeds else seed
        first = values.get("seed", start + samples * repeats[tag])
        repeats[tag] += "seed" not in values
        given, suffix = _stem(values.get("output", "")), queue.suffix if queue else ".mp4"
        if queue and (own := os.path.splitext(values.get("output", ""))[1].lower()) in FORMATS:  # noqa: PTH122
            given, suffix = values["output"][: -len(own)], own
        for index in range(samples):
            number = f"-{index}" if samples > 1 else ""
            if "output" in values:
                stem = given + number
            elif "from" in values:
                stem = f"{file_name(values['from']).partition('.')[0][:100]}-{tag}{number}"
            else:
                stem = f"{default_stem(values['prompt'], first + index)}-{tag}"
            yield NamedRow(row, stem + suffix, first + index, index)


def _vbench(source: PromptFile, batch: BatchOptions, seed: int) -> Iterator[NamedRow]:
    """Name videos as VBench does. A seed depends on the name, not on the selection or policy."""
    labels = source if batch.names is None else PromptFile(batch.names)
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
    if clashes := [
        row.line for row in rows if row.values["prompt"] != prompts[row.values["output"]]
    ]:
        source.warnings.append(
            f"{len(clashes)} prompts, the first on line {clashes[0]}, have the name of an "
            "earlier one, which is made instead."
        )
    for line, values in _selected(rows, batch):
        name = values["output"]
        first = int.from_bytes(_digest(name)[:4]) + MAX_SAMPLES * seed
        row = Row(line, values | {"prompt": prompts[name]})
        for index in range(batch.samples or VBENCH_SAMPLES):
            own = values["seed"] + index if "seed" in values else (first + index) % SEEDS
            yield NamedRow(row, f"{name}-{index}.mp4", own)


def _physics_iq(
    source: PromptFile, batch: BatchOptions, options: Options, seed: int
) -> Iterator[NamedRow]:
    fixed = ("frames", "seconds", "image", "video", "keep_clip")
    if batch.samples not in (None, 1) or any(options.get(key) for key in fixed):
        raise InputError(
            "--layout physics-iq makes one video of five seconds for each input. Leave out "
            "--samples, --frames, --seconds, --image, --video and --keep-clip."
        )
    if batch.inputs is None and not batch.dry_run:
        raise InputError("--layout physics-iq needs --inputs, such as the folder switch-frames.")
    fps = f"{str(options.get('fps') or PHYSICS_FPS).removesuffix('.0')}FPS"
    inputs = None if batch.inputs is None else _numbered(expand(batch.inputs), fps)
    if inputs is None:
        source.warnings.append("Without --inputs, the costs are of videos from the prompts alone.")
    for line, values in _selected(source.rows, batch):
        if "take-1" not in values.get("scenario", "take-1"):
            continue
        name = _stem(values.get("output", ""))
        if not re.match(r"\d{4}_", name) or values.keys() & {*fixed}:
            source.note(line, "it needs a generated_video_name like 0001_x.mp4, and no length.")
        elif inputs is not None and len(found := inputs[name[:4]]) != 1:
            source.note(
                line,
                f"{batch.inputs} has {len(found)} pictures or clips that start with {name[:4]}. "
                "Name a folder with one, such as switch-frames or split-videos/conditioning.",
            )
        else:
            start: dict[str, Any] = {"seconds": PHYSICS_SECONDS}
            if inputs is not None:
                start["video" if found[0].suffix.lower() in CLIPS else "image"] = str(found[0])
            yield NamedRow(Row(line, values | start), f"{name}.mp4", values.get("seed", seed))


def _numbered(folder: Path, fps: str) -> dict[str, list[Path]]:
    """Return the benchmark's inputs by their number, at the video's rate or else as filmed."""
    if not folder.is_dir():
        raise InputError(f"--inputs {folder} is not a folder.")
    found = defaultdict(list)
    for path in folder.absolute().rglob("*"):
        is_input = re.match(r"\d{4}(?!_(testing-videos|video-masks|full-videos)_)\D", path.name)
        if is_input and path.suffix.lower() in PICTURES + CLIPS:
            found[path.name[:4]].append(path)
    for paths in found.values():
        if all(path.suffix.lower() in CLIPS for path in paths):
            at_rates = ([p for p in paths if p.parent.name == rate] for rate in (fps, "30FPS"))
            paths[:] = next(filter(None, at_rates), paths)
    return found


def _selected(rows: list[Row], batch: BatchOptions) -> list[Row]:
    if not (wanted := batch.wanted_dimensions):
        return rows
    known = {name for row in rows for name in row.values.get("dimension", ())}
    if missing := wanted - known:
        choices = ", ".join(sorted(known)) or "VBench_full_info.json, as the file or as --names"
        raise InputError(f"No prompt has the dimension {min(missing)!r}. Use {choices}.")
    return [row for row in rows if wanted & row.values.get("dimension", set())]


def report_name(video: str) -> str:
    return f"{video.removesuffix('.mp4')}.json"


def _stem(name: str) -> str:
    return name[:-4] if name.lower().endswith(".mp4") else name


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def check_names(lines: Mapping[str, int], folder: Path) -> Iterator[tuple[int, str]]:
    """Yield the line and problem of each name that would fail in `folder`, which may not exist."""
    place = _same_disk(folder)
    limit = os.pathconf(place, "PC_NAME_MAX") if hasattr(os, "pathconf") else DEFAULT_NAME_MAX
    alike: dict[str, list[str]] = defaultdict(list)
    risky: dict[frozenset[str], str] = {}
    for name, line in lines.items():
        if problem := _problem(name, limit - len(report_name(name)) + len(name)):
            yield line, problem
            continue
        alike[unicodedata.normalize("NFD", name).casefold()].append(name)
        if odd := WINDOWS_FORBIDDEN.findall(name):
            risky.setdefault(frozenset(odd), name)

    for name in risky.values():
        if not _can_create([name], place):
            yield lines[name], f"this disk cannot hold the name {name!r}. Use another disk."
    for first, *others in alike.values():
        if others and not _can_create([first, *others], place):
            both = f"{others[0]!r} from {first!r} of line {lines[first]}"
            yield lines[others[0]], f"this disk cannot tell {both}. Use a case-sensitive one."


def _problem(name: str, limit: int) -> str | None:
    if re.search(r"[/\x00-\x1f]", name) or os.path.basename(name) != name:  # noqa: PTH119
        return f"{name[:80]!r} cannot name a file: it holds a slash or a control character."
    if (size := len(name.encode())) > limit:
        return (
            f"its video's name has {size} bytes, and this disk allows {limit}. Give a shorter "
            "one, under --layout vbench with --names."
        )
    if name.casefold() in ("summary.mp4", *FORMATS):
        return f"a video cannot be called {name}, since its report would be lost."
    return None


def _can_create(names: list[str], place: Path) -> bool:
    with TemporaryDirectory(".partial", "names.", place) as scratch:
        try:
            for name in names:
                Path(scratch, name).touch(exist_ok=False)
        except OSError:
            return False
        # NTFS takes what follows a colon for a stream of a file with a shorter name.
        return all(path.suffix in FORMATS for path in Path(scratch).iterdir())


def _same_disk(folder: Path) -> Path:
    """Return a folder on the same disk to try names in, if possible outside the video folder."""
    nearest = next(path for path in (folder, *folder.parents) if path.is_dir())
    outside = nearest == folder and os.access(folder.parent, os.W_OK)
    return folder.parent if outside and not os.path.ismount(folder) else nearest
