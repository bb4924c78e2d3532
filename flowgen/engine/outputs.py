"""Names and locks a video's output files, and manages its `.unfinished` folder until it is done."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from flowgen.config.migrations import removal_note, removed_settings
from flowgen.engine.memory import EXACT, ROUNDED, Precisions
from flowgen.engine.recipe import PLANNER_CHOSE_BITS, FlatRecipe, difference
from flowgen.errors import DiskError, InputError
from flowgen.io.files import FileSet, Lock, PendingFile, can_lock, check_writable
from flowgen.io.mp4 import FORMATS
from flowgen.paths import PathLike, expand, file_name, nearest_existing

SUFFIX = ".unfinished"
RECORD = "record.json"  # in a state's folder, for `--from`

DEFAULT_FOLDER = Path("outputs")
OTHER_VIDEOS = (".mov", ".mkv", ".avi", ".png")


def folder_of(video: Path) -> Path:
    name = video.name.encode(errors="surrogateescape")
    if len(name) > 200:  # or the suffix might not fit
        return video.with_name(f"{video.name[:40]}.{hashlib.sha256(name).hexdigest()[:8]}{SUFFIX}")
    return video.with_name(video.name + SUFFIX)


def report_names(video: Path) -> tuple[str, str]:
    """Return the names that a video's report has by default, the less usual one first."""
    return f"{video.name}.json", f"{video.stem}.json"


def reports_folder(videos: Path) -> Path:
    """Return where a batch's reports are by default."""
    return videos.parent / f"{videos.name}-reports"


class UnfinishedVideo:
    """The folder with a video's preview, its partial MP4, and a `state-N` for each recipe.

    Only the holder of the video's lock may change it.
    """

    def __init__(self, path: Path, suffix: str = ".mp4") -> None:
        self.path, self.suffix = path, suffix  # of the finished video
        self.preview, self.picture = path / "unfinished.mp4", path / "preview.png"
        # A new name, since a killed run's ffmpeg may still write.
        self.video = path / f"{secrets.token_hex(4)}.partial"

    @property
    def has_state(self) -> bool:
        return any(self.path.glob("state-*/piece-*.npz"))

    def recipes(self) -> dict[Path, FlatRecipe | None]:
        """Return each state folder's recipe, or None if all of its pieces are damaged."""
        pieces = {each: sorted(each.glob("piece-*.npz")) for each in self.path.glob("state-*")}
        return {folder: _recipe(pieces[folder]) for folder in sorted(pieces) if pieces[folder]}

    def latest_state(self) -> Path | None:
        """Return the folder to which a piece was added last."""
        pieces = self.path.glob("state-*/piece-*.npz")
        latest = max(pieces, key=lambda path: path.stat().st_mtime_ns, default=None)
        return latest and latest.parent

    def find(self, recipe: FlatRecipe) -> Path | None:
        found = self.recipes().items()
        return next((at for at, other in found if other and not difference(recipe, other)), None)

    def precisions(self, recipe: FlatRecipe) -> Precisions | None:
        """Return the KV precision of the saved state, which resuming keeps whatever is free now."""
        if self.find(recipe):
            return EXACT
        rounded = recipe.get("kv.bits") is None and self.find(recipe | {"kv.bits": ROUNDED[0]})
        return (
            ROUNDED if rounded and (self.recipes()[rounded] or {}).get(PLANNER_CHOSE_BITS) else None
        )

    def state_folder(self, recipe: FlatRecipe) -> tuple[Path, list[str]]:
        """Return the folder for this recipe's state, and warnings about unused state."""
        if found := self.find(recipe):
            removed = removed_settings(self.recipes()[found] or {})
            return found, removal_note("This video's saved state", removed)
        others = self.recipes()
        warnings = [
            f"Starting anew. The state in {folder} is not used, since "
            f"{difference(recipe, other) if other else 'it is damaged'}. It is kept until "
            "this video is complete."
            for folder, other in others.items()
        ]
        names = (self.path / f"state-{number}" for number in count(1))
        return next(name for name in names if name not in others), warnings

    def prepare(self) -> None:
        self.path.mkdir(exist_ok=True)
        self._remove("*.partial", "state-*/*.partial")

    def check_space(self, needed: int, recipe: FlatRecipe) -> None:
        free, own = shutil.disk_usage(nearest_existing(self.path)).free, self.find(recipe)
        if needed > free + sum(path.stat().st_size for path in (own.iterdir() if own else ())):
            raise DiskError(
                f"Saving this run's state takes {needed / 1e9:.3g} GB in {self.path.parent}, which "
                f"has {free / 1e9:.3g} GB free. Free some space, write elsewhere, or do without: "
                "--set engine.resume=false."
            )

    def close(self, complete: bool) -> None:
        """Delete flowgen's own files, but keep the state and preview if the video can resume."""
        self._remove("*.partial")
        if complete or not self.has_state:
            self._remove(self.preview.name, self.picture.name, f"state-*/{RECORD}")
            self._remove("state-*/*.partial", "state-*/*.damaged", "state-*/*.npz", "lock")
            for folder in (*self.path.glob("state-*"), self.path):
                with suppress(OSError):
                    folder.rmdir()

    def _remove(self, *patterns: str) -> None:
        for path in [path for pattern in patterns for path in self.path.glob(pattern)]:
            with suppress(OSError):
                path.unlink()


