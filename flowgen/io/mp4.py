"""Writes RGB frames through ffmpeg, as an H.264 MP4 or as WebM, GIF or WebP."""

import math
import os
import re
import signal
import subprocess
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

from flowgen.errors import InputError, RunError
from flowgen.io.delivery import Shape, start_converter
from flowgen.io.ffmpeg import ACCURATE, run_ffmpeg, start_ffmpeg

BACKLOG = 2**28  # bytes of frames that may wait for ffmpeg: a SkyReels window at 720p

# ffmpeg converts with the BT.601 matrix unless told otherwise, and tags nothing, which players
# then read as BT.709. So both the conversion and the tags are spelled out.
PLAYABLE = (
    "-vf",
    f"scale=out_color_matrix=bt709:out_range=tv:flags={ACCURATE},format=yuv420p,"
    "setparams=colorspace=bt709:color_primaries=bt709:color_trc=bt709:range=tv",
    *("-c:v", "libx264", "-crf", "17"),
)
LOSSLESS = ("-c:v", "libx264rgb", "-qp", "0")
VP9 = ("-c:v", "libvpx-vp9", "-row-mt", "1", "-cpu-used", "4", "-fflags", "+bitexact")
WEBP = ("-c:v", "libwebp_anim", "-loop", "0", "-pix_fmt", "bgra")
# A palette for each frame, since one for all would keep every frame in memory until the end.
GIF = ("-vf", "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1")
NO_ROOM = re.compile(r"(?i)no space|quota|too large|size limit")  # in the cause of a failure
# Opus takes only these layouts, so ffmpeg mixes any other, such as 5.1(side), into the nearest.
LAYOUTS = {"libopus": "mono|stereo|3.0|quad|5.0|5.1|6.1|7.1"}
LAYOUTS["aac"] = "mono|stereo|3.0|4.0|5.0|5.1|7.1"  # those that need no layout in the header
# The preview is a second file that plays as it grows, since the main encoder buffers for seconds.
AT_ONCE: tuple[str, ...] = ("-tune", "zerolatency", "-flush_packets", "1")
AT_ONCE += ("-movflags", "+empty_moov+default_base_moof+frag_every_frame", "-f", "mp4")
PREVIEW = (*PLAYABLE[:-1], "23", "-preset", "ultrafast", *AT_ONCE)
STREAM = ("-preset", "veryfast", *AT_ONCE, "pipe:1")


class Format(NamedTuple):
    usual: tuple[str, ...]
    lossless: tuple[str, ...] | None
    container: tuple[str, ...]
    sound: str | None = None  # its codec. The formats that have none have no metadata either
    max_fps: float = math.inf  # browsers slow a faster animation down to 10


FORMATS = {
    ".mp4": Format(PLAYABLE, LOSSLESS, ("-movflags", "+faststart", "-f", "mp4"), "aac"),
    ".webm": Format(
        (*PLAYABLE[:2], *VP9, "-crf", "20", "-b:v", "0"),
        (*VP9, "-lossless", "1", "-pix_fmt", "gbrp"),
        ("-f", "webm"),
        "libopus",
    ),
    ".webp": Format(
        (*WEBP, "-quality", "90"), (*WEBP, "-lossless", "1"), ("-f", "webp"), max_fps=90
    ),
    ".gif": Format(GIF, None, ("-f", "gif"), max_fps=50),
}


def check_format(
    suffix: str, shape: Shape, lossless: bool, sound: "Sound | None", source: Shape
) -> list[str]:
    """Refuse what a kind of file cannot hold or play, and warn of what it leaves out."""
    kind = FORMATS[suffix]
    if lossless and not kind.lossless:
        raise InputError("A GIF has only 256 colours. Use .webp or .mp4, or give --no-lossless.")
    if shape.fps > kind.max_fps:
        raise InputError(
            f"A {suffix} file plays at up to {kind.max_fps} fps. Use .mp4, or a lower --output-fps."
        )
    _try_writing(os.environ.get("IMAGEIO_FFMPEG_EXE"), suffix, shape, lossless, sound, source)
    if sound and not kind.sound:
        return [f"A {suffix} file has no sound, so the clip's is left out."]
    return []


