"""Lays out several videos as one labelled grid."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

MIN_SIDE = 256  # of a cell, so that its label can be read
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
        for frames in zip(*videos, strict=True):
            for corner, frame in zip(corners, frames, strict=True):
                canvas.paste(Image.fromarray(frame).resize(self.cell), corner)
            yield memoryview(canvas.tobytes())


def prompt_cell(prompt: str, seed: int) -> Cell:
    return Cell(f"seed {seed}\n\n{textwrap.fill(prompt, 38, max_lines=12)}", None)


def token_cell(name: str, frames: np.ndarray, computed: np.ndarray, steps: int) -> Cell:
    """Return a heat map of `computed`, `[T, rows, columns]`, over the greyed frames."""
    sampled = computed[computed > 0]  # a given picture is never computed
    low, high = (float(sampled.min()), float(sampled.max())) if sampled.size else (0, 0)
    levels = (low, (low + high) / 2, high + 1e-6)

    def draw(frame: np.ndarray, shares: np.ndarray) -> np.ndarray:
        channels = [np.interp(shares, levels, ramp) for ramp in zip(*HEAT, strict=True)]
        picture = Image.fromarray(frame).convert("L").convert("RGB")
        heat = Image.fromarray(np.stack(channels, -1).astype(np.uint8))
        heat = heat.resize(picture.size, Image.Resampling.NEAREST)
        return np.asarray(Image.blend(picture, heat, 0.45))

    label = f"{name}\nblue {low * steps:.3g} to red {high * steps:.3g} of {steps} steps"
    return Cell(label, map(draw, frames, computed))