def _recipe(pieces: list[Path]) -> FlatRecipe | None:
    from flowgen.io.state_files import DamagedState, read_recipe

    for path in pieces:
        with suppress(DamagedState, FileNotFoundError):
            return read_recipe(path)
    return None


def begun_recipes(stem: str, video: PathLike | None) -> list[FlatRecipe | None]:
    """Return the recipes of the state under a video's name, or under its default names."""
    folders = DEFAULT_FOLDER.glob(f"{stem}*.mp4{SUFFIX}")
    named = [folder_of(Path(os.path.realpath(expand(video))))] if video else folders
    found = (UnfinishedVideo(folder) for folder in named if os.path.isdir(folder))  # noqa: PTH112
    return [each for folder in found for each in folder.recipes().values()]


def default_stem(prompt: str, seed: int) -> str:
    """Make a file name from the prompt's letters and digits, short enough for any file system."""
    words = "-".join(re.findall(r"[^\W_]+", prompt.lower()))
    return f"{words.encode()[:80].decode(errors='ignore').strip('-') or 'video'}-seed{seed}"


class Destination(FileSet):
    """Claims the output files of a run: the video, its report, and any latents or trace."""

    unfinished: UnfinishedVideo

    def __init__(
        self,
        stem: str,
        recipes: Iterable[FlatRecipe],
        video: PathLike | None,
        report: PathLike | None,
        latents: PathLike | None,
        trace: PathLike | None = None,
        inputs: Iterable[Path] = (),
        dry_run: bool = False,
    ) -> None:
        super().__init__(inputs, dry_run)
        self.lock: Lock | None = None
        self.complete = False
        with self.claiming():
            self.video = (
                self._numbered(stem, list(recipes)) if video is None else self._named(video)
            )
            if not dry_run:
                self.unfinished.prepare()
            self.video.partial = self.unfinished.video
            self._begin(self.video)
            self.report = self._companion(self._default_report() if report is None else report)
            self.latents = None if latents is None else self._companion(latents)
            self.trace = None if trace is None else self._companion(trace)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self.lock:
            self.unfinished.close(self.complete)
            self.lock.release()
            with suppress(OSError):  # Windows deletes the lock's file only once it is released
                self.unfinished.path.rmdir()

    def publish(self) -> None:
        try:
            super().publish()
        finally:
            self.complete = not self.files  # under their own names, or under spare ones

    def _companion(self, path: PathLike) -> PendingFile:
        """Claim a side file under a repeatable partial name, so a rerun replaces a killed run's."""
        file, video = self._checked(path), os.fsencode(self.video.target)
        token = f"{hashlib.sha256(video).hexdigest()[:8]}{len(self.files)}"
        file.partial = file.target.with_name(f"{file.path.name[:40]}.{token}.partial")
        if not self.dry_run:
            file.partial.unlink(missing_ok=True)
        return self._begin(file)

    def _named(self, path: PathLike) -> PendingFile:
        if (suffix := (given := expand(path)).suffix.lower()) not in FORMATS:
            example = f"{path}.mp4"
            if given.is_dir() or given.suffix.lower() in OTHER_VIDEOS:
                example = str(given / "video.mp4" if given.is_dir() else given.with_suffix(".mp4"))
            raise InputError(
                f"--output must name an .mp4, .webm, .gif or .webp file, such as {example}."
            )
        file = self._checked(path)
        self.unfinished = folder = UnfinishedVideo(folder_of(file.target), suffix)
        self.inputs.protect_folder(folder.path)  # before the lock, whose release tidies the folder
        if self.dry_run:
            return file
        folder.path.mkdir(exist_ok=True)
        if not self._try_lock(folder):
            raise InputError(f"Another run is making {path}. Wait for it, or use another --output.")
        return file

    def _numbered(self, stem: str, recipes: list[FlatRecipe]) -> PendingFile:
        """Lock the default name under which this video was begun, or else the first free one."""
        check_writable(DEFAULT_FOLDER)
        begun = [
            DEFAULT_FOLDER / folder.name.removesuffix(SUFFIX)
            for folder in sorted(DEFAULT_FOLDER.glob(f"{stem}*.mp4{SUFFIX}"))
            if any(map(UnfinishedVideo(folder).precisions, recipes))
        ]
        names = (f"{stem}.mp4" if n == 1 else f"{stem}-{n}.mp4" for n in count(1))
        for path in chain(begun, map(DEFAULT_FOLDER.joinpath, names)):
            folder = UnfinishedVideo(folder_of(path.resolve()))
            if path.exists() or (path not in begun and path.with_suffix(".json").exists()):
                continue
            if path in begun or not folder.has_state:
                self.inputs.protect_folder(folder.path)
            if self.dry_run:
                self.unfinished = folder
                break
            DEFAULT_FOLDER.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):  # a run in parallel has just ended
                if self._is_free(folder, path in begun) and self._try_lock(folder):
                    if not path.exists():
                        break
                    self.__exit__()
                    self.lock = None
        return self._checked(path)

    def _is_free(self, folder: UnfinishedVideo, ours: bool) -> bool:
        """Return whether the folder may be used. Without locks, `mkdir` separates parallel runs."""
        with suppress(FileExistsError):
            folder.path.mkdir()
            return True
        return ours or (not folder.has_state and can_lock(folder.path))

    def _try_lock(self, folder: UnfinishedVideo) -> bool:
        lock = Lock(folder.path / "lock" if can_lock(folder.path) else None)
        if taken := lock.acquire():
            self.lock, self.unfinished = lock, folder
        return taken

    def _default_report(self) -> Path:
        path = self.video.path.with_suffix(".json")
        if path.is_file() and (other := _video_of(path)) is not None:
            places = (Path(other), path.with_name(file_name(other)))
            if file_name(other) != self.video.path.name and any(map(os.path.isfile, places)):
                path = path.with_name(f"{self.video.path.name}.json")  # that video keeps its own
        if path.is_file() and _video_of(path) is None:
            raise InputError(
                f"The report would replace {path}, which is not a flowgen report. Choose another "
                "--output, or name the report with --report."
            )
        return path


def _video_of(path: Path) -> str | None:
    """Return the video's path in a report, or None if the file is no report."""
    with suppress(ValueError, TypeError, AttributeError):
        if "pflops" in (content := json.loads(path.read_bytes())):
            return str(content.get("video", {}).get("path") or "video")
    return None
