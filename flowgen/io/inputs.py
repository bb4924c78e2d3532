"""Opens and decodes the pictures and the clip that a video starts from or ends on."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from flowgen.config.schema import INPUT_KEYS, Settings
from flowgen.config.validation import flag
from flowgen.errors import InputError
from flowgen.paths import expand

if TYPE_CHECKING:
    from numpy import ndarray
    from PIL.Image import Image

    from flowgen.io.clips import Clip

MAX_SILENT_CROP = 0.05  # a crop of more than this share gets a warning


class InputFrames(NamedTuple):
    """The conditioning frames, each as uint8 `[T, H, W, 3]` at the video's size and frame rate."""

    image: "ndarray | None" = None
    end_image: "ndarray | None" = None
    video: "ndarray | None" = None  # its last `settings.clip_frames` frames


NO_INPUTS = InputFrames()


class Inputs:
    """The opened input files that `options` names. Without any, no decoder is imported."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        named = {name: options[name] for name in INPUT_KEYS if options.get(name) is not None}
        if {"image", "video"} <= named.keys():
            raise InputError("--image and --video both give the start. Use one of them.")
        self.paths = {name: _existing(expand(path), flag(name)) for name, path in named.items()}
        self.pictures: dict[str, Image] = {}
        self.clip: Clip | None = None
        for name, path in self.paths.items():
            from flowgen.io import clips, pictures

            if name == "video":
                self.clip = clips.Clip(path)
            else:
                self.pictures[name] = pictures.read_picture(path, flag(name))

    @property
    def sizes(self) -> dict[str, tuple[int, int]]:
        """Return each input's displayed width and height, with the starting input first."""
        sizes = {"video": self.clip.size} if self.clip else {}
        return sizes | {name: picture.size for name, picture in self.pictures.items()}

    def clip_length(self, fps: float) -> int | None:
        return len(self.clip.frame_indices(fps)) if self.clip else None

    def read(self, settings: Settings) -> tuple[InputFrames, dict[str, Any], list[str]]:
        """Return the conditioning frames, their description for the report, and crop warnings."""
        described: dict[str, Any] = dict.fromkeys(INPUT_KEYS)
        if not self.paths:
            return InputFrames(), described, []
        import numpy as np

        from flowgen.io.pictures import centre_crop, fit

        frame, warnings = (settings.width, settings.height), []
        for name, (width, height) in self.sizes.items():
            left, top, right, bottom = box = centre_crop((width, height), frame)
            path = str(self.paths[name])
            described[name] = {"path": path, "width": width, "height": height, "crop": list(box)}
            if (lost := 1 - (right - left) * (bottom - top) / (width * height)) > MAX_SILENT_CROP:
                warnings.append(
                    f"{flag(name)} is {width}x{height}, and {lost:.0%} of it is cropped to fill "
                    f"{frame[0]}x{frame[1]}. A --width and --height in its proportions keep it all."
                )
        pixels = {name: fit(picture, frame)[None] for name, picture in self.pictures.items()}
        if self.clip:
            picks = self.clip.frame_indices(settings.fps)[-settings.clip_frames :]
            pixels["video"] = np.stack(list(self.clip.frames(picks, frame)))
            described["video"] |= {
                "frames": len(self.clip.times),
                "frames_used": picks,
                "seconds_used": [self.clip.times[picks[0]], self.clip.times[picks[-1]]],
            }
        return InputFrames(**pixels), described, warnings

    def kept_frames(self, settings: Settings) -> Iterator[memoryview]:
        """Yield the clip's frames that `--keep-clip` puts in front of the new ones."""
        if self.clip and settings.keep_clip:
            picks = self.clip.frame_indices(settings.fps)
            for frame in self.clip.frames(picks, (settings.width, settings.height)):
                yield frame.data


def _existing(path: Path, option: str) -> Path:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{option} {path} {problem}. Give the path of a file on this machine.")
    if not os.access(path, os.R_OK):
        raise InputError(f"{option} {path} may not be read. Change its permissions.")
    return path.absolute()
