"""Decodes an input clip as a player shows it, and resamples it to another frame rate."""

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
from flowgen.io.mp4 import start_ffmpeg
from flowgen.io.pictures import Size, fit

MAX_CLIP_FRAMES = 250_000  # over an hour at 60 fps
# Without this whitelist, ffmpeg follows playlists to other files and renders text files as video.
CONTAINERS = "mov,matroska,avi,gif,apng,mpegts,mpeg,flv,ogg,asf,mxf,dv,ivf,yuv4mpegpipe"
# Converts a phone's HDR to SDR, where 203 nits is white (ITU-R BT.2408).
TONE_MAP = (
    "setparams=color_primaries=bt2020:colorspace=bt2020nc,zscale=t=linear:npl=203,"
    "format=gbrpf32le,zscale=p=bt709,tonemap=mobius:param=0.7:desat=0,"
    "zscale=t=bt709,"
)


class Clip:
    """A video file. Opening it decodes all of it, the only way to count frames and find damage."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.decoder: tuple[str, ...] = ()
        listing = ("-frames:v", f"{MAX_CLIP_FRAMES + 1}", "-enc_time_base", "demux")
        process = self._decode(*listing, "-c:v", "wrapped_avframe", "-f", "framecrc", stderr=PIPE)
        table, log = (stream.decode(errors="replace") for stream in process.communicate())
        header = dict(re.findall(r"(?m)^#(\w+) 0: (.*)$", table))
        stamps = re.findall(r"(?m)^0, *-?\d+, *(-?\d+), *(\d+)", table)  # start and duration
        # The log names each line's level. A file that is cut short may still end with status 0.
        errors = re.findall(r"\[(?:error|fatal)\] (.*)", log)
        if process.returncode or not stamps or any("prematurely" in line for line in errors):
            raise self._unreadable(errors[0].strip() if errors else "it has no frames")
        if len(stamps) > MAX_CLIP_FRAMES:
            raise InputError(
                f"--video {path} has over {MAX_CLIP_FRAMES:,} frames. Cut its end out."
            )
        unit = Fraction(header["tb"])
        self.times = [float(int(start) * unit) for start, _ in stamps]  # seconds
        self.last_duration = float(int(stamps[-1][1]) * unit)
        width, height = map(int, header["dimensions"].split("x"))  # already turned upright
        self.size = round(width * (Fraction(header["sar"]) or 1)), height
        self.hdr = bool(re.search(r"Video: wrapped_avframe.*(arib-std-b67|smpte2084)", log))
        if re.search(r"(?i)alpha_mode *: 1", log):  # ffmpeg's own decoders drop a WebM's alpha
            self.decoder = ("-c:v", "libvpx" if "Video: vp8" in log else "libvpx-vp9")

    def frame_indices(self, fps: float) -> list[int]:
        """Return the clip's frame index at each tick of `fps`, aligned to its last frame."""
        first, last = self.times[0], self.times[-1]
        # Half a frame at the faster of the two rates, so that rounded times do not miss a tick.
        slack = 0.499 * min(1 / fps, (last - first) / max(len(self.times) - 1, 1))
        end = last + max(self.last_duration - 1 / fps, 0) + slack
        ticks = range(int((end - first) * fps), -1, -1)
        return [max(bisect_right(self.times, end - n / fps) - 1, 0) for n in ticks]

    def frames(self, picks: Sequence[int], frame: Size) -> Iterator[NDArray[np.uint8]]:
        """Yield the frames at the ascending indices `picks`, each fitted to the size `frame`."""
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
                    fitted = fit(Image.frombytes("RGBA", self.size, data), frame)
                    yield from [fitted] * repeats[index]

    def _decode(self, *output: str, **streams: Any) -> "Popen[bytes]":
        # Where the size changes midway, new filters would count the frames from 0 again.
        source: tuple[str, ...] = ("-reinit_filter", "0", "-format_whitelist", CONTAINERS)
        source += (*self.decoder, "-i", f"file:{self.path}")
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
