"""Files that are claimed before weights load, and appear only when complete."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from flowgen.errors import InputError, RunError
from flowgen.paths import PathLike, expand

MIN_FREE = 1_000_000  # bytes; under this, sampling would surely be wasted


class PendingFile:
    """A file that is written under a `.partial` name beside its final one."""

    def __init__(self, path: Path, partial: Path | None = None) -> None:
        self.path = path
        self.target = Path(os.path.realpath(path))  # write through a link, do not replace it
        token = secrets.token_hex(4)
        self.partial = partial or self.target.with_name(f"{path.name[:40]}.{token}.partial")

    def check(self) -> None:
        if self.target.exists() and not self.target.is_file():
            raise InputError(f"{self.path} is not a regular file. Give the name of one.")
        if self.target.exists() and not os.access(self.target, os.W_OK):
            raise InputError(f"{self.path} is read-only. Choose another name.")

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

    def claim(self, path: PathLike) -> PendingFile:
        return self._begin(self._checked(path))

    def _checked(self, path: PathLike) -> PendingFile:
        file = PendingFile(expand(path))
        if any(file.target == other.target for other in self.files):
            raise InputError(f"{path} is named twice. The video, report and latents need one each.")
        if file.target.exists() and any(map(file.target.samefile, self.inputs)):
            raise InputError(f"{path} is an input of this run and would be lost. Use another name.")
        file.target.parent.mkdir(parents=True, exist_ok=True)
        file.check()
        return file

    def _begin(self, file: PendingFile) -> PendingFile:
        file.partial.touch(exist_ok=False)
        self.files.append(file)
        if shutil.disk_usage(file.partial).free < MIN_FREE:
            raise RunError(f"The disk of {file.path} is full. Free some space, or choose another.")
        return file