@cache
def _try_writing(
    program: str | None,
    suffix: str,
    shape: Shape,
    lossless: bool,
    sound: "Sound | None",
    source: Shape,
) -> None:
    """Write one frame as the run will, so that this ffmpeg's limits show before any sampling.

    A success is remembered for the `program` that the user has named, if any.
    """
    brief = sound and sound._replace(duration=min(sound.duration, 0.1))
    with (
        TemporaryDirectory() as folder,
        Mp4Writer(
            Path(folder, "trial"), *shape, lossless, sound=brief, suffix=suffix, source=source
        ) as writer,
    ):
        try:
            writer.write(memoryview(bytes(3 * source.width * source.height)))
            writer.finish()
        except RunError as error:
            if NO_ROOM.search(writer.cause):  # the output may lie on another disk
                return
            held = f" with the sound of {sound.path}" if sound else ""
            raise InputError(
                f"ffmpeg cannot write this video as {suffix}{held}: {writer.cause}. Choose another "
                "format for --output, or run `flowgen doctor`."
            ) from error


def read_frames(path: Path, width: int, height: int, count: int) -> Iterator[bytes]:
    """Yield the RGB frames of a file that flowgen wrote, and raise `EOFError` if any is missing."""
    source = ("-v", "error", "-f", "mp4", "-i", f"file:{path}", "-sws_flags", ACCURATE)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    output = ("-pix_fmt", "rgb24", "-f", "rawvideo", "-")
    with start_ffmpeg(*source, *output, start_new_session=True, **streams) as process:
        assert process.stdout is not None
        try:
            for _ in range(count):
                if len(frame := process.stdout.read(3 * width * height)) < 3 * width * height:
                    raise EOFError
                yield frame
        finally:
            process.kill()


def read_comment(path: Path) -> str:
    """Return the comment in an MP4's or WebM's metadata, which is empty if it has none."""
    source = ("-format_whitelist", "mov,matroska", "-i", f"file:{path}")
    found = re.search(r"(?im)^comment=(.*)$", run_ffmpeg(*source, "-f", "ffmetadata").text)
    return re.sub(r"\\(.)", r"\1", found[1]) if found else ""


class Sound(NamedTuple):
    """A stretch of a file's first audio track, with which a video begins. Times are in seconds."""

    path: Path
    start: float  # on the file's own clock, since ffmpeg's zero depends on the streams in use
    duration: float

    def options(self, number: int, codec: str = "aac") -> tuple[str, ...]:
        """Return the options that encode the sound, if its file is ffmpeg's input `number`."""
        # Filling gaps with silence keeps a track that starts late in step with the frames.
        filters = (
            f"asetpts=PTS-({self.start:f})/TB,aresample=async=1:first_pts=0,"
            f"atrim=duration={self.duration:f},aformat=channel_layouts={LAYOUTS[codec]}"
        )
        track = ("-copyts", "-map", f"{number}:a:0", "-af", filters)
        # The clip's own tags, such as where it was filmed, stay out of the video.
        untagged = ("-map_metadata:s", "-1", "-map_chapters", "-1")
        return (*track, *untagged, "-c:a", codec, "-b:a", "192k")

    def problem(self) -> str | None:
        """Return why the sound cannot be encoded, which would otherwise fail the whole video."""
        return run_ffmpeg("-i", f"file:{self.path}", *self.options(0), "-f", "null").failure


