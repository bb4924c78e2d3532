"""Manages a batch's videos, reports, locks and summaries on disk, which processes may share.

A report is published before its video, so every video has a report that tells how it was made.
"""

import csv
import errno
import hashlib
import io
import json
import os
import re
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from flowgen.engine.outputs import UnfinishedVideo, reports_folder
from flowgen.engine.recipe import FlatRecipe, difference
from flowgen.engine.report import Report, to_json
from flowgen.errors import InputError, RunError, sorted_messages
from flowgen.io.files import (
    MIN_FREE,
    FileSet,
    Lock,
    PendingFile,
    ReadFiles,
    can_lock,
    check_writable,
    read_object,
)
from flowgen.paths import PathLike, expand
from flowgen.version import __version__
from flowgen.workflows.batch.jobs import Job
from flowgen.workflows.batch.layouts import report_name

SCHEMA = 1  # of a report's `batch`, and of the notes under .state
SUMMARY_SCHEMA = 1
SUMMARIES = ("summary.json", "summary.csv")
SHEET = "sheet.jpg"
STATES = ("done", "pending", "failed", "different")
# Matches where a spreadsheet would find a formula, whichever separator its locale splits cells at.
FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


class Status(NamedTuple):
    """A job's state on disk. `different` means its video exists, but may not be this job's."""

    state: str  # `done`, `pending`, `failed` or `different`
    message: str | None = None
    report: Report | None = None


class JobFolder:
    """The state of jobs under `.state` in a folder: their locks, partial files and failures."""

    def __init__(self, reports: Path) -> None:
        self.reports, self.has_locks = reports, True
        self.locks, self.partials, self.failures = (
            reports / ".state" / name for name in ("locks", "partial", "failed")
        )
        self._marker = reports / ".state" / "current-defaults"

    @property
    def may_have_former_defaults(self) -> bool:
        """Whether release bb967e6 or an earlier one made this folder. Those leave no marker."""
        return self.locks.parent.is_dir() and not self._marker.exists()

    def create(self, current_defaults: bool = True) -> None:
        with FileSet(()).claiming():
            if current_defaults and not self.locks.parent.exists():
                self._marker.mkdir(parents=True, exist_ok=True)
            for path in (self.locks, self.partials, self.failures):
                path.mkdir(parents=True, exist_ok=True)
                check_writable(path)
            self.has_locks = can_lock(self.locks)

    def status(self, job: Any) -> Status:
        raise NotImplementedError

    def failure(self, name: str) -> Status:
        """Return the status of a job that is not done."""
        note = read_object(self.failures / _key(name))
        return Status("failed", note["error"]) if "error" in note else Status("pending")

    def note_failure(self, name: str, error: str) -> None:
        with suppress(OSError):  # a full disk, which the error already names
            note = to_json({"schema": SCHEMA, "name": name, "error": error})
            (self.failures / _key(name)).write_bytes(note)

    def forget_failure(self, name: str) -> None:
        (self.failures / _key(name)).unlink(missing_ok=True)

    def lock(self, name: str) -> Lock:
        return Lock(self.locks / _key(name) if self.has_locks else None)

    @contextmanager
    def summarising(self) -> Iterator[None]:
        """Hold the lock on the files that cover all shards."""
        (lock := self.lock("summary")).acquire(wait=True)
        try:
            yield
        finally:
            lock.release()

    def pending(self, target: Path, shard: str = "") -> PendingFile:
        """Return a partial file for the target. The caller must hold the target's lock.

        Its name is new each time, since a killed run's ffmpeg may still write to the old one.
        """
        key = _key(target.name + shard)
        for left in self.partials.glob(f"{key}.*"):
            left.unlink(missing_ok=True)
        return PendingFile(target, self.partials / f"{key}.{secrets.token_hex(4)}.partial")

    def write(self, target: Path, content: bytes, shard: str = "") -> None:
        """Write a file atomically. Shards may share no locks, so each has its own partial name."""
        file = self.pending(target, shard)
        file.write(content)
        file.flush()
        file.publish()

    @contextmanager
    def scratch(self, name: str) -> Iterator[Path]:
        """Yield an empty folder for the holder of a lock. It replaces what a killed run left."""
        shutil.rmtree(path := self.partials / _key(name), ignore_errors=True)
        path.mkdir(exist_ok=True)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def check_space(self, *others: Path) -> None:
        for path in (*others, self.reports):
            if shutil.disk_usage(path).free < MIN_FREE:
                raise RunError(f"The disk of {path} is full. Free some space, and run this again.")


