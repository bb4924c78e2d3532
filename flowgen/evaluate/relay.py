"""Following a job of many videos."""

from pathlib import Path

from flowgen.listener import Listener


class Relay(Listener):
    """Turns each video's progress into the whole job's, and gives each warning once."""

    def __init__(self, listener: Listener, videos: int, warns: bool = True) -> None:
        self.listener, self.videos, self.warns = listener, videos, warns
        self.done = 0
        self.warnings: list[str] = []

    def stage(self, name: str) -> None:
        self.listener.stage(name)

    def download(self, repository: str, size: int, folder: Path, free: int) -> None:
        self.listener.download(repository, size, folder, free)

    def progress(self, fraction: float) -> None:
        self.listener.progress((self.done + fraction) / self.videos)

    def warning(self, message: str) -> None:
        if self.warns and message not in self.warnings:
            self.warnings.append(message)
            self.listener.warning(message)
