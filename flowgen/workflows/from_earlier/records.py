"""Reads and checks the record of an earlier run, which may have been edited or come from anyone."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError, field_validator

from flowgen.config.options import POLICY_KEYS
from flowgen.config.schema import FILE_KEYS, MAX_RUNS, EarlierRun, Prompt, Settings
from flowgen.config.validation import Section, explain
from flowgen.engine.outputs import (
    RECORD,
    SUFFIX,
    UnfinishedVideo,
    folder_of,
    report_names,
    reports_folder,
)
from flowgen.engine.sharing import SCHEMA, stored_record
from flowgen.errors import InputError
from flowgen.io.caches import assets
from flowgen.io.mp4 import read_comment
from flowgen.paths import PathLike, expand, file_name

Source = PathLike | Mapping[str, Any]  # a video, its report, or a stopped run's folder

MAX_BYTES = 200_000_000  # of a report; that of a video of 100,000 frames has about 20 MB
Hash = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
PolicyName = Annotated[str, Field(pattern=r"^[^\x00]{1,4096}$")]  # which may be a path


class Found(NamedTuple):
    record: EarlierRun
    read: list[Path]  # the video and the report that it came from
    state: Path | None = None  # the folder with the pieces of a run that was stopped


class _AnySettings(Settings):
    """The settings of any model and policy. Resolving them checks the `sampler` and the `cache`."""

    policy: PolicyName
    sampler: dict[str, Any]
    cache: dict[str, Any]  # type: ignore[assignment]
    device: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"]

    @property
    def clip_frames(self) -> int:
        raise NotImplementedError

    @field_validator("cache")
    @classmethod
    def _names_its_method(cls, cache: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(cache.get("method"), str):
            raise ValueError("it must name its method")
        return cache

    @field_validator("draft_of")
    @classmethod
    def _holds_only_a_policy(cls, options: dict[str, Any] | None) -> dict[str, Any] | None:
        if any(key.partition(".")[0] not in POLICY_KEYS or key == "cache" for key in options or ()):
            raise ValueError("it may hold only a policy's settings")
        if options and "policy" in options:
            TypeAdapter(PolicyName).validate_python(options["policy"])
        return options


class _File(Section):
    name: str
    hash: Hash


class _PromptChange(Section):
    frame: int = Field(ge=0, le=10**7)
    prompt: Prompt


class _Record(Section):
    settings: _AnySettings
    files: dict[str, _File | list[_File]] = Field(default={})
    contents: dict[str, Hash] = Field(default={})
    prompts: list[_PromptChange] = Field(default=[], max_length=1000 * MAX_RUNS)
    latents: str | None = Field(default=None, pattern="^[0-9a-f]{32}$")
    chosen: list[Annotated[str, Field(max_length=200)]] | None = Field(None, max_length=1000)


def read_record(source: Source) -> Found:
    """Return what a report or a video says of its run, with the files that are near."""
    if isinstance(source, Mapping):
        return Found(_checked(source, "from_", Path.cwd()), [])
    path = expand(source)
    if path.parent.suffix == SUFFIX and path == UnfinishedVideo(path.parent).preview:
        path = path.parent
    if path.is_dir():
        return _of_stopped_run(path)
    if not path.is_file():
        remedy = "Give a video or its report."
        if path.name and UnfinishedVideo(folder_of(path)).has_state:
            remedy = f"For the finished part of its stopped run, give {folder_of(path)}."
        raise InputError(f"--from {path} does not exist. {remedy}")
    content, reports = (_read_json(path), []) if path.suffix.lower() == ".json" else _of_video(path)
    return Found(_checked(content, f"--from {path}", path.absolute().parent), [path, *reports])


def _of_stopped_run(folder: Path) -> Found:
    if (state := UnfinishedVideo(folder).latest_state()) is None:
        raise InputError(
            f"--from {folder} is a folder without any finished part of a video. Give a video, its "
            f"report, or the {SUFFIX} folder that a stopped run has named."
        )
    if not (state / RECORD).is_file():
        raise InputError(
            f"--from {folder} has no record, since an earlier flowgen began it. Run its command "
            "again, which adds one, and stop it once it has resumed."
        )
    content = _read_json(state / RECORD)
    return Found(_checked(content, f"--from {folder}", folder.absolute().parent), [], state)


def _read_json(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"--from {path} has over {MAX_BYTES:,} bytes, which no report has.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, OSError, RecursionError) as error:
        raise InputError(f"--from {path} cannot be read ({error}). Give the video.") from error


def _of_video(path: Path) -> tuple[Any, list[Path]]:
    """Return a video's record, from its report, the store or the file, and the report's path."""
    tag: Any = None
    with suppress(ValueError, RecursionError):
        tag = json.loads(read_comment(path))
    tag, beside = tag if isinstance(tag, dict) else {}, _reports_beside(path)
    key = "record" if "record" in tag else "latents"  # which identified it before records had names
    for place, report in beside.items():
        if report.get(key) == tag[key] if tag.get(key) else _is_batch_report(report, path):
            return report, [place]
    if (content := stored_record(tag.get("record"))) is not None:
        return content, []
    if "settings" in tag:
        return tag, []
    own = (place for place, report in beside.items() if _video_name(report) == path.name)
    problem = "does not say how it was made. Only an MP4 or WebM from flowgen does."
    if "record" in tag:
        problem = (
            "holds only the name of its record, which is neither beside it nor stored here. A "
            "video holds the record itself only if it is made with --metadata."
        )
    named = "".join(f", {place}" for place in own)
    raise InputError(
        f"--from {path} {problem} Give its report{named}; to continue any other clip, use --video."
    )


def _reports_beside(video: Path) -> dict[Path, dict[str, Any]]:
    found = {}
    folders = (video.parent, reports_folder(video.absolute().parent))
    for place in (folder / name for folder in folders for name in report_names(video)):
        with suppress(InputError, OSError):
            if place.is_file() and isinstance(report := _read_json(place), dict):
                found[place] = report
    return found


def _is_batch_report(report: dict[str, Any], video: Path) -> bool:
    """A batch notes each video's size, which tells its report even if the video has no metadata."""
    with suppress(KeyError, TypeError):
        return (
            _video_name(report) == video.name and report["batch"]["bytes"] == video.stat().st_size
        )
    return False


