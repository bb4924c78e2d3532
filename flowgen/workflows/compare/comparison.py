"""Runs a comparison as a batch with one job for each prompt, and writes its tables and page."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from flowgen.config.migrations import BEGUN_WITH
from flowgen.config.options import Options
from flowgen.config.schema import FILE_KEYS, Defaults
from flowgen.engine.report import to_json
from flowgen.engine.trace import to_line
from flowgen.errors import InputError, RunError
from flowgen.io.files import FileSet, PendingFile
from flowgen.listener import Listener
from flowgen.paths import FolderHider, PathLike, expand
from flowgen.pipeline import Pipeline
from flowgen.version import __version__
from flowgen.workflows.batch.batch import JobRunner
from flowgen.workflows.batch.campaign import LATENT_BYTES, campaign, file_bytes, pixels
from flowgen.workflows.batch.folder import JobFolder, Status, count_states
from flowgen.workflows.batch.jobs import BatchOptions, Variant
from flowgen.workflows.compare import tables
from flowgen.workflows.compare.folder import OUTPUTS, SHOWN, ComparisonFolder, DamagedResult, Video
from flowgen.workflows.compare.plan import CompareOptions, ComparisonPlan, PromptJob, with_rivals
from flowgen.workflows.compare.results import ComparisonResults
from flowgen.workflows.compare.scores import Scores
from flowgen.workflows.experiment import Prompts

SCHEMA = 1
MAX_WARNINGS = 100


class Comparison(JobRunner):
    """One run of `flowgen compare`. Its listener gets the progress of the whole."""

    folder: ComparisonFolder

    def __init__(
        self,
        pipeline: Pipeline,
        prompts: Prompts,
        folder: PathLike,
        own: CompareOptions,
        batch: BatchOptions,
        options: Options,
        listener: Listener,
    ) -> None:
        place = expand(folder).resolve()

        def plan(defaults: Defaults) -> ComparisonPlan:
            given = options | {"defaults": defaults}
            return ComparisonPlan(pipeline, prompts, own, batch, given, place, listener)

        self.plan = plan("current")
        places = [place, *own.merge]
        if earlier := [each for each in places if JobFolder(each).may_have_former_defaults]:
            with suppress(InputError):  # an earlier release would have refused it
                self._keep_former_defaults(plan("former"), earlier, own)
        super().__init__(pipeline, batch, ComparisonFolder(folder, self.plan.rows, own), listener)
        self.own, self.jobs = own, batch.select_shard(self.plan.jobs)
        self.lpips_problem: str | None = "it was not asked for; see --lpips"
        self.scores = Scores(own.scores, self.folder.folder_names, own.scores_within)
        self.plan.files += self.scores.files
        self.folder.check_outputs(self.plan.jobs, self.plan.files)
        self.check_workers(self.plan.batch.placement)

    def run(self) -> dict[str, Any]:
        folder = self.folder
        for message in self.plan.warnings:
            self.warning(message)
        if self.options.dry_run:
            return self._forecast()
        self._check_lpips()
        if self.own.merge:
            folder.create()
            folder.merge()
        folder.rename_earlier_results(self.plan.jobs)
        repaired = set()
        while True:
            try:
                return self._complete()
            except DamagedResult as damage:
                if damage.result in repaired:
                    raise
                repaired.add(damage.result)
                self.listener.warning(f"{damage} Its video is made again.")
                damage.result.unlink(missing_ok=True)

    def _complete(self) -> dict[str, Any]:
        """Make the videos that are missing, and write the results."""
        folder = self.folder
        statuses = list(map(folder.status, self.jobs))
        others = [status.message for status in statuses if status.state == "different"]
        if others and not self.options.overwrite:
            raise InputError(
                f"{others[0]}. Choose another --output-dir, or replace the kept videos with "
                "--overwrite."
            )
        left = [
            job for job, status in zip(self.jobs, statuses, strict=True) if status.state != "done"
        ]
        kinds = {id(job.entries): job.entries for job in left}.values()
        variants = [entry.variant for entries in kinds for entry in entries.values()]
        self.check_formats((variant, ".mp4") for variant in variants)
        self.check_device(variants)
        self.videos, self.done = max(len(left), 1), 0
        folder.create()
        self.run_jobs(left, len(self.jobs), self.plan.batch.placement, partial(_worker, folder))
        content = self._write()
        if self.errors:
            name, error = next(iter(self.errors.items()))
            raise RunError(
                f"{len(self.errors):,} prompts failed, and are left out of the results in "
                f"{folder.shown}. The same command tries them again. The first is {name}: {error}"
            )
        return content

    def job_ended(self, name: str, error: str | None) -> None:
        self.done += 1
        super().job_ended(name, error)

    def _keep_former_defaults(
        self, former: ComparisonPlan, places: list[Path], own: CompareOptions
    ) -> None:
        """Take the plan with an earlier release's defaults, if results were made with those."""
        folders = [ComparisonFolder(place, former.rows, own) for place in places]
        row = next(iter(former.rows.values()))  # a reference, which each job makes first
        for job, now in zip(former.jobs, self.plan.jobs, strict=True):
            moved = job.entries[row.name].key not in (entry.key for entry in now.entries.values())
            if moved and any(folder.video(job, row).path.exists() for folder in folders):
                former.warnings.append(f"This comparison {BEGUN_WITH['former']}")
                self.plan = former
                return

    def _check_lpips(self) -> None:
        if self.own.lpips:
            from flowgen.workflows.recording import lpips_problem

            entries = (e for kind in self.plan.entries.values() for e in kind.values())
            side = min(min(e.variant.settings.width, e.variant.settings.height) for e in entries)
            if problem := lpips_problem(side):
                self.warning(f"LPIPS is left out: {problem}.")
            self.lpips_problem, self.folder.lpips = problem, not problem

    def _forecast(self) -> dict[str, Any]:
        """List the shard's jobs and each row's remaining cost. A rival counts as its policy."""
        names = dict(with_rivals(self.plan.rows, self.own.rivals))
        left: dict[str, list[Variant]] = {name: [] for name in names}
        folders, statuses, floors, disk = [self.folder, *self.folder.merged()], [], [], 0.0
        for job in self.jobs:
            done = [[each.is_done(job, video) for video in each.videos(job)] for each in folders]
            for (name, row), *found in zip(names.items(), *done, strict=True):
                variant = job.entries[row.name].variant
                if not any(found):
                    left[name].append(variant)
                    clips = self.own.keep_videos + (job.number < SHOWN)
                    disk += clips * file_bytes(variant.settings, variant.shape)
                    disk += 0 if row.policy else LATENT_BYTES * pixels(variant.settings)
                if not row.policy and all(f.lacks_floor(job, f.video(job, row)) for f in folders):
                    floors.append(variant)
            statuses.append(Status("done") if any(map(all, done)) else self.folder.status(job))
        every = [*floors, *(variant for variants in left.values() for variant in variants)]
        # The raw frames of the reference and of one other video wait on the disk.
        disk += max((6 * pixels(variant.settings) for variant in every), default=0)
        rows = [_remaining(name, variants) for name, variants in left.items()]
        jobs = [
            {"prompt": job.first.prompt, "seed": job.first.seed, "name": job.name}
            | {"status": status.state, "message": status.message}
            for job, status in zip(self.jobs, statuses, strict=True)
        ]
        return self._heading(statuses) | {
            "warnings": self.warnings,
            "remaining": rows,
            "campaign": campaign([variant.cost for variant in every], disk),
            "jobs": jobs,
        }

    def _heading(self, statuses: list[Status]) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "version": __version__,
            "model": self.pipeline.family.name,
            "counts": count_states(statuses),
        }

    def _write(self) -> dict[str, Any]:
        """Cover all shards' finished prompts, so that the last to end leaves the whole table."""
        with self.folder.summarising():
            statuses = list(map(self.folder.status, self.plan.jobs))
            done = [
                job for job, s in zip(self.plan.jobs, statuses, strict=True) if s.state == "done"
            ]
            content = self._heading(statuses) | self._content(done)
            if done:
                self._write_files(content, done)
        return content

    def _videos(self, job: PromptJob) -> Iterator[Video]:
        return filter(None, self.folder.videos(job))

    def _content(self, done: list[PromptJob]) -> dict[str, Any]:
        entries, described = self.plan.jobs[0].entries, dict[str, Any]()
        results = ComparisonResults(
            dict(with_rivals(self.plan.rows, self.own.rivals)),
            {name: entry.variant.settings for name, entry in entries.items()},
            self.scores,
        )
        for video in (video for job in done for video in self._videos(job)):
            result = video.result()
            results.videos[video.name].append(result["figures"])
            described = described or result
            for message in result["warnings"] if len(self.warnings) < MAX_WARNINGS else ():
                self.warning(message)
        for message in results.warnings():
            self.warning(message)
        if (total := len(self.plan.jobs)) > len(done):
            self.warning(f"These results cover {len(done):,} of {total:,} prompts so far.")
        return {
            "prompts": [{"prompt": job.first.prompt, "seed": job.first.seed} for job in done],
            **{key: described.get(key) for key in ("settings", "inputs", "hardware")},
            "lpips_problem": self.lpips_problem,
            "warnings": self.warnings,
            "videos": {name: str(kept.shown) for name, kept in self.folder.kept.items()},
            "rows": results.table_rows(),
        }

    def _write_files(self, content: dict[str, Any], done: list[PromptJob]) -> None:
        from flowgen.workflows.charts import to_pdf
        from flowgen.workflows.compare.curves import charts
        from flowgen.workflows.compare.page import render_page
        from flowgen.workflows.compare.sheet import write_grids

        folder, shard = self.folder, self.options.shard or ""
        shown = [list(self._videos(job)) for job in done if job.number < SHOWN]
        hide = FolderHider([*self._named_files(), *self.plan.files])
        public = content | {key: hide.within(content[key]) for key in ("rows", "warnings")}
        lines, notes = tables.table(public["rows"]), [tables.caption(public), *public["warnings"]]
        with FileSet(()) as files, folder.scratch(f"summary{shard}") as scratch:
            pending = {
                name.partition(".")[2]: folder.pending(folder.shown / name, shard)
                for name in OUTPUTS
            }
            if not shown:  # another shard has the prompts whose videos are shown
                del pending["mp4"]
            files.files += pending.values()
            grids = write_grids(shown, pending["mp4"].partial, scratch) if shown else []
            pending["html"].write(render_page(public, shown, grids, hide))
            pending["json"].write(to_json(content))
            pending["csv"].write(tables.as_csv(public["rows"]))
            pending["md"].write(tables.as_markdown(lines, notes))
            pending["tex"].write(tables.as_latex(lines, notes))
            pending["pdf"].write(to_pdf(*(chart for _, chart in charts(public["rows"]))))
            if self.own.trace:
                self._write_trace(files.claim(self.own.trace), done)
            files.publish()

    def _named_files(self) -> Iterator[str]:
        """Yield the policies and the swept files, as the user typed them."""
        for row in self.plan.rows.values():
            yield str(row.policy)
            yield from (str(value) for key, value in row.sweep.items() if key in FILE_KEYS)

    def _write_trace(self, file: PendingFile, done: list[PromptJob]) -> None:
        with file.stream() as write:
            for number, job in enumerate(done):
                for video in (video for video in self._videos(job) if video.kind == "policy"):
                    own = {"policy": video.name, "prompt": number, "seed": job.first.seed}
                    write(b"".join(to_line(own | line) for line in video.trace()))


def _remaining(row: str, variants: list[Variant]) -> dict[str, Any]:
    known = [variant.pflops["executed"] for variant in variants]
    return {
        "policy": row,
        "videos": len(variants),
        "pflops": None if None in known else sum(filter(None, known)),
        "at_least": sum(variant.cost.pflops[0] for variant in variants),
        "at_most": sum(variant.cost.pflops[1] for variant in variants),
    }


def _worker(
    folder: ComparisonFolder, pipeline: Pipeline, overwrite: bool, listener: Listener
) -> Any:
    from flowgen.workflows.compare.worker import ComparisonWorker  # which imports torch

    return ComparisonWorker(pipeline, folder, overwrite, listener)
