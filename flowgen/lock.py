"""Locks between processes, which the system frees when their holder dies, however it dies."""

import sys
from pathlib import Path
from tempfile import TemporaryFile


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
