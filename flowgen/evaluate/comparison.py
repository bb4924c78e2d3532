"""Runs the plain sampler, each policy and its rival on the same noise, and writes the results."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from flowgen.evaluate.baseline import FewerSteps, warm_up
from flowgen.evaluate.figures import PLAIN, Figures, rival_name
from flowgen.evaluate.folder import ComparisonFolder
from flowgen.evaluate.metrics import Judge
from flowgen.evaluate.page import Exhibit, render_page
from flowgen.evaluate.plan import Plan
from flowgen.evaluate.relay import Relay
from flowgen.evaluate.sheet import Cell, Sheet, prompt_cell, token_cell
from flowgen.evaluate.take import Take, record
from flowgen.host import Host
from flowgen.listener import Listener
from flowgen.media.mp4 import Mp4Writer
from flowgen.report import to_json
from flowgen.settings.schema import Settings

SHOWN = 8  # prompts whose videos the page holds
VIDEO_WIDTH, PAGE_WIDTH = 3840, 1920  # at most


class Measured(NamedTuple):
    take: Take
    fidelity: dict[str, Any]


class Comparison:
    def __init__(self, host: Host, plan: Plan, folder: ComparisonFolder, listener: Listener):
        self.host, self.plan, self.folder = host, plan, folder
        self.relay = Relay(listener, len(plan.prompts) * (1 + 2 * len(plan.policies)))
        self.exhibits: list[Exhibit] = []

    def run(self, lpips: bool) -> dict[str, Any]:
        plan, folder, plain = self.plan, self.folder, self.plan.reference
        for settings in (*plan.policies.values(), plain):  # each must fit the device
            run = self.host.start(settings, self.relay)
        self.judge = Judge(run.device, lpips, min(plain.width, plain.height))
        problem = self.judge.lpips_problem
        for message in plan.warnings + [f"LPIPS is left out: {problem}."] * bool(lpips and problem):
            self.relay.warning(message)
        self.figures = Figures(problem, self.relay.warnings)

        # Each policy stands beside its rival, and the plain video beside the prompt.
        sheet = Sheet(2 + 2 * len(plan.policies), plain.width, plain.height, VIDEO_WIDTH)
        with (
            Mp4Writer(folder.video.partial, *sheet.size, plain.fps, plain.lossless) as writer,
            self.host.explaining(),
        ):
            self.host.load(run)
            self.rivals = FewerSteps(self.host.card, plain, run.dtype)
            for index in range(len(plan.prompts)):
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
        plan, plain = self.plan, self.plan.for_prompt(self.plan.reference, index)

        def make(settings: Settings, name: str, listener: Listener | None = self.relay) -> Take:
            request = plan.request._replace(settings=plan.for_prompt(settings, index))
            return record(self.host, request, plain, scratch / name, listener)

        if index == 0:
            make(warm_up(self.host.card, plain), "warm-up", None)
        reference = make(plan.reference, "plain")
        by_steps = {plain.steps: Measured(reference, self._measure(reference, reference))}
        cells = [
            prompt_cell(plain.prompt, plain.seed),
            self._enter(PLAIN, by_steps[plain.steps], reference),
        ]
        takes = {}
        for number, (name, settings) in enumerate(plan.policies.items()):
            take = takes[name] = make(settings, f"policy {number}")
            cells.append(
                self._enter(name, Measured(take, self._measure(take, reference)), reference)
            )
            rival = self.rivals.at_cost(take.ledger.flops)
            if rival.steps not in by_steps:
                fewer = make(rival, f"steps {rival.steps}")
                by_steps[rival.steps] = Measured(fewer, self._measure(fewer, reference))
            cells.append(self._enter(rival_name(name), by_steps[rival.steps], reference, name))
        self.folder.keep(self.figures.latest())

        for frame in sheet.frames(cells):
            writer.write(frame)
        if index < SHOWN:
            chosen = [
                token_cell(name, take.frames, take.computed, take.steps)
                for name, take in takes.items()
                if (take.computed != take.computed[:, :1, :1]).any()
            ]
            tokens = self._encode(chosen, scratch) if chosen else None
            ledgers = {name: take.ledger for name, take in takes.items()}
            self.exhibits.append(Exhibit(self._encode(cells, scratch), tokens, ledgers))

    def _measure(self, take: Take, reference: Take) -> dict[str, Any]:
        return self.judge.measure(take.frames, reference.frames)

    def _enter(self, name: str, made: Measured, plain: Take, rival_of: str | None = None) -> Cell:
        """Add a video to the figures, and label it."""
        take, fidelity = made
        self.figures.add(name, take, fidelity, rival_of)
        self.relay.done += 1
        heading = f"none, {take.steps} steps" if rival_of or name == PLAIN else Path(name).name
        figures = (
            f"{plain.ledger.flops / take.ledger.flops:.2f}x fewer FLOPs, {fidelity['psnr']:.1f} dB"
        )
        return Cell(f"{heading}\n{'the reference' if name == PLAIN else figures}", take.frames)

    def _encode(self, cells: Sequence[Cell], scratch: Path) -> bytes:
        plain, file = self.plan.reference, scratch / "page.mp4"
        sheet = Sheet(len(cells), plain.width, plain.height, PAGE_WIDTH)
        with Mp4Writer(file, *sheet.size, plain.fps, lossless=False) as writer:
            for frame in sheet.frames(cells):
                writer.write(frame)
            writer.finish()
        return file.read_bytes()
