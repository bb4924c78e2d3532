"""Makes a video on several seeds with one load of the model, and a contact sheet to choose from.

The user never gave these files' names, so none replaces a file of another set. A rerun finds the
samples that are finished by the `sample` in their reports.
"""

from dataclasses import astuple
from itertools import count
from pathlib import Path
from typing import Any

from flowgen.engine.outputs import DEFAULT_FOLDER, default_stem, report_names
from flowgen.engine.report import Report
from flowgen.errors import InputError
from flowgen.io.files import FileSet, read_object
from flowgen.listener import Listener
from flowgen.paths import PathLike, expand, file_name
from flowgen.workflows.video import OutputPaths, VideoJob

MAX_SAMPLES = 100


def make_samples(
    job: VideoJob, number: int, paths: OutputPaths, listener: Listener | None
) -> dict[str, Any]:
    def has_work(other: VideoJob) -> bool:
        return Samples(other, number, paths).begun

    with job.with_settled_seed([paths.video, number], has_work, listener) as seeded:
        return Samples(seeded, number, paths).run(listener or Listener())


class Samples:
    """The jobs of `--samples`. Every file's name is checked before the first one runs."""

    def __init__(self, job: VideoJob, number: int, paths: OutputPaths) -> None:
        if not isinstance(number, int) or not 1 <= number <= MAX_SAMPLES:
            raise InputError(f"--samples cannot be {number!r}: use 1 to {MAX_SAMPLES}, or `batch`.")
        settings = job.request.settings
        self.jobs = [job.with_seed(settings.seed + index) for index in range(number)]
        self.identities = [each.identity for each in self.jobs]
        for ending in _endings():
            if self._take_names(paths, ending):
                break
        if not paths.video:
            stem = f"{default_stem(settings.prompt, settings.seed)}-sheet"
            names = (DEFAULT_FOLDER / f"{stem}{ending}.png" for ending in _endings())
            self.sheet: Path = next(name for name in names if not name.exists())
        for each, own in zip(self.jobs, self.paths, strict=True):
            self.read = list(each.destination(own, dry_run=True).inputs.paths.values())
        FileSet(self.read, dry_run=True).claim(self.sheet)

    @property
    def begun(self) -> bool:
        pairs = zip(self.jobs, self.paths, strict=True)
        return any(self.finished) or any(job.has_state(paths.video) for job, paths in pairs)

    def dry_run(self, card: str | None) -> dict[str, Any]:
        """Return the first video's forecast, since a seed changes no cost."""
        return {"reports": [self.jobs[0].dry_run(self.paths[0], card)], "sheet": str(self.sheet)}

    def run(self, listener: Listener) -> dict[str, Any]:
        """Return the `reports` and the `sheet`, which is written again after each video."""
        from flowgen.workflows.contact_sheet import ContactSheet, encoded

        sheet, reports = ContactSheet(self.jobs[0].request, len(self.jobs)), []
        listener.batch(self.finished.count(None), len(self.jobs))
        for job, paths, identity, report in zip(
            self.jobs, self.paths, self.identities, self.finished, strict=True
        ):
            sheet.begin_row(name := f"seed {job.request.settings.seed}")
            if report:
                sheet.add_video(expand(paths.video or report["video"]["path"]))
            else:
                listener.job_started(name)
                job.restart()
                report = job.generate(paths, listener, sheet.add_frames, {"sample": identity})
                listener.job_ended(report["video"]["path"], None)
            reports.append(report)
            with FileSet(self.read) as files:
                files.claim(self.sheet).write(encoded(sheet.picture, "PNG"))
                files.publish()
        return {"reports": reports, "sheet": str(self.sheet)}

    def _take_names(self, paths: OutputPaths, ending: str) -> bool:
        """Name the files with this ending, and return whether none is another set's."""
        self.paths: list[OutputPaths] = []
        self.finished: list[Report | None] = []
        ours = False
        for job, identity in zip(self.jobs, self.identities, strict=True):
            seed = job.request.settings.seed
            own = OutputPaths(*(_tagged(path, f"{ending}-seed{seed}") for path in astuple(paths)))
            reports = _reports_of(job, own, identity)
            files = [expand(path) for path in astuple(own) if path]
            if not reports and any(map(Path.is_file, files)):
                return False
            videos = ([*files, expand(own.video or each["video"]["path"])] for each in reports)
            whole = (r for r, v in zip(reports, videos, strict=True) if all(map(Path.is_file, v)))
            self.paths.append(own)
            self.finished.append(next(whole, None))
            ours = ours or bool(reports)
        if paths.video:
            video = expand(paths.video)
            self.sheet = video.parent / f"{video.stem}{ending}-sheet.png"
            return ours or not self.sheet.is_file()
        return True


def _reports_of(job: VideoJob, paths: OutputPaths, identity: str) -> list[Report]:
    """Return the reports that an earlier run of this very sample has left."""
    settings, video = job.request.settings, expand(paths.video) if paths.video else None
    if paths.report:
        places = [expand(paths.report)]
    elif video and video.name:
        places = list(map(video.with_name, report_names(video)))
    else:
        places = sorted(
            DEFAULT_FOLDER.glob(f"{default_stem(settings.prompt, settings.seed)}*.json")
        )
    reports = [report for report in map(read_object, places) if report.get("sample") == identity]
    return [each for each in reports if not video or file_name(each["video"]["path"]) == video.name]


def _endings() -> Any:
    return ("" if number == 1 else f"-{number}" for number in count(1))


def _tagged(path: PathLike | None, tag: str) -> Path | None:
    if path is None or not (given := expand(path)).name:
        return None if path is None else given
    return given.with_name(f"{given.stem}{tag}{given.suffix}")
