"""Reads a picture as a viewer shows it, and fits it to the video's frame."""

import math
import struct
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from flowgen.config.schema import GIGA
from flowgen.errors import FlowgenError, InputError, first_line, is_out_of_memory
from flowgen.io import colours
from flowgen.io.colours import ColourTags, Converter
from flowgen.io.ffmpeg import ACCURATE, run_ffmpeg

FORMATS = ("JPEG", "PNG", "HEIF", "AVIF", "WEBP", "TIFF", "GIF", "BMP", "PPM", "JPEG2000", "TGA")
MAX_PIXELS = 250_000_000  # phones reach 200 million
# No frame has over 4096 pixels a side. So a JPEG with more pixels than this is decoded at half its
# size, and ffmpeg converts a picture's colours, in floats, at no more than the second.
MAX_WHOLE_JPEG, MAX_CONVERTED = 64_000_000, 2**24
STRIP = 2**20  # pixels that are converted and resized at a time, so that no whole copy is made
# The decoders of these formats hold the picture about three times, and the others once.
COPYING_FORMATS = ("HEIF", "AVIF", "WEBP", "JPEG2000")
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Size = tuple[int, int]  # width and height
Box = tuple[int, int, int, int]  # left, top, right and bottom


class Picture:
    """Decoded pixels, with the orientation and the colour conversion that they still need."""

    def __init__(
        self, pixels: Image.Image, orientation: int = 1, converter: Converter | None = None
    ) -> None:
        self.pixels, self.orientation, self.converter = pixels, orientation, converter
        self.size = _turned(pixels.size, orientation)  # as displayed, before any reduction
        self.animated = False

    def fit(self, frame: Size) -> NDArray[np.uint8]:
        """Crop and resize it to sRGB `[H, W, 3]`, without stretching. Transparency becomes white.

        Pillow resizes across and then down, so doing the first in strips changes nothing.
        """
        left, top, right, bottom = centre_crop(_turned(self.pixels.size, self.orientation), frame)
        narrow, rows = Image.new("RGB", (frame[0], bottom - top)), STRIP // (right - left) + 1
        for row in range(top, bottom, rows):
            strip = self._opaque(self._upright((left, row, right, min(row + rows, bottom))))
            resized = strip.resize((frame[0], strip.height), Image.Resampling.BICUBIC)
            narrow.paste(resized, (0, row - top))
        return np.array(narrow.resize(frame, Image.Resampling.BICUBIC))

    def _upright(self, box: Box) -> Image.Image:
        """Return a part of the picture as it is displayed."""
        (left, top, right, bottom), orientation = box, self.orientation
        width, height = _turned(self.pixels.size, orientation)
        if orientation in (2, 3, 6, 7):
            left, right = width - right, width - left
        if orientation in (3, 4, 7, 8):
            top, bottom = height - bottom, height - top
        stored = (top, left, bottom, right) if orientation > 4 else (left, top, right, bottom)
        part = self.pixels.crop(stored)
        return part.transpose(EXIF_TRANSPOSES[orientation]) if orientation > 1 else part

    def _opaque(self, part: Image.Image) -> Image.Image:
        if part.mode.startswith(("I", "F")):  # Pillow would clip deep greys, not scale them
            white = 1 if part.mode == "F" else 65535
            levels = (np.asarray(part) / white).clip(0, 1) * 255
            part = Image.fromarray(levels.round().astype(np.uint8))
        alpha = None
        if part.has_transparency_data:
            alpha = (part := part.convert("RGBA")).getchannel("A")
        part = self.converter(part) if self.converter else part.convert("RGB")
        if alpha is None:
            return part
        part.putalpha(alpha)
        return Image.alpha_composite(Image.new("RGBA", part.size, "white"), part).convert("RGB")


def centre_crop(size: Size, frame: Size) -> Box:
    """Return the largest centred box with the frame's aspect ratio."""
    scale = min(size[0] / frame[0], size[1] / frame[1])
    width, height = (max(1, round(side * scale)) for side in frame)
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return left, top, left + width, top + height


def read_picture(path: Path, option: str, memory: float = math.inf) -> Picture:
    """Decode a picture, or an animation's first frame, in at most `memory` bytes."""
    from pillow_heif import register_heif_opener

    register_heif_opener()
    if Image.MAX_IMAGE_PIXELS:  # Pillow warns at its limit, and refuses at twice that
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as stream,
            Image.open(stream, formats=FORMATS) as file,
        ):
            whole = file.size
            if (needed := _reduce(file)) > memory:
                raise InputError(
                    f"{option} {path} has {math.prod(whole):,} pixels, and decoding it takes "
                    f"{needed / GIGA:.2g} GB of the {memory / GIGA:.3g} GB that this run may use. "
                    "Scale it down."
                )
            return _decode(file, path, whole)
    except FlowgenError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(
            f"{option} {path} is not a picture that flowgen reads. Save it as JPEG, PNG, HEIC, "
            "AVIF, WebP or TIFF; for a clip, use --video."
        ) from error
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{option} {path} has over {MAX_PIXELS:,} pixels. Scale it down."
        ) from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        if is_out_of_memory(error) or "memory" in str(error).lower():
            raise MemoryError from error
        raise InputError(
            f"{option} {path} is damaged ({first_line(error)}). Export it again as PNG or JPEG."
        ) from error


