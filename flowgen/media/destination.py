"""Where a run's files go. They are claimed before weights load and appear only when complete."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Self

from flowgen.errors import InputError, RunError
from flowgen.paths import PathLike, expand

DEFAULT_FOLDER = Path("outputs")
MIN_FREE = 1_000_000  # bytes; under this, sampling would surely be wasted


def default_stem(prompt: str, seed: int) -> str:
    """Letters and digits of any script, short enough for every file system."""
    words = "-".join(re.findall(r"[^\W_]+", prompt.lower()))
    return f"{words.encode()[:80].decode(errors='ignore').strip('-') or 'video'}-seed{seed}"


class PendingFile:
    """A file that is written under a `.partial` name beside its final one."""

    def __init__(self, path: Path, partial: Path | None = None) -> None:
        self.path = path
        self.target = Path(os.path.realpath(path))  # write through a link, do not replace it
        token = secrets.token_hex(4)
        self.partial = partial or self.target.with_name(f"{path.name[:40]}.{token}.partial")

    def claim(self) -> None:
        if self.target.exists() and not self.target.is_file():
            raise InputError(f"{self.path} is not a regular file. Give the name of one.")
        if self.target.exists() and not os.access(self.target, os.W_OK):
            raise InputError(f"{self.path} is read-only. Choose another name.")
        self.partial.touch(exist_ok=False)

    def write(self, content: bytes) -> None:
        with self._explained():
            self.partial.write_bytes(content)

    def flush(self) -> None:
        """Some file systems report a full disk only now."""
        with self._explained(), self.partial.open("rb+") as file:
            os.fsync(file.fileno())

    def publish(self) -> None:
        with self._explained():
            self.partial.replace(self.target)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Could not write {self.path}: {error.strerror}. Check the free space there, or "
                "choose another place."
            ) from error


class FileSet:
    """A context that removes every unpublished file when it ends. None may replace an input."""

    def __init__(self, inputs: Iterable[Path]) -> None:
        self.inputs = list(inputs)
        self.files: list[PendingFile] = []

    @contextmanager
    def claiming(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.__exit__()
            if isinstance(error, OSError):
                reason = "it is not a folder" if isinstance(error, FileExistsError) else None
                place = str(error.filename).removesuffix(".partial")
                raise InputError(
                    f"Cannot write to {place}: {reason or error.strerror}. Choose another place."
                ) from error
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self.files:
            with suppress(OSError):
                file.partial.unlink()

    def publish(self) -> None:
        """The first file goes last, so that where it exists the others do too."""
        for file in self.files:
            file.flush()
        while self.files:
            self.files[-1].publish()
            self.files.pop()

    def claim(self, path: PathLike, partial: Path | None = None) -> PendingFile:
        file = PendingFile(expand(path), partial)
        if any(file.target == other.target for other in self.files):
            raise InputError(f"{path} is named twice. The video, report and latents need one each.")
        if partial is None and file.target.exists() and any(map(file.target.samefile, self.inputs)):
            raise InputError(f"{path} is an input of this run and would be lost. Use another name.")
        file.target.parent.mkdir(parents=True, exist_ok=True)
        file.claim()
        self.files.append(file)
        if shutil.disk_usage(file.partial).free < MIN_FREE:
            raise RunError(f"The disk of {path} is full. Free some space, or choose another.")
        return file


class Destination(FileSet):
    """A video, its report, and its latents if they are wanted."""

    def __init__(
        self,
        stem: str,
        video: PathLike | None,
        report: PathLike | None,
        latents: PathLike | None,
        inputs: Iterable[Path] = (),
    ) -> None:
        super().__init__(inputs)
        with self.claiming():
            self.video = self._numbered(stem) if video is None else self._named_video(video)
            self.report = self.claim(self._beside_video() if report is None else report)
            self.latents = None if latents is None else self.claim(latents)

    def _named_video(self, path: PathLike) -> PendingFile:
        if Path(path).suffix.lower() != ".mp4":
            example = Path(path) / "video.mp4" if Path(path).is_dir() else f"{path}.mp4"
            raise InputError(f"--output must name an .mp4 file, such as {example}.")
        return self.claim(path)

    def _numbered(self, stem: str) -> PendingFile:
        """The first free name. Its partial file is the lock against runs in parallel."""
        DEFAULT_FOLDER.mkdir(exist_ok=True)
        for number in count(1):
            path = DEFAULT_FOLDER / (f"{stem}.mp4" if number == 1 else f"{stem}-{number}.mp4")
            with suppress(FileExistsError):
                file = self.claim(path, path.absolute().with_suffix(".mp4.partial"))
                if not (path.exists() or path.with_suffix(".json").exists()):
                    break
                self.files.pop().partial.unlink()
        return file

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
