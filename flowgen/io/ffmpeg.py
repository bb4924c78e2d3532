"""Starts the bundled ffmpeg, and turns its failures into causes that a message can quote."""

import re
import signal
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, NamedTuple

from flowgen.errors import RunError

# Without these flags, ffmpeg's conversion between YUV and RGB is off by several levels.
ACCURATE = "accurate_rnd+full_chroma_int"


class Result(NamedTuple):
    output: bytes
    log: str
    status: int

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")

    def logged(self, level: str) -> list[str]:
        """Return the messages whose level matches a pattern.

        A file's own text, such as its title, is quoted in the log but never begins a line there.
        """
        return re.findall(rf"(?m)^(?:\[[^\]\n]* @ \w+\] )*\[(?:{level})\] (.*?)\r?$", self.log)

    @property
    def failure(self) -> str | None:
        """Return why ffmpeg failed. It reports a file that is cut short, but with status 0."""
        errors = self.logged("error|fatal")
        if self.status < 0:
            return f"ffmpeg was stopped ({signal.strsignal(-self.status)})"
        if self.status or any("prematurely" in error for error in errors):
            return errors[0].strip().rstrip(".") if errors else f"exit status {self.status}"
        return None


def start_ffmpeg(*arguments: str, **streams: Any) -> "Popen[bytes]":
    from imageio_ffmpeg import get_ffmpeg_exe

    try:
        return Popen([get_ffmpeg_exe(), "-xerror", *arguments], **streams)
    except (OSError, RuntimeError) as error:
        raise RunError(
            f"Cannot start ffmpeg ({error}). Reinstall imageio-ffmpeg, or set "
            "IMAGEIO_FFMPEG_EXE to an ffmpeg with libx264."
        ) from error


def run_ffmpeg(*arguments: str, data: bytes | None = None) -> Result:
    """Run ffmpeg to its end, and raise `MemoryError` if it ran out of memory."""
    streams = {"stdin": DEVNULL if data is None else PIPE, "stdout": PIPE, "stderr": PIPE}
    with start_ffmpeg("-v", "level+info", "-nostats", *arguments, "-", **streams) as process:
        try:
            output, log = process.communicate(data)
        finally:
            process.kill()  # after an interrupt
    result = Result(output, log.decode(errors="replace"), process.returncode)
    if result.status and any("allocate memory" in line for line in result.logged("error|fatal")):
        raise MemoryError
    return result
