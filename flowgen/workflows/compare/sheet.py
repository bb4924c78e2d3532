"""Lays out the stored videos of a comparison's first prompts as labelled grids."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from flowgen.io.mp4 import Mp4Writer
from flowgen.paths import file_name
from flowgen.workflows.compare.folder import Video

MIN_SIDE = 256  # of a cell, so that its label can be read
VIDEO_WIDTH, PAGE_WIDTH = 3840, 1920  # at most
BACKGROUND = (24, 24, 27)
HEAT = ((40, 90, 255), (255, 255, 255), (255, 60, 30))  # fewest computes, between, most


class Cell(NamedTuple):
    """One video of the grid, or only text if it has no frames."""

    label: str  # two lines, or more without frames
    frames: Iterable[np.ndarray] | None


class VideoGrid:
    """A grid of `count` cells, in pairs where there are enough, at most `limit` pixels wide."""

    def __init__(self, count: int, width: int, height: int, limit: int) -> None:
        self.columns = min(count, 2 * math.ceil(math.sqrt(count * height / width) / 2 + 0.25))
        scale = min(max(1, MIN_SIDE / width), limit / (self.columns * width))
        # Even sizes, as H.264 needs.
        self.cell = 2 * max(int(width * scale / 2), 1), 2 * max(int(height * scale / 2), 1)
        self.font_size = max(self.cell[0] // 36, 12)
        self.row_height = self.cell[1] + 4 * self.font_size
        self.size = self.columns * self.cell[0], math.ceil(count / self.columns) * self.row_height

    def frames(self, cells: Sequence[Cell]) -> Iterator[memoryview]:
        canvas, em = Image.new("RGB", self.size, BACKGROUND), self.font_size
        font = ImageFont.load_default(em)
        corners = []
        for number, cell in enumerate(cells):
            row, column = divmod(number, self.columns)
            left, top = column * self.cell[0], row * self.row_height
            label = Image.new("RGB", (self.cell[0], self.row_height), BACKGROUND)
            ImageDraw.Draw(label).text((em // 2, em), cell.label, "white", font)
            canvas.paste(label, (left, top))
            if cell.frames is not None:
                corners.append((left, top + 4 * em))
        videos = [cell.frames for cell in cells if cell.frames is not None]
        for frames in zip_longest(*videos):  # a shorter video holds its last frame
            for corner, frame in zip(corners, frames, strict=True):
                if frame is not None:
                    canvas.paste(ImageOps.pad(Image.fromarray(frame), self.cell), corner)
            yield memoryview(canvas.tobytes())


class Grids(NamedTuple):
    """One prompt's MP4s for the page."""

    videos: bytes
    tokens: bytes | None  # if any policy chose among tokens


def write_grids(shown: list[list[Video]], path: Path, scratch: Path) -> list[Grids]:
    """Write the prompts' grids one after another to `path`, and return smaller ones of each."""
    settings, grids = shown[0][0].job.settings, []

    def encode(cells: list[Cell]) -> bytes:
        small = VideoGrid(len(cells), settings.width, settings.height, PAGE_WIDTH)
        Mp4Writer(scratch / "page", *small.size, settings.fps, False).write_all(small.frames(cells))
        return (scratch / "page").read_bytes()

    # Each policy stands beside its rival, and the reference video beside the prompt.
    grid = VideoGrid(1 + len(shown[0]), settings.width, settings.height, VIDEO_WIDTH)
    small = VideoGrid(1 + len(shown[0]), settings.width, settings.height, PAGE_WIDTH)
    with Mp4Writer(path, *grid.size, settings.fps, settings.lossless) as whole:
        for videos in shown:
            with ExitStack() as stack:
                page = Mp4Writer(scratch / "page", *small.size, settings.fps, lossless=False)
                stack.enter_context(page)
                for frame in grid.frames(list(_cells(videos, stack))):
                    whole.write(frame)
                    picture = Image.frombytes("RGB", grid.size, frame.tobytes())
                    page.write(memoryview(picture.resize(small.size).tobytes()))
                page.finish()
                content, tokens = (scratch / "page").read_bytes(), list(_token_cells(videos, stack))
                grids.append(Grids(content, encode(tokens) if tokens else None))
        whole.finish()
    return grids


def _frames(video: Video, suffix: str, stack: ExitStack) -> Iterator[np.ndarray]:
    settings, frames = video.job.settings, stack.enter_context(closing(video.frames(suffix)))
    shape = (settings.height, settings.width, 3)
    return (np.frombuffer(frame, np.uint8).reshape(shape) for frame in frames)


def _cells(videos: list[Video], stack: ExitStack) -> Iterator[Cell]:
    job, figures = videos[0].job, {video.name: video.result()["figures"] for video in videos}
    yield Cell(f"seed {job.seed}\n\n{textwrap.fill(job.prompt, 38, max_lines=12)}", None)
    for video in videos:
        own, plain = figures[video.name], figures[video.row.reference]
        heading = file_name(video.name) if video.kind == "policy" else f"none, {own['steps']} steps"
        caption = f"{plain['pflops'] / own['pflops']:.2f}x fewer FLOPs, {own['psnr']:.1f} dB"
        label = f"{heading}\n{'the reference' if video.kind == 'reference' else caption}"
        yield Cell(label, _frames(video, ".mp4", stack))


def _token_cells(videos: list[Video], stack: ExitStack) -> Iterator[Cell]:
    for video in videos:
        if shares := (result := video.result()).get("token_range"):
            low, high = (share * (steps := result["figures"]["steps"]) for share in shares)
            label = f"{file_name(video.name)}\nblue {low:.3g} to red {high:.3g} of {steps} steps"
            yield Cell(label, _frames(video, ".tokens.mp4", stack))


def token_map(
    frames: np.ndarray, computed: np.ndarray
) -> tuple[tuple[float, float], Iterator[np.ndarray]] | None:
    """Return the range of `computed`, `[T, rows, columns]`, and its heat map over the frames.

    There is none if every step computed all of a chunk's tokens or none of them.
    """
    if (computed == computed[:, :1, :1]).all():
        return None
    sampled = computed[computed > 0]  # a given picture is never computed
    low, high = float(sampled.min()), float(sampled.max())
    levels = (low, (low + high) / 2, high + 1e-6)

    def draw(frame: np.ndarray, shares: np.ndarray) -> np.ndarray:
        channels = [np.interp(shares, levels, ramp) for ramp in zip(*HEAT, strict=True)]
        picture = Image.fromarray(frame).convert("L").convert("RGB")
        heat = Image.fromarray(np.stack(channels, -1).astype(np.uint8))
        heat = heat.resize(picture.size, Image.Resampling.NEAREST)
        return np.asarray(Image.blend(picture, heat, 0.45))

    return (low, high), map(draw, frames, computed)
