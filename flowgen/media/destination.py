"""Where a video, its report and its unfinished state go, and the lock on its name."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from flowgen.errors import InputError
from flowgen.lock import Lock, can_lock
from flowgen.media.files import FileSet, PendingFile
from flowgen.paths import PathLike
from flowgen.resume.folder import SUFFIX, Unfinished, folder_of
from flowgen.resume.recipe import Recipe

DEFAULT_FOLDER = Path("outputs")


def default_stem(prompt: str, seed: int) -> str:
    """Letters and digits of any script, short enough for every file system."""
    words = "-".join(re.findall(r"[^\W_]+", prompt.lower()))
    return f"{words.encode()[:80].decode(errors='ignore').strip('-') or 'video'}-seed{seed}"


class Destination(FileSet):
    """A video, its report, and its latents if they are wanted."""

    unfinished: Unfinished

    def __init__(
        self,
        stem: str,
        recipe: Recipe,
        video: PathLike | None,
        report: PathLike | None,
        latents: PathLike | None,
        inputs: Iterable[Path] = (),
    ) -> None:
        super().__init__(inputs)
        self.lock: Lock | None = None
        self.complete = False
        with self.claiming():
            self.video = self._numbered(stem, recipe) if video is None else self._named(video)
            self.unfinished.prepare()
            self.video.partial = self.unfinished.video
            self._begin(self.video)
            self.report = self._companion(self._beside_video() if report is None else report)
            self.latents = None if latents is None else self._companion(latents)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self.lock:
            self.unfinished.close(self.complete)
            self.lock.release()

    def publish(self) -> None:
        super().publish()
        self.complete = True

    def _companion(self, path: PathLike) -> PendingFile:
        """Its partial name follows from the video's, so a rerun replaces what a kill left."""
        file, video = self._checked(path), os.fsencode(self.video.target)
        token = f"{hashlib.sha256(video).hexdigest()[:8]}{len(self.files)}"
        file.partial = file.target.with_name(f"{file.path.name[:40]}.{token}.partial")
        file.partial.unlink(missing_ok=True)
        return self._begin(file)

    def _named(self, path: PathLike) -> PendingFile:
        if Path(path).suffix.lower() != ".mp4":
            example = Path(path) / "video.mp4" if Path(path).is_dir() else f"{path}.mp4"
            raise InputError(f"--output must name an .mp4 file, such as {example}.")
        file = self._checked(path)
        folder = Unfinished(folder_of(file.target))
        if any(given.resolve() == folder.preview for given in self.inputs):
            raise InputError(f"{folder.preview} is an input and would be lost. Copy it elsewhere.")
        folder.path.mkdir(exist_ok=True)
        if not self._take(folder):
            raise InputError(f"Another run is making {path}. Wait for it, or use another --output.")
        return file

    def _numbered(self, stem: str, recipe: Recipe) -> PendingFile:
        """The name under which this video was begun, or else the first free one."""
        DEFAULT_FOLDER.mkdir(exist_ok=True)
        begun = [
            DEFAULT_FOLDER / folder.name.removesuffix(SUFFIX)
            for folder in sorted(DEFAULT_FOLDER.glob(f"{stem}*.mp4{SUFFIX}"))
            if Unfinished(folder).precisions(recipe)
        ]
        names = (f"{stem}.mp4" if n == 1 else f"{stem}-{n}.mp4" for n in count(1))
        for path in chain(begun, map(DEFAULT_FOLDER.joinpath, names)):
            folder = Unfinished(folder_of(path.resolve()))
            if path.exists() or (path not in begun and path.with_suffix(".json").exists()):
                continue
            with suppress(FileNotFoundError):  # a run in parallel has just ended
                if self._is_free(folder, path in begun) and self._take(folder):
                    if not path.exists():
                        break
                    self.__exit__()
                    self.lock = None
        return self._checked(path)

    def _is_free(self, folder: Unfinished, ours: bool) -> bool:
        """Where there are no locks, making the folder keeps runs in parallel apart."""
        with suppress(FileExistsError):
            folder.path.mkdir()
            return True
        return ours or (not folder.has_state and can_lock(folder.path))

    def _take(self, folder: Unfinished) -> bool:
        lock = Lock(folder.path / "lock" if can_lock(folder.path) else None)
        if taken := lock.acquire():
            self.lock, self.unfinished = lock, folder
        return taken

    def _beside_video(self) -> Path:
        path = self.video.path.with_suffix(".json")
        if path.is_file() and not _is_report(path):
            raise InputError(
                f"The report would replace {path}, which is not a flowgen report. Choose another "
                "--output, or name the report with --report."
            )
        return path


def _is_report(path: Path) -> bool:
    with suppress(ValueError, TypeError):
        return "pflops" in json.loads(path.read_bytes())
    return False