def _video_name(report: dict[str, Any]) -> str | None:
    with suppress(KeyError, TypeError):
        return file_name(report["video"]["path"])
    return None


def _checked(content: Any, source: str, folder: Path) -> EarlierRun:
    whole = isinstance(content, Mapping) and "rows" not in content
    if whole and isinstance(schema := content.get("schema"), int) and schema > SCHEMA:
        raise InputError(f"{source} was made by a later flowgen. Upgrade flowgen.")
    if (
        not whole
        or content.get("schema") != SCHEMA
        or not isinstance(content.get("settings"), dict)
    ):
        raise InputError(
            f"{source} is not the whole report of one video. Give the .json file that flowgen "
            "wrote beside a video, or the video itself."
        )
    try:
        last = _run_of(content, folder)
        earlier = [_run_of(run, folder) for run in content["settings"].get("earlier_runs", ())]
        _check_history([*earlier, last])
    except ValueError as error:
        cause = explain(error, ()) if isinstance(error, ValidationError) else error
        raise InputError(
            f"{source} has a damaged record. {cause} Give the file as flowgen wrote it, and any "
            "changes as options."
        ) from error
    last.settings["earlier_runs"] = [run.model_dump() for run in earlier]
    return last


def _run_of(content: Mapping[str, Any], folder: Path) -> EarlierRun:
    """Return one run's checked record, without the runs before it."""
    fields = {key: content[key] for key in _Record.model_fields if key in content}
    run = _Record.model_validate(fields).model_dump()
    settings = _migrated(run["settings"], content["settings"])
    settings["earlier_runs"] = []
    named = (key for key in FILE_KEYS if key != "lora" and settings[key])
    settings |= {key: _locate(settings[key], folder) for key in named}
    settings["lora"] = [x | {"path": _locate(x["path"], folder)} for x in settings["lora"]]
    prompts = run["prompts"] or [{"frame": 0, "prompt": settings["prompt"]}]
    return EarlierRun.model_validate(run | {"settings": settings, "prompts": prompts})


def _check_history(runs: list[EarlierRun]) -> None:
    first, *later = runs
    if first.settings["reused_frames"] or not all(run.settings["reused_frames"] for run in later):
        raise ValueError("Its reused_frames do not fit its earlier_runs.")
    if later and not all(run.latents for run in runs):
        raise ValueError("One of its runs does not name its latents.")
    if later and any(run.settings["model"] != first.settings["model"] for run in later):
        raise ValueError("Its runs name different models.")


def _migrated(settings: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's settings as this release would have recorded them."""
    if "draft_of" not in stored and settings["policy"] == "auto":  # any such run may be a draft
        settings["draft_of"] = {}
    if "output_size" not in stored and settings["keep_clip"]:  # which then had the model's shape
        settings["output_size"] = f"{settings['width']}x{settings['height']}"
        settings["output_fps"] = settings["fps"]
    # Whether a new video shows its prompts is never for an earlier one to say.
    return settings | {"metadata": False if settings["metadata"] is False else None}


def _locate(recorded: str, folder: Path) -> str:
    """Look for a file where it was, beside the source, here, and among saved arrays."""
    others = (folder, Path(), assets() / "inputs")
    places = (folder / recorded, *(other / file_name(recorded) for other in others))
    found = (place.absolute() for place in places if os.path.exists(place))  # noqa: PTH110
    return str(next(found, recorded))
