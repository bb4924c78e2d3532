"""Runs the reference, each policy and its fewer-steps baseline on the same noise."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from flowgen.config.schema import Settings
from flowgen.engine.report import to_json
from flowgen.io.mp4 import Mp4Writer
from flowgen.listener import Listener
from flowgen.pipeline import Pipeline
from flowgen.workflows.compare.page import PromptResults, render_page
from flowgen.workflows.compare.results import (
    PLAIN,
    ComparisonFolder,
    ComparisonResults,
    baseline_name,
)
from flowgen.workflows.compare.sheet import Cell, VideoGrid, prompt_cell, token_cell
from flowgen.workflows.experiment import CombinedProgress, Experiment, FewerSteps, warm_up
from flowgen.workflows.recording import Metrics, Recording, record

MAX_SHOWN = 8  # prompts whose videos the page holds
VIDEO_WIDTH, PAGE_WIDTH = 3840, 1920  # at most


class Measured(NamedTuple):
    recording: Recording
    fidelity: dict[str, Any]


class Comparison:
    """One run of `flowgen compare`, which writes compare.json, compare.mp4 and compare.html."""

    def __init__(
        self,
        pipeline: Pipeline,
        experiment: Experiment,
        folder: ComparisonFolder,
        listener: Listener,
    ):
        self.pipeline, self.experiment, self.folder = pipeline, experiment, folder
        videos = len(experiment.prompts) * (1 + 2 * len(experiment.policies))
        self.progress = CombinedProgress(listener, videos)
        self.shown: list[PromptResults] = []

    def run(self, lpips: bool) -> dict[str, Any]:
        experiment, folder, plain = self.experiment, self.folder, self.experiment.reference
        for settings in (*experiment.policies.values(), plain):  # each must fit the device
            run = self.pipeline.start(settings, self.progress)
        self.metrics = Metrics(run.device, lpips, min(plain.width, plain.height))
        problem = self.metrics.lpips_problem
        for message in experiment.warnings:
            self.progress.warning(message)
        if lpips and problem:
            self.progress.warning(f"LPIPS is left out: {problem}.")
        self.results = ComparisonResults(problem, self.progress.warnings)

        # Each policy stands beside its baseline, and the reference video beside the prompt.
        sheet = VideoGrid(2 + 2 * len(experiment.policies), plain.width, plain.height, VIDEO_WIDTH)
        with (
            Mp4Writer(folder.video.partial, *sheet.size, plain.fps, plain.lossless) as writer,
            self.pipeline.explain_oom(),
        ):
            self.pipeline.load(run)
            self.fewer_steps = FewerSteps(self.pipeline.spec, plain, run.dtype)
            for index in range(len(experiment.prompts)):
                with TemporaryDirectory(".partial", "frames.", folder.path) as scratch:
                    self._run_prompt(index, Path(scratch), sheet, writer)
            writer.finish()
        for message in self.results.check_baselines():
            self.progress.warning(message)
        content = self.results.content()
        folder.json.write(to_json(content))
        folder.page.write(render_page(content, self.shown))
        folder.publish()
        folder.unfinished.unlink(missing_ok=True)
        return content

    def _run_prompt(self, index: int, scratch: Path, sheet: VideoGrid, writer: Mp4Writer) -> None:
        experiment = self.experiment
        plain = experiment.for_prompt(experiment.reference, index)

        def make(settings: Settings, name: str, silent: bool = False) -> Recording:
            request = experiment.request._replace(settings=experiment.for_prompt(settings, index))
            listener = None if silent else self.progress
            return record(self.pipeline, request, plain, scratch / name, listener)

        if index == 0:
            make(warm_up(self.pipeline.spec, plain), "warm-up", silent=True)
        reference = make(experiment.reference, "plain")
        by_steps = {plain.steps: self._measure(reference, reference)}
        cells = [
            prompt_cell(plain.prompt, plain.seed),
            self._add_row(PLAIN, by_steps[plain.steps], reference),
        ]
        recordings = {}
        for number, (name, settings) in enumerate(experiment.policies.items()):
            recording = recordings[name] = make(settings, f"policy {number}")
            cells.append(self._add_row(name, self._measure(recording, reference), reference))
            baseline = self.fewer_steps.at_cost(recording.stats.flops)
            if baseline.steps not in by_steps:
                fewer = make(baseline, f"steps {baseline.steps}")
                by_steps[baseline.steps] = self._measure(fewer, reference)
            cells.append(
                self._add_row(baseline_name(name), by_steps[baseline.steps], reference, name)
            )
        self.folder.save_progress(self.results.latest())

        for frame in sheet.frames(cells):
            writer.write(frame)
        if index < MAX_SHOWN:
            chosen = [
                token_cell(name, recording.frames, recording.computed, recording.steps)
                for name, recording in recordings.items()
                if (recording.computed != recording.computed[:, :1, :1]).any()
            ]
            tokens = self._encode(chosen, scratch) if chosen else None
            stats = {name: recording.stats for name, recording in recordings.items()}
            self.shown.append(PromptResults(self._encode(cells, scratch), tokens, stats))

    def _measure(self, recording: Recording, reference: Recording) -> Measured:
        return Measured(recording, self.metrics.measure(recording.frames, reference.frames))

    def _add_row(
        self, name: str, made: Measured, plain: Recording, baseline_of: str | None = None
    ) -> Cell:
        """Add a video to the results, and return its labelled cell for the grid."""
        recording, fidelity = made
        self.results.add(name, recording, fidelity, baseline_of)
        self.progress.done += 1
        uncached = baseline_of or name == PLAIN
        heading = f"none, {recording.steps} steps" if uncached else Path(name).name
        gain = plain.stats.flops / recording.stats.flops
        caption = f"{gain:.2f}x fewer FLOPs, {fidelity['psnr']:.1f} dB"
        return Cell(f"{heading}\n{'the reference' if name == PLAIN else caption}", recording.frames)

    def _encode(self, cells: Sequence[Cell], scratch: Path) -> bytes:
        plain, file = self.experiment.reference, scratch / "page.mp4"
        sheet = VideoGrid(len(cells), plain.width, plain.height, PAGE_WIDTH)
        with Mp4Writer(file, *sheet.size, plain.fps, lossless=False) as writer:
            for frame in sheet.frames(cells):
                writer.write(frame)
            writer.finish()
        return file.read_bytes()
