"""Where a comparison's files go."""

import json
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flowgen.media.files import FileSet
from flowgen.paths import PathLike, expand


class ComparisonFolder(FileSet):
    def __init__(self, folder: PathLike, inputs: Iterable[Path]) -> None:
        super().__init__(inputs)
        self.path = expand(folder)
        # The figures so far. A failure keeps them, and leaves earlier comparisons as they were.
        name = f"compare.unfinished-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}.jsonl"
        self.unfinished = self.path / name
        with self.claiming():
            self.figures, self.video, self.page = (
                self.claim(self.path / f"compare.{kind}") for kind in ("json", "mp4", "html")
            )

    def keep(self, figures: dict[str, Any]) -> None:
        with self.unfinished.open("a") as file:
            print(json.dumps(figures), file=file)
