"""Implements `-o -`, which also sends a video to standard output while it is made."""

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from flowgen.engine.request import Request
from flowgen.errors import InputError, Note, RunError
from flowgen.io.mp4 import Mp4Writer
from flowgen.paths import PathLike

if TYPE_CHECKING:
    from torch import Tensor

    from flowgen.engine.run import Run

STANDARD_OUTPUT = 1  # its file descriptor


def is_stream(output: PathLike | None) -> bool:
    return str(output) == "-"


def check_stream() -> None:
    if os.isatty(STANDARD_OUTPUT):
        raise InputError(
            "-o - writes a video to standard output, which is a terminal here. End the command "
            "with `| ffplay -` or `| mpv --no-terminal -`."
        )


class Playback:
    """Sends frames to a player. If that closes, a steered video ends and any other goes on."""

    def __init__(self, request: Request, run: "Run") -> None:
        self.request, self.run, self.held = request, run, ExitStack()
        shape, lossless = request.file_shape, request.settings.lossless
        writer = Mp4Writer(STANDARD_OUTPUT, *shape, lossless, source=request.model_shape)
        self.writer = self.held.enter_context(writer)
        self.is_open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.held.close()

    def send_clip(self) -> None:
        for frame in self.request.inputs.kept_frames(self.request.settings):
            self._write(frame, 1 / self.request.file_shape.fps, converted=True)

    def send(self, frames: "Tensor") -> None:
        if len(frames):
            self._write(frames.numpy().data, len(frames) / self.request.settings.fps)

    def finish(self) -> None:
        """Wait until the player has read all. The file is safe by then."""
        try:
            if self.is_open:
                self.writer.finish()
        except RunError:
            self.is_open = False

    def _write(self, frames: memoryview, seconds: float, converted: bool = False) -> None:
        if not self.is_open:
            return
        if steering := self.run.steering:
            steering.sent(seconds)
        try:
            self.writer.write(frames, converted)
        except RunError:
            self.is_open = False
            rest = "the video ends here" if steering else "the rest goes only to the video's file"
            cause = self.writer.cause
            event = (
                "The player has closed"
                if "Broken pipe" in cause
                else f"The stream has stopped ({cause})"
            )
            self.run.warn([Note(f"{event}, so {rest}.")])
            if steering:
                steering.abandon()
