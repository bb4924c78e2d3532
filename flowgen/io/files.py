"""Files that are claimed before weights load, and appear only when complete."""

import hashlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Self

from flowgen.errors import InputError, RunError
from flowgen.paths import PathLike, expand

SMALL = 100_000_000  # bytes; a larger file of weights is not read whole, which would take minutes
BLOCKS, BLOCK = 64, 4096

MIN_FREE = 1_000_000  # bytes; under this, sampling would surely be wasted


def content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def weights_hash(paths: Iterable[Path], dated: bool = False) -> str:
    """`dated` also tells apart large files that differ only between the blocks that are read."""
    digest = hashlib.sha256()
    for path in paths:
        if (facts := path.stat()).st_size <= SMALL:
            digest.update(content_hash(path).encode())
            continue
        digest.update(repr((facts.st_size, dated and int(facts.st_mtime))).encode())
        with path.open("rb") as file:
            for block in range(BLOCKS):
                file.seek(facts.st_size * block // BLOCKS)
                digest.update(file.read(BLOCK))
    return digest.hexdigest()[:16]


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


class Lock:
    """Without a path, on a disk that has no locks, it is always free."""

    def __init__(self, path: Path | None) -> None:
        from filelock import FileLock  # slow to import, and a refusal needs none

        self.file = FileLock(path, thread_local=False) if path else None

    def acquire(self, patient: bool = False) -> bool:
        try:
            if self.file:
                self.file.acquire(timeout=-1 if patient else 0, poll_interval=0.2)
        except TimeoutError:
            return False
        return True

    def release(self) -> None:
        if self.file:
            self.file.release()


def can_lock(folder: Path) -> bool:
    """Where it cannot, filelock would turn to files that outlive a killed process."""
    if sys.platform != "win32":
        import fcntl

        with TemporaryFile(dir=folder) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
    return True
