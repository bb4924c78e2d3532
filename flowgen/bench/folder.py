"""Where a benchmark's report and working files go."""

import secrets
import shutil
import time
from pathlib import Path
from tempfile import mkdtemp

from flowgen.media.destination import DEFAULT_FOLDER
from flowgen.media.files import FileSet
from flowgen.paths import PathLike


class BenchFolder(FileSet):
    """The working files lie beside the report, since a temporary folder is often in memory."""

    scratch: Path | None = None

    def __init__(self, report: PathLike | None, model: str) -> None:
        super().__init__(())
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        with self.claiming():
            self.report = self.claim(report or DEFAULT_FOLDER / f"bench-{model}-{stamp}.json")
            self.scratch = Path(mkdtemp(".partial", "bench.", self.report.target.parent))

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)
