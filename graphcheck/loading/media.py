"""Decodes images and sound."""

from __future__ import annotations

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck.errors import InputError
from graphcheck.loading import data_files

# Pillow reads more, but hands some formats, such as PostScript, to programs that run what is in them.
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
IMAGE_SUFFIXES: tuple[str, ...] = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
)
IMAGE_SUFFIXES += (".ppm", ".pgm", ".pbm", ".pnm")
MODES = {1: "L", 3: "RGB"}  # Pillow's, by the number of channels


def read_image(path: Path, channels: int = 3) -> Any:
    """Return an upright Pillow image with 8 bits a channel, whatever the file's mode."""
    from PIL import Image, ImageOps

    data_files.check_file(path)
    with data_files.reading(path, "an image"), Image.open(path, formats=_IMAGE_FORMATS) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip and not scale
            image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
        return (image.convert("RGBA") if image.has_transparency_data else image).convert(
            MODES.get(channels, "RGB")
        )


def read_sound(path: Path, rate: int) -> np.ndarray:
    """Return a `.wav` file as one float32 channel, from -1 to 1, at this rate."""
    from scipy.io import wavfile

    data_files.check_file(path)
    # scipy warns of chunks that hold no sound, and of the wrong length that a recorder leaves in a header.
    with data_files.reading(path, "a PCM or float .wav file"), warnings.catch_warnings(action="ignore"):
        own_rate, stored = wavfile.read(path)
    if not stored.size or not own_rate:
        raise InputError(f"{path} holds no sound.", "save or copy it again.")
    sound = stored.astype(np.float32)
    if stored.dtype.kind != "f":
        half = 2 ** (8 * stored.itemsize - 1)
        sound = sound / half - (stored.dtype.kind == "u")
    sound = sound.reshape(len(sound), -1).mean(axis=1)
    if own_rate != rate:
        from scipy.signal import resample_poly  # it takes most of a second to import

        common = math.gcd(rate, own_rate)
        sound = resample_poly(sound, rate // common, own_rate // common)
    return sound.astype(np.float32)
