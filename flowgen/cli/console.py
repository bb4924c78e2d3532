"""Prints messages, tables and progress on standard error."""

import re
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rich.console import Console

from flowgen.cli.forecasts import counted
from flowgen.errors import Note
from flowgen.listener import Listener

if TYPE_CHECKING:
    from numpy import ndarray
    from rich.console import RenderableType
    from rich.progress import Progress, TaskID


# Without markup, so that brackets in a prompt or a path are printed as they are.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
PLANNING_EVERY = 8  # seconds; an ordinary run, which must import torch, has begun by then
PICTURE_LINES = 10
LABELS = {
    "weights": "Making random weights",
    "load": "Loading the model",
    "text": "Reading the prompt",
    "denoise": "Denoising",
    "decode": "Decoding",
    "write": "Writing",
}


def say(message: str, style: str | None = None) -> None:
    """Print a message. It may quote a file's text, so control characters are spelled out."""
    console.print(CONTROLS.sub(lambda found: ascii(found[0])[1:-1], message), style=style)


def say_table(lines: list[list[str]]) -> None:
    say("\n".join(aligned(lines)))


class ProgressDisplay(Listener):
    """Shows progress as a bar on a terminal, and as plain lines in a log."""

    log_every = 10  # seconds between lines of progress when standard error is not a terminal

    def __init__(self) -> None:
        self.started: float | None = None  # when denoising did
        self.logged, self.earlier = float("-inf"), 0.0  # the share that an earlier run had done
        self.seconds_left: float | None = None  # if the run has an estimate
        self.announced: set[str] = set()  # stages and warnings that have been printed
        self.picture: list[RenderableType] = []  # the live preview, once there is one
        self.planned: float | None = None
        self.activity = LABELS["decode"]  # until anything is sampled
        self.running = threading.Event()  # set once the checks and forecasts are over

    @cached_property
    def bar(self) -> "Progress":
        """The bar is made on first use, so that a refusal does not wait for its import."""
        from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

        columns = (TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[left]}"))
        picture = self.picture

        class WithPicture(Progress):
            def get_renderables(self) -> Iterable["RenderableType"]:
                yield from (*picture, *super().get_renderables())

        bar = WithPicture(SpinnerColumn(), *columns, console=console, transient=True)
        bar.add_task("", total=1, left="")
        return bar

    @property
    def task(self) -> "TaskID":
        return self.bar.task_ids[0]

    def __enter__(self) -> Self:
        threading.Thread(target=self._report_planning, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.running.set()
        if "bar" in vars(self) and self.bar.live.is_started:
            self.bar.stop()

    def _report_planning(self) -> None:
        """Say that the command is at work, if a long clip or a large job is slow to check."""
        while not self.running.wait(PLANNING_EVERY):
            share = "" if self.planned is None else f": {self.planned:.0%}"
            say(f"Checking the inputs and planning{share}")

    def planning(self, fraction: float) -> None:
        self.planned = fraction

    def stage(self, name: str) -> None:
        self.running.set()
        if name not in LABELS:  # a download draws its own bars
            return
        if name == "denoise":
            self.started, self.activity = self.started or time.monotonic(), LABELS[name]
        self.bar.update(self.task, description=LABELS[name])
        if console.is_interactive:
            self.bar.start()
        elif name in ("weights", "load") and name not in self.announced:
            self.announced.add(name)
            say(LABELS[name])

    def download(self, repository: str, size: int, folder: Path, free: int) -> None:
        say(
            f"Downloading {size / 1e9:.3g} GB of {repository} into {folder}, which has "
            f"{free / 1e9:,.0f} GB free."
        )

    def remaining(self, seconds: float) -> None:
        self.seconds_left = seconds

    def progress(self, fraction: float) -> None:
        now = time.monotonic()
        self.started = self.started or now
        seconds = (now - self.started) * (1 - fraction) / ((fraction - self.earlier) or 1)
        seconds = seconds if self.seconds_left is None else self.seconds_left
        left = f"{fraction:.0%}, {timedelta(seconds=round(seconds))} left"
        self.bar.update(self.task, completed=fraction, left=left)
        if not console.is_interactive and now - self.logged >= self.log_every:
            self.logged = now
            say(f"{self.activity}: {left}")

    def random_seed(self, seed: int, resumed: bool) -> None:
        if resumed:
            say(f"Going on with seed {seed} of the stopped run. Delete its files for a new seed.")
        else:
            say(f"The seed is {seed}.")

    def resumed(self, fraction: float) -> None:
        self.started, self.earlier = None, fraction
        self.bar.update(self.task, completed=fraction)
        if fraction < 1:
            say(f"Resuming from saved state, with {fraction:.0%} of the denoising done.")
        else:
            say("Resuming from saved state. Only decoding and writing are left.")

    def preview(self, path: Path) -> None:
        say(f"The video so far: {path}")

    def live_preview(self, picture: "ndarray", path: Path | None) -> None:
        if path and "picture" not in self.announced:
            self.announced.add("picture")
            say(f"A live preview: {path}")
        if console.is_interactive and console.color_system in ("truecolor", "256"):
            self.picture[:] = [] if console.no_color else [_as_text(picture)]

    def kept(self, folder: Path) -> None:
        say(
            f"What is finished is kept in {folder}. Run the same command again to go on, or give "
            "that folder to --from to keep, cut, extend or redo the finished part."
        )

    def timed(self, policy: str, seconds: float) -> None:
        say(f"{policy}: {seconds:.2f} s of sampling")

    def batch(self, remaining: int, total: int) -> None:
        if remaining < total:
            say(f"{counted(total, 'prompt')}, with {total - remaining:,} done already.")

    def job_ended(self, name: str, error: str | None) -> None:
        if error:
            say(f"Failed {name}: {error}", style="red")

    def warning(self, message: str) -> None:
        if message not in self.announced:  # as it is for each of several samples
            self.announced.add(message)
            if isinstance(message, Note):
                say(message)
            else:
                say(f"Warning: {message}", style="yellow")


class SteeringDisplay(ProgressDisplay):
    """Draws no bar, which would write over what the user is typing."""

    def stage(self, name: str) -> None:
        self.running.set()
        ending = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        typing = f"Type a new prompt and press Enter. {ending} ends the video and keeps it."
        if name not in self.announced and name in ("load", "denoise"):
            self.announced.add(name)
            say(LABELS[name] if name == "load" else typing)

    def progress(self, fraction: float) -> None:
        pass

    def steered(self, seconds: float, prompt: str) -> None:
        say(f"From {seconds:.2f} s: {prompt}")


class BatchDisplay(ProgressDisplay):
    """Adds a second bar for the whole batch, and a line for each video that ends."""

    log_every = 60

    def batch(self, remaining: int, total: int) -> None:
        self.running.set()
        self.done, self.before, self.total = total - remaining, total - remaining, total
        self.begun = time.monotonic()
        say(f"{counted(total, 'video')}, with {self.done:,} done already.")
        self.whole = self.bar.add_task("Batch", total=total, completed=self.done, left="")

    def job_started(self, name: str) -> None:
        self.started, self.logged = time.monotonic(), time.monotonic()
        self.earlier = 0.0
        self.bar.reset(self.task, description=LABELS["denoise"], left="")
        if console.is_interactive:
            self.bar.start()
        else:
            say(f"Making {name}")

    def job_ended(self, name: str, error: str | None) -> None:
        self.done += 1
        each = (time.monotonic() - self.begun) / (self.done - self.before)
        left = f"{timedelta(seconds=round(each * (self.total - self.done)))} left"
        count = f"{self.done:,} of {self.total:,}"
        self.bar.update(self.whole, completed=self.done, left=f"{count}, {left}")
        ending = f"Failed {name}: {error}" if error else f"Done {name}"
        say(f"{time.strftime('%F %T')} [{count}, {left}] {ending}", "red" if error else None)


def _as_text(picture: "ndarray") -> "RenderableType":
    """Draw a picture with half blocks, two rows of pixels to a line, small enough to fit."""
    from PIL import Image
    from rich.segment import ControlType, Segment, Segments

    rows, columns = picture.shape[:2]
    scale = min((console.width - 1) / columns, min(PICTURE_LINES, console.height // 2) * 2 / rows)
    size = (max(int(columns * scale), 1), 2 * max(int(rows * scale / 2), 1))
    pixels = Image.fromarray(picture).resize(size).tobytes()
    codes = [
        f"2;{r};{g};{b}"
        if console.color_system == "truecolor"
        else f"5;{16 + 36 * (r // 48) + 6 * (g // 48) + b // 48}"
        for r, g, b in zip(pixels[::3], pixels[1::3], pixels[2::3], strict=True)
    ]
    block, segments = "\u2584" if console.encoding.startswith("utf") else " ", []
    for top in range(0, len(codes), 2 * size[0]):
        pairs = zip(codes[top : top + size[0]], codes[top + size[0] :], strict=False)
        line = "".join(f"\x1b[48;{upper};38;{lower}m{block}" for upper, lower in pairs)
        # As a control code, the line is printed as it is. Styling each cell anew ten times a second
        # would hold up sampling.
        segments += [Segment(f"{line}\x1b[0m", None, [(ControlType.HOME,)]), Segment.line()]
    return Segments(segments)


def aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    """Return a table's lines without its empty columns. No row is wrapped, which suits a log."""
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    first, *others = (max(map(len, column)) for column in columns)
    return [
        "  ".join([name.ljust(first), *map(str.rjust, figures, others)]).rstrip()
        for name, *figures in zip(*columns, strict=True)
    ]