def _reduce(file: Image.Image) -> int:
    """Have a huge JPEG decoded at half its size, and return the bytes that decoding will take."""
    pixels = math.prod(file.size)
    if pixels > MAX_WHOLE_JPEG:
        file.draft(None, (file.width // 2, file.height // 2))  # other formats ignore it
    # A progressive JPEG's decoder holds two bytes for each coefficient, whatever the size asked.
    coefficients = 2 * len(file.getbands()) * pixels * bool(file.info.get("progressive"))
    return coefficients + 4 * math.prod(file.size) * (3 if file.format in COPYING_FORMATS else 1)


def _decode(file: Image.Image, path: Path, whole: Size) -> Picture:
    animated = getattr(file, "is_animated", False) and file.format in ("GIF", "PNG", "WEBP", "AVIF")
    reduced = file.size != whole
    file.load()
    orientation, adobe = 1, False
    with suppress(KeyError, SyntaxError, struct.error):  # absent or unreadable tags
        exif = file.getexif()
        if (stored := exif.get(ExifTags.Base.Orientation)) in EXIF_TRANSPOSES:
            orientation = int(stored)
        # This is how a camera marks Adobe RGB, without a profile.
        adobe = exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"
    picture, tags = Picture(file, orientation), _code_points(file, path)
    size = _turned(whole, orientation) if reduced else picture.size
    if tags and tags.filters:
        picture = Picture(_converted_by_ffmpeg(picture, path, tags.filters))
    elif profile := file.info.get("icc_profile"):
        mode = "L" if Image.getmodebase(file.mode) == "L" else file.mode
        picture.converter = colours.from_profile(profile, mode)
    elif not tags and "srgb" not in file.info:
        points = file.info.get("chromaticity", colours.ADOBE_RGB if adobe else colours.SRGB)
        gamma = file.info.get("gamma", colours.USUAL_GAMMA)
        picture.converter = colours.from_chromaticities(points, gamma)
    picture.size, picture.animated = size, animated
    return picture


def _code_points(file: Image.Image, path: Path) -> ColourTags | None:
    """Return a picture's CICP tags, if it has any. Pillow reads neither AVIF's nor PNG's."""
    profile = file.info.get("icc_profile") or b""
    if nclx := file.info.get("nclx_profile"):
        return ColourTags(nclx["color_primaries"], nclx["transfer_characteristics"], True, profile)
    if file.format == "AVIF":
        probe = run_ffmpeg("-i", f"file:{path}", "-map", "0:v:0", *colours.PROBE)
        return ColourTags.probed(probe)._replace(has_matrix=True, profile=profile)
    if file.format == "PNG":
        with path.open("rb") as stream:
            stream.seek(8)
            chunks = PngImagePlugin.ChunkStream(stream)
            while (chunk := chunks.read())[0] != b"IDAT":
                if chunk[0] == b"cICP":  # in a PNG, they come before a profile
                    primaries, transfer = stream.read(2)
                    return ColourTags(primaries, transfer)
                stream.seek(chunk[1] + chunk[2] + 4)  # past its data and checksum
    return None


def _converted_by_ffmpeg(picture: Picture, path: Path, filters: str) -> Image.Image:
    """Decode a picture again, upright and in 16 bits since HDR needs over 8, and convert it.

    This takes two runs, because ffmpeg takes no filters for a picture that it joins from tiles.
    """
    scale = min(math.sqrt(MAX_CONVERTED / math.prod(picture.size)), 1)
    width, height = (math.ceil(side * scale) for side in picture.size)
    deep = ("-s", f"{width}x{height}", "-pix_fmt", "rgb48le", "-f", "rawvideo")
    flags = ("-sws_flags", f"bicubic+{ACCURATE}")
    result = run_ffmpeg("-i", f"file:{path}", "-frames:v", "1", *flags, *deep)
    if not result.failure:
        options = ("-vf", f"format=gbrp16le,{filters},format=gbrp", "-pix_fmt", "rgb24")
        result = run_ffmpeg(*deep, "-i", "-", *options, "-f", "rawvideo", data=result.output)
    if result.failure:
        raise ValueError(result.failure)
    converted = Image.frombytes("RGB", (width, height), result.output)
    if picture.pixels.has_transparency_data:
        alpha = picture.pixels.convert("RGBA").getchannel("A")
        if turn := EXIF_TRANSPOSES.get(picture.orientation):
            alpha = alpha.transpose(turn)
        converted.putalpha(alpha.resize(converted.size))
    return converted


def _turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation > 4 else size
