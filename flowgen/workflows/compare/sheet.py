"""Several videos as one, side by side under their labels."""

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
    label: str  # two lines, or more without frames
    frames: Iterable[np.ndarray] | None


class Sheet:
    """The layout of `count` cells, in pairs where there are enough, at most `limit` pixels wide."""

    def __init__(self, count: int, width: int, height: int, limit: int) -> None:
        self.columns = min(count, 2 * math.ceil(math.sqrt(count * height / width) / 2 + 0.25))
        scale = min(max(1, MIN_SIDE / width), limit / (self.columns * width))
        # Even sizes, as H.264 needs.
        self.cell = 2 * max(int(width * scale / 2), 1), 2 * max(int(height * scale / 2), 1)
        self.text = max(self.cell[0] // 36, 12)
        self.pitch = self.cell[1] + 4 * self.text
        self.size = self.columns * self.cell[0], math.ceil(count / self.columns) * self.pitch

    def frames(self, cells: Sequence[Cell]) -> Iterator[memoryview]:
        canvas, font = Image.new("RGB", self.size, BACKGROUND), ImageFont.load_default(self.text)
        corners = []
        for number, cell in enumerate(cells):
            row, column = divmod(number, self.columns)
            left, top = column * self.cell[0], row * self.pitch
            label = Image.new("RGB", (self.cell[0], self.pitch), BACKGROUND)
            ImageDraw.Draw(label).text((self.text // 2, self.text), cell.label, "white", font)
            canvas.paste(label, (left, top))
            if cell.frames is not None:
                corners.append((left, top + 4 * self.text))
        videos = [cell.frames for cell in cells if cell.frames is not None]
        for frames in zip(*videos, strict=True):
            for corner, frame in zip(corners, frames, strict=True):
                canvas.paste(Image.fromarray(frame).resize(self.cell), corner)
            yield memoryview(canvas.tobytes())


def prompt_cell(prompt: str, seed: int) -> Cell:
    return Cell(f"seed {seed}\n\n{textwrap.fill(prompt, 38, max_lines=12)}", None)


def token_cell(name: str, frames: np.ndarray, computed: np.ndarray, steps: int) -> Cell:
    """Each token's computes as a colour over the grey frame. `computed` is `[T, rows, columns]`."""
    sampled = computed[computed > 0]  # a given picture is never computed
    low, high = (float(sampled.min()), float(sampled.max())) if sampled.size else (0, 0)
    levels = (low, (low + high) / 2, high + 1e-6)

    def draw(frame: np.ndarray, shares: np.ndarray) -> np.ndarray:
        colours = np.stack(
            [np.interp(shares, levels, ramp) for ramp in zip(*HEAT, strict=True)], -1
        )
        picture = Image.fromarray(frame).convert("L").convert("RGB")
        heat = Image.fromarray(colours.astype(np.uint8)).resize(
            picture.size, Image.Resampling.NEAREST
        )
        return np.asarray(Image.blend(picture, heat, 0.45))

    label = f"{name}\nblue {low * steps:.3g} to red {high * steps:.3g} of {steps} steps"
    return Cell(label, map(draw, frames, computed))
