"""Reads a picture as a viewer shows it, and fits it to the video's frame."""

import io
import struct
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from flowgen.errors import InputError

FORMATS = ("JPEG", "PNG", "HEIF", "AVIF", "WEBP", "TIFF", "GIF", "BMP", "PPM")
MAX_PIXELS = 250_000_000  # phones reach 200 million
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


def read_picture(path: Path, option: str) -> Image.Image:
    """Return the picture upright in sRGB, with any alpha. An animation gives its first frame."""
    from pillow_heif import register_heif_opener

    register_heif_opener()
    if Image.MAX_IMAGE_PIXELS:  # Pillow warns at its limit, and refuses at twice that
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as file:
            return _to_srgb(_upright(file))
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
        raise InputError(
            f"{option} {path} is damaged ({str(error).strip()}). Export it again as PNG or JPEG."
        ) from error


def _upright(picture: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. Pillow's `exif_transpose` rewrites all tags and can fail."""
    picture.load()
    with suppress(KeyError, SyntaxError, struct.error):  # no orientation, or unreadable tags
        return picture.transpose(EXIF_TRANSPOSES[picture.getexif()[ExifTags.Base.Orientation]])
    return picture


def _to_srgb(picture: Image.Image) -> Image.Image:
    profile = picture.info.get("icc_profile") or b""
    if picture.mode.startswith(("I", "F")):  # Pillow would clip deep greys, not scale them
        white = 1 if picture.mode == "F" else 65535
        levels = (np.asarray(picture) / white).clip(0, 1) * 255
        picture = Image.fromarray(levels.round().astype(np.uint8))
    mode = "RGBA" if picture.has_transparency_data else "RGB"
    # Convert from an ICC profile such as Display P3. Like viewers, ignore an absent or damaged one.
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        space = source.profile.xcolor_space.strip()
        if space == "RGB" or space == picture.mode == "CMYK":
            stored = picture if space == "CMYK" else picture.convert(mode)
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(stored, source, srgb, outputMode=mode) or picture
    return picture.convert(mode)


def centre_crop(size: Size, frame: Size) -> tuple[int, int, int, int]:
    """Return the largest centred box with the frame's aspect ratio: left, top, right, bottom."""
    scale = min(size[0] / frame[0], size[1] / frame[1])
    width, height = (max(1, round(side * scale)) for side in frame)
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return left, top, left + width, top + height


def fit(picture: Image.Image, frame: Size) -> NDArray[np.uint8]:
    """Crop and resize a picture to `[H, W, 3]`, never stretching it. Transparency becomes white."""
    picture = picture.crop(centre_crop(picture.size, frame))
    if picture.mode == "RGBA":
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    return np.array(picture.convert("RGB").resize(frame, Image.Resampling.BICUBIC))
