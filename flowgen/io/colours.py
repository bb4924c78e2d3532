"""Converts pictures and clips to the colours that the models know: sRGB, or BT.709 for video.

A file may describe its colours by an ICC profile, by the code points of ITU-T H.273 (CICP), or by
chromaticities and a gamma.
"""

import io
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

from flowgen.io.ffmpeg import ACCURATE, Result

Converter = Callable[[Image.Image], Image.Image]  # from a picture without alpha to RGB

BT709, UNKNOWN, BT2020 = 1, 2, 9
# The code points, by ffmpeg's names for them.
PRIMARIES = {"bt709": 1, "bt470m": 4, "bt470bg": 5, "smpte170m": 6, "smpte240m": 7, "film": 8}
PRIMARIES |= {"bt2020": 9, "smpte428": 10, "smpte431": 11, "smpte432": 12, "ebu3213": 22}
TRANSFERS = {"bt470bg": 5, "linear": 8, "log100": 9, "log316": 10, "iec61966-2-1": 13}
TRANSFERS |= {"smpte2084": 16, "arib-std-b67": 18}
SRGB_CURVE, HDR_CURVES = 13, (16, 18)
# Any transfer that is not listed is a variant of BT.709's, which screens show as they show sRGB.
OTHER_CURVES = set(TRANSFERS.values()) - {SRGB_CURVE}
# Converts HDR to SDR, where 203 nits is white (ITU-R BT.2408).
TONE_MAP = (
    "zscale=t=linear:npl=203,format=gbrpf32le|gbrapf32le,zscale=p=bt709,"
    "tonemap=mobius:param=0.7:desat=0,zscale=t=bt709"
)
# With these options ffmpeg logs the first frame's tags, and outputs a PNG with its ICC profile.
PROBE = (
    *("-frames:v", "1", "-vf", "showinfo,scale=2:2,format=rgb24"),
    *("-c:v", "png", "-f", "image2pipe"),
)

# The x and y of white, red, green and blue.
SRGB = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
ADOBE_RGB = (0.3127, 0.329, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
USUAL_GAMMA = 1 / 2.2
BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)


class ColourTags(NamedTuple):
    """A file's CICP code points, and its ICC profile if it has one."""

    primaries: int = UNKNOWN
    transfer: int = UNKNOWN
    has_matrix: bool = True  # whether it says how its YUV becomes RGB
    profile: bytes = b""

    @classmethod
    def probed(cls, result: Result) -> "ColourTags":
        """Read the tags from a run of ffmpeg with the options `PROBE`."""
        pattern = r"color_range:\S+ color_space:(\S+) color_primaries:(\S+) color_trc:(\S+)"
        found = (re.match(pattern, line) for line in result.logged("info"))
        if not (tags := next(filter(None, found), None)) or not result.output:
            return cls()
        with Image.open(io.BytesIO(result.output)) as frame:
            profile = frame.info.get("icc_profile") or b""
        codes = PRIMARIES.get(tags[2], UNKNOWN), TRANSFERS.get(tags[3], UNKNOWN)
        return cls(*codes, tags[1] != "unknown", profile)

    @property
    def filters(self) -> str | None:
        """Return the ffmpeg filters that apply the code points, or None if they change nothing.

        A profile comes before the code points, except in HDR, which a profile only approximates.
        """
        hdr, known = self.transfer in HDR_CURVES, self.primaries in PRIMARIES.values()
        primaries = self.primaries if known else BT2020 if hdr else BT709
        if hdr:
            tags = f"color_primaries={primaries}:color_trc={self.transfer}"
            return f"setparams={tags}{'' if self.has_matrix else ':colorspace=bt2020nc'},{TONE_MAP}"
        if self.profile or (primaries == BT709 and self.transfer not in OTHER_CURVES):
            return None
        source = self.transfer if self.transfer in TRANSFERS.values() else BT709
        target = SRGB_CURVE if source == SRGB_CURVE else BT709
        return (
            f"scale=flags={ACCURATE},format=gbrap16le,setparams=color_primaries={primaries}:"
            f"color_trc={source},zscale=p=bt709:t={target},format=gbrap16le"
        )


def from_profile(profile: bytes, mode: str) -> Converter | None:
    """Return the converter of an ICC profile. Like viewers, ignore a damaged or unfitting one."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        space = source.profile.xcolor_space.strip()
        if space == "RGB" or (space, mode) in (("CMYK", "CMYK"), ("GRAY", "L")):
            stored = "RGB" if space == "RGB" else mode
            transform = ImageCms.buildTransform(
                source, ImageCms.createProfile("sRGB"), stored, "RGB"
            )
            return lambda picture: transform.apply(picture.convert(stored))
    return None


def from_chromaticities(points: Sequence[float], gamma: float) -> Converter | None:
    """Return the converter for chromaticities like `SRGB` and an encoding gamma.

    Many programs tag plain sRGB with its chromaticities and a gamma of 2.2, so that is left alone.
    """
    if len(points) != len(SRGB) or min(points[1::2]) <= 0 or not 0.1 <= gamma <= 10:
        return None
    if np.allclose([*points, gamma], [*SRGB, USUAL_GAMMA], atol=0.005):
        return None
    try:
        matrix = np.linalg.solve(_to_cones(SRGB), _to_cones(points)).T.astype(np.float32)
    except np.linalg.LinAlgError:
        return None
    light = np.linspace(0, 1, 256, dtype=np.float32) ** (1 / gamma)

    def convert(picture: Image.Image) -> Image.Image:
        linear = (light[np.asarray(picture.convert("RGB"))] @ matrix).clip(0, 1)
        levels = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
        return Image.fromarray((255 * levels).round().astype(np.uint8))

    return convert


def _to_cones(points: Sequence[float]) -> np.ndarray:
    """Return the matrix from linear RGB to Bradford's cone responses, with white at 1."""
    x, y = np.reshape(points, (4, 2)).T
    cones = BRADFORD @ np.array([x / y, np.ones(4), (1 - x - y) / y])
    relative = cones[:, 1:] / cones[:, :1]
    return relative * np.linalg.solve(relative, np.ones(3))
