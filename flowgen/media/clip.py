"""Reads a clip as a player shows it, at another frame rate, counted back from its last frame."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from flowgen.errors import InputError
from flowgen.media.ffmpeg import start_ffmpeg
from flowgen.media.picture import Size, fit

MAX_CLIP_FRAMES = 250_000  # over an hour at 60 fps
# ffmpeg would also follow a playlist to other files, and film a text file.
CONTAINERS = "mov,matroska,avi,gif,apng,mpegts,mpeg,flv,ogg,asf,mxf,dv,ivf,yuv4mpegpipe"
# From a phone's HDR to ordinary video, where 203 nits is white (ITU-R BT.2408).
TONE_MAP = (
    "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:param=0.7:desat=0,"
    "zscale=t=bt709,"
)


class Clip:
    """Opening one decodes all of it: only that gives its true frames and finds damage."""

    def __init__(self, path: Path) -> None:
        self.path = path
        listing = ("-frames:v", f"{MAX_CLIP_FRAMES + 1}", "-enc_time_base", "demux")
        process = self._decode(*listing, "-c:v", "wrapped_avframe", "-f", "framecrc", stderr=PIPE)
        table, log = (stream.decode(errors="replace") for stream in process.communicate())
        header = dict(re.findall(r"(?m)^#(\w+) 0: (.*)$", table))
        stamps = re.findall(r"(?m)^0, *-?\d+, *(-?\d+)", table)
        # The log names each line's level. A file that is cut short may still end with status 0.
        errors = re.findall(r"\[(?:error|fatal)\] (.*)", log)
        if process.returncode or not stamps or any("prematurely" in line for line in errors):
            raise self._unreadable(errors[0].strip() if errors else "it has no frames")
        if len(stamps) > MAX_CLIP_FRAMES:
            raise InputError(
                f"--video {path} has over {MAX_CLIP_FRAMES:,} frames. Cut its end out."
            )
        self.times = [float(int(stamp) * Fraction(header["tb"])) for stamp in stamps]  # seconds
        width, height = map(int, header["dimensions"].split("x"))  # already turned upright
        self.size = round(width * (Fraction(header["sar"]) or 1)), height
        self.hdr = bool(re.search(r"Video: wrapped_avframe.*(arib-std-b67|smpte2084)", log))

    def picks(self, fps: float) -> list[int]:
        """The clip's frame at each tick of `fps`. The last tick is on its last frame."""
        duration = self.times[-1] - self.times[0]
        slack = 0.499 * min(1 / fps, duration / max(len(self.times) - 1, 1))
        ticks = range(int((duration + slack) * fps), -1, -1)
        return [
            max(bisect_right(self.times, self.times[-1] - n / fps + slack) - 1, 0) for n in ticks
        ]

    def frames(self, picks: Sequence[int], frame: Size) -> Iterator[NDArray[np.uint8]]:
        """Those frames, in rising order, each fitted to `frame`."""
        (width, height), repeats = self.size, Counter(picks)
        filters = (
            f"select=gte(n\\,{picks[0]}),{TONE_MAP if self.hdr else ''}"
            f"scale={width}:{height}:flags=bicubic+accurate_rnd+full_chroma_int,format=rgba"
        )
        with self._decode("-vf", filters, "-f", "rawvideo", stderr=DEVNULL) as process:
            assert process.stdout is not None
            for index in range(picks[0], picks[-1] + 1):
                if len(data := process.stdout.read(4 * width * height)) < 4 * width * height:
                    raise self._unreadable(f"frame {index} could not be converted")
                if repeats[index]:
                    yield from [fit(Image.frombytes("RGBA", self.size, data), frame)] * repeats[
                        index
                    ]

    def _decode(self, *output: str, **streams: Any) -> "Popen[bytes]":
        source = ("-format_whitelist", CONTAINERS, "-i", f"file:{self.path}")
        # "V" leaves out cover art.
        picture = ("-map", "0:V:0", "-fps_mode", "passthrough")
        arguments = ("-v", "level+info", "-nostats", *source, *picture, *output, "-")
        return start_ffmpeg(*arguments, stdin=DEVNULL, stdout=PIPE, **streams)

    def _unreadable(self, cause: str) -> InputError:
        if "whitelist" in cause:
            cause = "it is not a video file"
        elif "matches no streams" in cause:
            cause = "it has no picture"
        return InputError(
            f"Cannot read --video {self.path}: {cause.rstrip('.')}. Give a complete MP4, MOV, "
            "WebM, MKV, AVI or GIF file; for a picture, use --image."
        )
