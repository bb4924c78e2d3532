"""Runs the plain sampler, each policy and its rival on the same noise, and writes the results."""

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
from flowgen.workflows.compare.results import PLAIN, ComparisonFolder, Figures, rival_name
from flowgen.workflows.compare.sheet import Cell, Sheet, prompt_cell, token_cell
from flowgen.workflows.experiment import CombinedProgress, Experiment, FewerSteps, warm_up
from flowgen.workflows.recording import Metrics, Recording, record

SHOWN = 8  # prompts whose videos the page holds
VIDEO_WIDTH, PAGE_WIDTH = 3840, 1920  # at most


class Measured(NamedTuple):
    recording: Recording
    fidelity: dict[str, Any]


class Comparison:
    def __init__(
        self,
        pipeline: Pipeline,
        experiment: Experiment,
        folder: ComparisonFolder,
        listener: Listener,
    ):
        self.pipeline, self.experiment, self.folder = pipeline, experiment, folder
        self.relay = CombinedProgress(
            listener, len(experiment.prompts) * (1 + 2 * len(experiment.policies))
        )
        self.exhibits: list[PromptResults] = []

    def run(self, lpips: bool) -> dict[str, Any]:
        experiment, folder, plain = self.experiment, self.folder, self.experiment.reference
        for settings in (*experiment.policies.values(), plain):  # each must fit the device
            run = self.pipeline.start(settings, self.relay)
        self.judge = Metrics(run.device, lpips, min(plain.width, plain.height))
        problem = self.judge.lpips_problem
        for message in experiment.warnings + [f"LPIPS is left out: {problem}."] * bool(
            lpips and problem
        ):
            self.relay.warning(message)
        self.figures = Figures(problem, self.relay.warnings)

        # Each policy stands beside its rival, and the plain video beside the prompt.
        sheet = Sheet(2 + 2 * len(experiment.policies), plain.width, plain.height, VIDEO_WIDTH)
        with (
            Mp4Writer(folder.video.partial, *sheet.size, plain.fps, plain.lossless) as writer,
            self.pipeline.explaining(),
        ):
            self.pipeline.load(run)
            self.rivals = FewerSteps(self.pipeline.spec, plain, run.dtype)
            for index in range(len(experiment.prompts)):
                with TemporaryDirectory(".partial", "frames.", folder.path) as scratch:
                    self._prompt(index, Path(scratch), sheet, writer)
            writer.finish()
        for message in self.figures.check_rivals():
            self.relay.warning(message)
        content = self.figures.content()
        folder.figures.write(to_json(content))
        folder.page.write(render_page(content, self.exhibits))
        folder.publish()
        folder.unfinished.unlink(missing_ok=True)
        return content

    def _prompt(self, index: int, scratch: Path, sheet: Sheet, writer: Mp4Writer) -> None:
        experiment, plain = (
            self.experiment,
            self.experiment.for_prompt(self.experiment.reference, index),
        )

        def make(
            settings: Settings, name: str, listener: Listener | None = self.relay
        ) -> Recording:
            request = experiment.request._replace(settings=experiment.for_prompt(settings, index))
            return record(self.pipeline, request, plain, scratch / name, listener)

        if index == 0:
            make(warm_up(self.pipeline.spec, plain), "warm-up", None)
        reference = make(experiment.reference, "plain")
        by_steps = {plain.steps: Measured(reference, self._measure(reference, reference))}
        cells = [
            prompt_cell(plain.prompt, plain.seed),
            self._enter(PLAIN, by_steps[plain.steps], reference),
        ]
        takes = {}
        for number, (name, settings) in enumerate(experiment.policies.items()):
            recording = takes[name] = make(settings, f"policy {number}")
            cells.append(
                self._enter(
                    name, Measured(recording, self._measure(recording, reference)), reference
                )
            )
            rival = self.rivals.at_cost(recording.stats.flops)
            if rival.steps not in by_steps:
                fewer = make(rival, f"steps {rival.steps}")
                by_steps[rival.steps] = Measured(fewer, self._measure(fewer, reference))
            cells.append(self._enter(rival_name(name), by_steps[rival.steps], reference, name))
        self.folder.keep(self.figures.latest())

        for frame in sheet.frames(cells):
            writer.write(frame)
        if index < SHOWN:
            chosen = [
                token_cell(name, recording.frames, recording.computed, recording.steps)
                for name, recording in takes.items()
                if (recording.computed != recording.computed[:, :1, :1]).any()
            ]
            tokens = self._encode(chosen, scratch) if chosen else None
            stats_by_policy = {name: recording.stats for name, recording in takes.items()}
            self.exhibits.append(
                PromptResults(self._encode(cells, scratch), tokens, stats_by_policy)
            )

    def _measure(self, recording: Recording, reference: Recording) -> dict[str, Any]:
        return self.judge.measure(recording.frames, reference.frames)

    def _enter(
        self, name: str, made: Measured, plain: Recording, rival_of: str | None = None
    ) -> Cell:
        """Add a video to the figures, and label it."""
        recording, fidelity = made
        self.figures.add(name, recording, fidelity, rival_of)
        self.relay.done += 1
        heading = f"none, {recording.steps} steps" if rival_of or name == PLAIN else Path(name).name
        gain = plain.stats.flops / recording.stats.flops
        figures = f"{gain:.2f}x fewer FLOPs, {fidelity['psnr']:.1f} dB"
        return Cell(f"{heading}\n{'the reference' if name == PLAIN else figures}", recording.frames)

    def _encode(self, cells: Sequence[Cell], scratch: Path) -> bytes:
        plain, file = self.experiment.reference, scratch / "page.mp4"
        sheet = Sheet(len(cells), plain.width, plain.height, PAGE_WIDTH)
        with Mp4Writer(file, *sheet.size, plain.fps, lossless=False) as writer:
            for frame in sheet.frames(cells):
                writer.write(frame)
            writer.finish()
        return file.read_bytes()