class Mp4Writer:
    """An ffmpeg process fed by a thread, so that encoding overlaps sampling and VAE decoding.

    imageio's own writer does not raise when ffmpeg fails while closing the file. With a file
    descriptor as its `path`, it writes an MP4 in fragments, which plays as it arrives. Frames of
    another `source` shape pass through a second ffmpeg first.
    """

    def __init__(
        self,
        path: Path | int,
        width: int,
        height: int,
        fps: float,
        lossless: bool,
        preview: Path | None = None,
        sound: Sound | None = None,
        comment: str | None = None,
        suffix: str = ".mp4",
        source: Shape | None = None,
    ) -> None:
        kind, self.cause = FORMATS[suffix], ""  # of a failure
        self.place = "a stream" if isinstance(path, int) else str(path.parent)
        shape = Shape(width, height, fps)
        # "file:" keeps a name with a colon or a leading dash from being read as anything else.
        target = [*STREAM] if isinstance(path, int) else [*kind.container, "-y", f"file:{path}"]
        if preview and _removed(preview):  # a killed run's ffmpeg may still write to the old one
            target += ["-map", "0:v", "-map_metadata", "-1", *PREVIEW, "-y", f"file:{preview}"]
        codec = (lossless and kind.lossless) or kind.usual
        inputs, tracks, tags = shape.raw_input, ["-map", "0:v"], "-1"
        if sound and kind.sound:
            inputs += ["-i", f"file:{sound.path}"]
            tracks += sound.options(1, kind.sound)
        if comment and kind.sound and isinstance(path, Path):
            tags = str(inputs.count("-i"))
            inputs += _comment_input(path, comment)
        self.process = start_ffmpeg(
            *("-v", "error", *inputs, *tracks),
            *("-map_metadata", tags, *codec, *target),
            stdin=subprocess.PIPE,
            stdout=path if isinstance(path, int) else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must not reach it: its owner decides when it ends
        )
        self.stages = [self.process]  # in the order in which frames pass them
        if source and source != shape:
            assert self.process.stdin is not None
            self.stages.insert(0, start_converter(source, shape, self.process.stdin))
        self.feeder = ThreadPoolExecutor(1, "mp4")
        self.waiting: deque[tuple[Future[None], int]] = deque()  # writes and their sizes
        self.backlog = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        running = [process for process in self.stages if process.returncode is None]
        for process in running:
            process.kill()
        self.feeder.shutdown(cancel_futures=True)
        for process in running:
            with suppress(OSError):
                process.communicate()

    def write(self, frames: memoryview, converted: bool = False) -> None:
        """Queue frames as `[T, H, W, 3]` bytes. A failure raises in a later call or `finish`.

        Those that are `converted` to the file's shape already must come before all others.
        """
        self._drain(BACKLOG - frames.nbytes)
        stage = self.process if converted else self.stages[0]
        self.waiting.append((self.feeder.submit(_feed, stage, frames.tobytes()), frames.nbytes))
        self.backlog += frames.nbytes

    def write_all(self, frames: Iterable[memoryview]) -> None:
        """Write a whole video."""
        with self:
            for frame in frames:
                self.write(frame)
            self.finish()

    def finish(self) -> None:
        self._drain(-1)
        self._close()

    def _drain(self, allowed: int) -> None:
        while self.waiting and (self.backlog > allowed or self.waiting[0][0].done()):
            fed, size = self.waiting.popleft()
            self.backlog -= size
            try:
                fed.result()
            except OSError as error:
                self.feeder.shutdown(cancel_futures=True)
                self._close()
                raise self._failure("it stopped early") from error

    def _close(self) -> None:
        logs = [(process, process.communicate()[1]) for process in self.stages]
        for process, log in reversed(logs):  # a failed encoder also fails the stage before it
            errors, code = log.decode(errors="replace").strip(), process.returncode
            if errors or code:
                first = errors.partition("\n")[0].rpartition("] ")[2]
                ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                raise self._failure(first or str(ending))

    def _failure(self, cause: str) -> RunError:
        self.cause = cause.rstrip(".")
        return _failure(self.place, self.cause)


def _feed(process: "subprocess.Popen[bytes]", frames: bytes) -> None:
    assert process.stdin is not None
    process.stdin.write(frames)
    process.stdin.flush()


def add_comment(path: Path, suffix: str, comment: str) -> None:
    """Put a comment into a finished video, by copying its streams as they are."""
    if not (kind := FORMATS[suffix]).sound:
        return
    copy, inputs = path.with_suffix(".copy.partial"), _comment_input(path, comment)
    arguments = ("-i", f"file:{path}", *inputs, "-map", "0", "-map_metadata", "1", "-c", "copy")
    # The last output is for `run_ffmpeg`, which ends with standard output.
    result = run_ffmpeg(*arguments, *kind.container, "-y", f"file:{copy}", "-f", "ffmetadata")
    if result.failure:
        raise _failure(str(path.parent), result.failure)
    copy.replace(path)


def _comment_input(video: Path, comment: str) -> list[str]:
    """Return ffmpeg's input for a comment: a file, since it may be too long for a command line."""
    file, escaped = video.with_suffix(".tags.partial"), re.sub(r"[=;#\\]", r"\\\g<0>", comment)
    try:
        file.write_text(f";FFMETADATA1\ncomment={escaped}\n", "ascii")
    except OSError as error:
        raise _failure(str(video.parent), str(error.strerror)) from error
    return ["-f", "ffmetadata", "-i", f"file:{file}"]


def _failure(place: str, cause: str) -> RunError:
    remedy = "Check the free space there" if NO_ROOM.search(cause) else "Run `flowgen doctor`"
    return RunError(
        f"ffmpeg could not write the video in {place}: {cause}. {remedy}, or choose another "
        "--output."
    )


def _removed(path: Path) -> bool:
    """Delete a file if it exists. On Windows that fails while a player shows it."""
    with suppress(PermissionError):
        path.unlink(missing_ok=True)
    return not path.exists()
