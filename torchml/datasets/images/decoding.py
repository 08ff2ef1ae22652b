"""Decode an image file to the 8-bit sRGB pixels that a viewer shows."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

# HEIC is listed so that, without a Pillow plugin, such files raise an error and are not skipped.
_FORMATS = "jpg jpeg jpe jfif png bmp gif tif tiff webp avif heic heif ppm pgm pbm jp2"
IMAGE_SUFFIXES = tuple(f".{name}" for name in _FORMATS.split())
# The formats that are checked for more than 8 bits per channel.
_HIGH_DEPTH_SUFFIXES = ".png", ".tif", ".tiff", ".pgm", ".jp2"

# A larger image is rejected, since decoding it could exhaust the memory.
_MAX_PIXELS = 250_000_000
# White levels are estimated from this many files, ignoring this many extreme pixels in each.
_FILE_SUBSET_SIZE, _OUTLIER_COUNT = 256, 16
# Filtering undershoots zero slightly. Signed data has a minimum below this times its maximum.
_MAX_UNDERSHOOT = -0.1
_METADATA_ERRORS = SyntaxError, TypeError, ValueError, struct.error
_SIZE_ERRORS = Image.DecompressionBombError, Image.DecompressionBombWarning
_DECODING_ERRORS = OSError, RuntimeError, *_METADATA_ERRORS, *_SIZE_ERRORS
_PIXEL_LIMIT_LOCK = Lock()

# The value that maps to white, or for signed data the values that map to black and to white.
WhiteLevel = float | tuple[float, float]
# One level for images of 16-bit or 32-bit integers, and one for floating-point images.
WhiteLevels = tuple[WhiteLevel, WhiteLevel]


def read_image(
    path: Path, white: WhiteLevels | None = None, min_side: int = 2048, apply_icc: bool = True
) -> Image.Image:
    """Decode a file with `convert_to_rgb`.

    Args:
        path: The image file.
        white, apply_icc: As in `Preprocessing`.
        min_side: The image is downscaled by the largest integer factor that leaves both of its
            sides at least this long.

    Raises:
        OSError: The file cannot be decoded. The message names it.
    """
    try:
        with _open_image(path) as source:
            source.draft(None, (min_side, min_side))  # A JPEG is never held at its full size.
            image = convert_to_rgb(source, white, apply_icc)
    except _DECODING_ERRORS as error:
        raise OSError(f"{path} cannot be read as an image ({error}). Fix or remove it") from None
    return image.reduce(factor) if (factor := min(image.size) // min_side) > 1 else image


def convert_to_rgb(image: Image.Image, white: WhiteLevels | None, apply_icc: bool) -> Image.Image:
    """Return `image` in 8-bit sRGB, rotated by its EXIF orientation and composited on white.

    Args:
        image: An image of any mode, which is not modified.
        white, apply_icc: As in `Preprocessing`.

    Returns:
        An image to which a second call does nothing. It may be `image` itself.
    """
    source, levels = image, white or (65535, 1)
    # For 16-bit color at its full range, the high bytes that Pillow decodes are sufficient.
    scales_color = apply_icc and levels[0] != 65535
    if image.mode.startswith(("I", "F")) or (scales_color and _is_16_bit_color(image)):
        image = _scale_to_8_bits(_decode_high_depth(image), levels[image.mode == "F"])
    image.load()
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("L", "LA") else "RGB"
    profile = apply_icc and source.info.get("icc_profile")
    if isinstance(profile, bytes) and (transform := _build_srgb_transform(profile, mode)):
        image = transform.apply(image.convert("RGBA" if alpha else mode).convert(mode))
    if alpha:
        foreground = image.convert("RGBA")
        foreground.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), foreground)
    orientation = 1
    with suppress(*_METADATA_ERRORS):  # Viewers ignore a corrupt EXIF block too.
        orientation = source.getexif().get(ExifTags.Base.Orientation, 1)
    if image is source and image.mode == "RGB" and orientation == 1:
        return image
    # `exif_transpose` serializes every tag, and fails on a mistyped one, so it gets only this one.
    image = image.convert("RGB")
    image.info.clear()
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def estimate_white_levels(paths: Sequence[Path]) -> WhiteLevels | None:
    """Return white levels that cover the files at `paths`, or None if all have 8-bit pixels.

    A file rarely declares that it uses only 12 of its 16 bits, and would be decoded almost black.
    """
    paths = [path for path in paths if path.suffix.lower() in _HIGH_DEPTH_SUFFIXES]
    integers, floats = list[float](), list[float]()
    for path in paths[:: len(paths) // _FILE_SUBSET_SIZE + 1]:
        # An unreadable file raises an error later, when it is loaded.
        with suppress(*_DECODING_ERRORS), _open_image(path) as image:
            if image.mode.startswith(("I", "F")) or _is_16_bit_color(image):
                pixels = np.atleast_3d(_decode_high_depth(image))
                pixels = pixels[..., : 3 if pixels.shape[2] > 2 else 1]  # Without alpha.
                if len(values := pixels[np.isfinite(pixels)]):
                    rank = min(_OUTLIER_COUNT, (len(values) - 1) // 2)
                    extremes = np.partition(values, ranks := [rank, -1 - rank])[ranks]
                    (floats if image.mode == "F" else integers).extend(extremes.tolist())
    levels = _select_level(integers or [65535], False), _select_level(floats or [1], True)
    return levels if integers or floats else None


def _select_level(values: list[float], is_float: bool) -> WhiteLevel:
    low, high = float(min(values)), float(max(values))
    if low < min(_MAX_UNDERSHOOT * high, 0, high):
        return low, high
    # The maximum values of 8-bit, 12-bit and 16-bit pixels.
    level = next((n for n in (255, 4095, 65535) if high <= n), high)
    level = 1 if is_float and high <= 2 else level  # Filtered floats overshoot 1 slightly.
    # Floats have no bit depth, so they may be on any other scale.
    return high if is_float and 0 < high < level / 16 else level


def _is_16_bit_color(image: Any) -> bool:
    """Return whether `image` is a file, not yet loaded, that Pillow would truncate to 8 bits."""
    if image.mode not in ("RGB", "RGBA") or not getattr(image, "tile", None):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2[ExifTags.Base.BitsPerSample]
    return image.format == "PNG" and ";16" in image.tile[0].args


def _decode_high_depth(image: Any) -> np.ndarray:
    """Return pixels of shape (height, width), or (height, width, channels) with alpha last."""
    if not _is_16_bit_color(image):
        return np.asarray(image, dtype=np.float32)
    import imagecodecs  # Slow to import, and only needed here.

    image.fp.seek(0)
    if image.format == "PNG":
        return imagecodecs.png_decode(image.fp.read())
    pixels = imagecodecs.tiff_decode(image.fp.read())
    is_planar = image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2
    return (np.moveaxis(pixels, 0, -1) if is_planar else pixels)[..., : len(image.mode)]


def _scale_to_8_bits(pixels: np.ndarray, level: WhiteLevel) -> Image.Image:
    black, white = level if isinstance(level, Sequence) else (0, level)
    scaled = np.nan_to_num(pixels.astype(np.float32), nan=black).clip(black, white) - black
    scaled *= 255 / (white - black)
    if pixels.shape[2:] in ((2,), (4,)):
        scaled[..., -1] = pixels[..., -1] / 257  # Alpha is full-range: 65535 / 255 = 257.
    return Image.fromarray(scaled.round().astype(np.uint8))


@lru_cache(maxsize=64)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if the ICC `profile` is invalid for `mode`, or equals sRGB up to rounding."""
    srgb = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # A 64 × 64 test image of all the colors with 16 levels per channel, from 0 to 15 × 17 = 255.
    grid = np.indices((16, 16, 16), np.uint8).reshape(3, 64, 64).transpose(1, 2, 0) * 17
    probe = Image.fromarray(grid).convert(mode)
    errors = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(errors).max() > 2 else None


def _open_image(path: Path) -> Image.Image:
    # Pillow's limit is below a phone's largest photos, and can only be set for the whole process.
    with _PIXEL_LIMIT_LOCK:
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, _MAX_PIXELS
        try:
            image = Image.open(path)
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit
    if image.width * image.height > _MAX_PIXELS:
        image.close()
        raise ValueError(f"it has over {_MAX_PIXELS // 10**6} megapixels")
    return image
