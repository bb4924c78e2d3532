"""Where a comparison's files go."""

from collections.abc import Iterable
from pathlib import Path

from flowgen.media.destination import FileSet
from flowgen.paths import PathLike, expand


class ComparisonFolder(FileSet):
    def __init__(self, folder: PathLike, inputs: Iterable[Path]) -> None:
        super().__init__(inputs)
        self.path = expand(folder)
        # The figures so far. A failure keeps them, and leaves an earlier comparison as it was.
        self.unfinished = self.path / "compare.unfinished.json"
        with self.claiming():
            self.figures, self.video, self.page = (
                self.claim(self.path / f"compare.{kind}") for kind in ("json", "mp4", "html")
            )
