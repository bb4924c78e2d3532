"""Makes a video on several seeds with one load of the model, and a contact sheet to choose from."""

from io import BytesIO
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowgen.engine.outputs import DEFAULT_FOLDER, default_stem
from flowgen.errors import InputError
from flowgen.io.files import FileSet
from flowgen.listener import Listener
from flowgen.paths import PathLike, expand
from flowgen.workflows.video import OutputPaths, VideoJob

if TYPE_CHECKING:
    from torch import Tensor

MAX_SAMPLES = 100
COLUMNS = 6  # frames of each sample
WIDTH, GAP, LABEL = 320, 4, 22  # pixels: a frame's longer side, between frames, and above them


class Samples:
    """The jobs of `--samples`. Every file's name is checked before the first one runs."""

    def __init__(self, job: VideoJob, number: int, paths: OutputPaths) -> None:
        if not isinstance(number, int) or not 1 <= number <= MAX_SAMPLES:
            raise InputError(f"--samples cannot be {number!r}: use 1 to {MAX_SAMPLES}, or `batch`.")
        settings = job.request.settings
        self.jobs = [job.with_seed(settings.seed + index) for index in range(number)]
        self.paths = [
            OutputPaths(
                *(_tagged(path, each.request.settings.seed) for path in vars(paths).values())
            )
            for each in self.jobs
        ]
        for each, own in zip(self.jobs, self.paths, strict=True):
            self.read = list(each.destination(own, dry_run=True).inputs.paths.values())
        if paths.video:
            self.sheet = (video := expand(paths.video)).with_name(f"{video.stem}-sheet.png")
        else:
            stem = f"{default_stem(settings.prompt, settings.seed)}-sheet"
            names = (DEFAULT_FOLDER / f"{stem}{f'-{n}' * (n > 1)}.png" for n in count(1))
            self.sheet = next(name for name in names if not name.exists())
        FileSet(self.read, dry_run=True).claim(self.sheet)

    def dry_run(self, card: str | None) -> dict[str, Any]:
        """Return the first video's forecast, since a seed changes no cost."""
        return {"reports": [self.jobs[0].dry_run(self.paths[0], card)], "sheet": str(self.sheet)}

    def run(self, listener: Listener | None) -> dict[str, Any]:
        """Return the `reports` and the `sheet`, which is written again after each video."""
        from PIL import Image, ImageDraw, ImageFont

        settings, listener, reports = self.jobs[0].request.settings, listener or Listener(), []
        width = min(settings.width, WIDTH * settings.width // max(settings.width, settings.height))
        size = (width, settings.height * width // settings.width)
        sheet = Image.new(
            "RGB", (COLUMNS * (width + GAP) - GAP, len(self.jobs) * (size[1] + LABEL))
        )
        # The frames that the samples share are of no help in choosing.
        first, last = max(settings.reused_frames - 1, 0), settings.frames - 1
        picks = [first + (last - first) * column // (COLUMNS - 1) for column in range(COLUMNS)]
        listener.batch(len(self.jobs), len(self.jobs))
        for row, (job, paths) in enumerate(zip(self.jobs, self.paths, strict=True)):
            top, numbers = row * (size[1] + LABEL), count()

            def paste(frames: "Tensor", top: int = top, numbers: Any = numbers) -> None:
                for frame, number in zip(frames, numbers, strict=False):
                    for column in (c for c in range(COLUMNS) if picks[c] == number):
                        small = Image.fromarray(frame.numpy()).resize(size)
                        sheet.paste(small, (column * (width + GAP), top + LABEL))

            name = f"seed {job.request.settings.seed}"
            listener.job_started(name)
            job.restart()
            reports.append(job.generate(paths, listener, paste))
            listener.job_ended(reports[-1]["video"]["path"], None)
            ImageDraw.Draw(sheet).text((4, top + 3), name, "white", ImageFont.load_default(14))
            sheet.crop((0, 0, sheet.width, top + size[1] + LABEL)).save(png := BytesIO(), "PNG")
            with FileSet(self.read) as files:
                files.claim(self.sheet).write(png.getvalue())
                files.publish()
        return {"reports": reports, "sheet": str(self.sheet)}


def _tagged(path: PathLike | None, seed: int) -> Path | None:
    if path is None or not (given := expand(path)).name:
        return None if path is None else given
    return given.with_name(f"{given.stem}-seed{seed}{given.suffix}")