class BatchFolder(JobFolder):
    """The folder of a batch's videos, and the folder of its reports and state."""

    def __init__(self, videos: PathLike, reports: PathLike | None) -> None:
        self.shown, self.videos = expand(videos), expand(videos).resolve()
        own = None if reports is None else expand(reports).resolve()
        super().__init__(own or reports_folder(self.videos))
        if self.reports.is_relative_to(self.videos):
            raise InputError("--report-dir must lie outside --output-dir, which holds only videos.")
        for path in (self.videos, self.reports):
            if path.exists() and not path.is_dir():
                raise InputError(f"{path} is not a folder. Choose another --output-dir.")
        self.saved, self.owner = (self.reports / ".state" / n for n in ("unfinished", "owner.json"))
        self.sheet_rows = self.reports / ".state" / "sheet"

    def check_outputs(self, jobs: list[Job], read: list[Path]) -> None:
        """Refuse folders that cannot be written, and outputs that would replace a `read` file."""
        inputs, remedy = ReadFiles(read), "Name the video otherwise, or use another --output-dir."
        for folder in (self.videos, self.reports):
            check_writable(folder)
        inputs.protect_folder(self.reports / ".state")
        reports = {*SUMMARIES, SHEET, *(report_name(job.name) for job in jobs)}
        for folder, names in ((self.videos, {job.name for job in jobs}), (self.reports, reports)):
            for name in names if folder.is_dir() else ():
                inputs.protect(folder / name, remedy)
            remedy = "Copy it elsewhere, or use another --report-dir."

    def check_owner(self, jobs: list[Job]) -> None:
        """Refuse a report folder that serves other videos, since reports are found by name."""
        names = {path.name for path in self.reports.iterdir()} if self.reports.is_dir() else set()
        if owner := read_object(self.owner).get("videos"):
            other = (self.reports / owner).resolve()
            if other != self.videos and other.exists():
                raise InputError(f"{self.reports} has the reports of {other}. Use another one.")
        elif names and "counts" not in read_object(self.reports / SUMMARIES[0]):
            for name in names & {*SUMMARIES, SHEET, *(self.report_path(job).name for job in jobs)}:
                if "batch" not in read_object(self.reports / name):
                    raise InputError(
                        f"{self.reports / name} would be replaced. Choose another --report-dir."
                    )

    def create(self, current_defaults: bool = True) -> None:
        super().create(current_defaults)
        with FileSet(()).claiming():
            for path in (self.videos, self.saved, self.sheet_rows):
                path.mkdir(parents=True, exist_ok=True)
                check_writable(path)
            owner = {"schema": SCHEMA, "videos": os.path.relpath(self.videos, self.reports)}
            if read_object(self.owner) != owner:
                self.owner.write_bytes(to_json(owner))

    def statuses(self, jobs: list[Job]) -> list[Status]:
        """Return each job's status, listing each folder once instead of probing every file."""
        videos, failures = (
            {path.name for path in folder.iterdir()} if folder.is_dir() else set()
            for folder in (self.videos, self.failures)
        )
        return [
            self.status(job) if failures or job.name in videos else Status("pending")
            for job in jobs
        ]

    def status(self, job: Job) -> Status:
        try:
            size = (self.videos / job.name).lstat().st_size
        except FileNotFoundError:
            return self.failure(job.name)
        report = read_object(self.report_path(job))
        record = report.get("batch", {})
        if "recipe" not in record:
            return Status("different", f"no report in {self.reports} tells how it was made")
        if record["schema"] > SCHEMA:
            raise InputError(f"{self.videos} was made by a later flowgen. Upgrade flowgen.")
        changed = "it is not the file that was made" if record["bytes"] != size else None
        if reason := difference(job.recipe.of_file, record["recipe"]) or changed:
            return Status("different", reason)
        kept = ("latency_s", "pflops", "peak_memory_gb")
        return Status("done", report={key: report[key] for key in kept})

    def begun(self, jobs: list[Job]) -> Iterator[FlatRecipe]:
        """Yield the recipes of the jobs' finished videos and saved state."""
        if not jobs or not self.reports.is_dir():
            return
        for job in jobs:
            if (self.videos / job.name).exists():
                yield read_object(self.report_path(job)).get("batch", {}).get("recipe", {})
            yield from filter(None, self.unfinished(job).recipes().values())

    def complete_recipe(self, job: Job) -> None:
        """Add to a finished video's report what its release's recipes did not cover."""
        if self.status(job).state == "done":
            report = read_object(self.report_path(job))
            report["batch"]["recipe"] = job.recipe.of_file | report["batch"]["recipe"]
            self.write(self.report_path(job), to_json(report))

    def report_path(self, job: Job) -> Path:
        return self.reports / report_name(job.name)

    def unfinished(self, job: Job) -> UnfinishedVideo:
        return UnfinishedVideo(self.saved / _key(job.name), job.suffix)

    def sheet_row(self, job: Job) -> Path:
        """Return the picture that stands for a finished video on the contact sheet."""
        return self.sheet_rows / f"{_key(job.name)}.jpg"

    def drawn_seed(self) -> int | None:
        """Return the seed from which `--seed random` derives those of this folder's videos."""
        return read_object(self.reports / ".state" / "seed.json").get("seed")

    def keep_seed(self, drawn: int) -> int:
        """Note that seed, and return it or the one that another process has noted first."""
        with self.summarising():
            if (kept := self.drawn_seed()) is not None:
                return kept
            note = to_json({"schema": SCHEMA, "seed": drawn})
            self.write(self.reports / ".state" / "seed.json", note)
        return drawn

    def remove_leftovers(self, done: list[Job]) -> None:
        """Remove the saved state of finished jobs whose process was killed before cleaning up."""
        left = {path.name for path in self.saved.iterdir()}
        for job in (job for job in done if left and _key(job.name) in left):
            if (lock := self.lock(job.name)).acquire():
                self.unfinished(job).close(complete=self.status(job).state == "done")
                lock.release()

    def publish(self, job: Job, partial: Path, report: Report) -> None:
        target = self.videos / job.name
        record = {"schema": SCHEMA, "recipe": job.recipe.of_file, "bytes": partial.stat().st_size}
        target.unlink(missing_ok=True)  # under --overwrite
        self.write(self.report_path(job), to_json(report | {"batch": record}))
        try:
            partial.replace(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            # The reports are on another disk. A rerun of this job takes the same name.
            copy = PendingFile(target, self.videos / f".{_key(job.name)}.partial")
            try:
                shutil.copyfile(partial, copy.partial)
                copy.flush()
                copy.publish()
            finally:
                copy.partial.unlink(missing_ok=True)
        self.forget_failure(job.name)
        self.unfinished(job).close(complete=True)


def _key(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def count_states(statuses: list[Status]) -> dict[str, int]:
    counts = Counter(status.state for status in statuses)
    return {"jobs": len(statuses), **{state: counts[state] for state in STATES}}


def summarise(
    jobs: list[Job], statuses: list[Status], folder: BatchFolder, warnings: list[str]
) -> dict[str, Any]:
    rows = [_row(job, status, folder) for job, status in zip(jobs, statuses, strict=True)]
    done, rest = ([row for row in rows if (row["status"] == "done") == side] for side in (1, 0))
    return {
        "schema": SUMMARY_SCHEMA,
        "version": __version__,
        "model": jobs[0].variant.settings.model if jobs else None,
        "output_dir": str(folder.videos),
        "report_dir": str(folder.reports),
        "counts": count_states(statuses),
        "pflops": {"done": _cost(done), "remaining": _cost(rest)},
        "mean_latency_s": fmean(row["latency_s"] for row in done) if done else None,
        **sorted_messages(warnings),
        "jobs": rows,
    }


def to_text(summary: dict[str, Any]) -> str:
    """Return the summary as JSON with one job on each line, for grep."""
    jobs = ",\n    ".join(map(json.dumps, summary["jobs"]))
    rest = json.dumps(summary | {"jobs": []}, indent=2).removesuffix("[]\n}")
    return f"{rest}[\n    {jobs}\n  ]\n}}\n"


def to_csv(rows: list[dict[str, Any]]) -> bytes:
    """Return rows as CSV, with the BOM that Excel needs to detect UTF-8."""
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(FORMULA.sub("'", v) if isinstance(v, str) else v for v in row.values())
    return stream.getvalue().encode("utf-8-sig", errors="backslashreplace")


def _row(job: Job, status: Status, folder: BatchFolder) -> dict[str, Any]:
    report, settings = status.report or {}, job.variant.settings
    pflops, seconds = report.get("pflops", job.variant.pflops), report.get("latency_s", {})
    return {
        "prompt": job.prompt,
        "seed": job.seed,
        "output": f"{folder.shown}/{job.name}",
        "line": job.line,
        "policy": settings.policy,
        "status": status.state,
        "message": status.message,
        "pflops": pflops["executed"],
        "pflops_no_reuse": pflops["no_reuse"],
        "latency_s": seconds.get("total"),
        "denoise_s": seconds.get("denoise"),
        "peak_device_gb": report.get("peak_memory_gb", {}).get("device"),
    }


def _cost(rows: list[dict[str, Any]]) -> dict[str, float | None]:
    executed = [row["pflops"] for row in rows]
    return {
        "executed": None if None in executed else sum(executed),
        "no_reuse": sum(row["pflops_no_reuse"] for row in rows),
    }
