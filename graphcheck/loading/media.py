"""Decodes images and sound."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck.errors import InputError
from graphcheck.loading import data_files, shades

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
# libsndfile reads these.
SOUND_SUFFIXES: tuple[str, ...] = (".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".sph")
SOUND_SUFFIXES += (".aif", ".aiff", ".aifc", ".au", ".caf", ".w64", ".rf64")
UNREAD_SOUND_SUFFIXES = (".m4a", ".aac", ".wma", ".amr")
MODES = {1: "L", 3: "RGB"}  # Pillow's, by the number of channels

_SAMPLE_FORMAT = 339  # a tag of TIFF
_UNSIGNED, _SIGNED = 1, 2  # its sample formats
# Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
_FOR_LOW_BYTES = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in (("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L"))
}
_GREY_WITH_ALPHA = "LA;16B"  # PNG's, which has no such twin; its four bytes are read as they lie

Note = Callable[[str], None]


def read_image(path: Path, channels: int = 3, note: Note = lambda _: None) -> Any:
    """Return an upright, opaque Pillow image with 8 bits a channel, which shows what the file holds.

    Args:
        path: The file. Of several frames, the first that is not blank is taken.
        channels: 1 for grey, and any other number for RGB.
        note: Hears of each choice that was made for the user.
    """
    from PIL import Image

    data_files.check_file(path)
    with data_files.reading(path, "an image of a kind that Pillow reads"):
        pixels = _frame(path, 0, note)
        if shades.is_blank(pixels):
            with _opened(path, 0) as image:
                later = range(1, getattr(image, "n_frames", 1))
            for number in later:
                if not shades.is_blank(other := _frame(path, number, note)):
                    note("Of an image whose first frame is blank, the first with content was taken.")
                    pixels = other
                    break
    colour = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).convert("RGB")
    if channels != 1:
        return colour
    grey = colour.convert("L")
    if shades.is_blank(np.asarray(grey)[..., None]):  # its colours may differ, and be equally bright
        return max((grey, *colour.split()), key=lambda band: np.ptp(np.asarray(band)))
    return grey


def _frame(path: Path, number: int, note: Note) -> np.ndarray:
    """Return a frame as opaque bytes, `[height, width, 1 or 3]`."""
    values, alpha = _stored_values(path, number)
    if values.dtype.kind == "f" and not (known := np.isfinite(values).all(axis=-1)).all():
        note("Pixels that are NaN or infinite count as transparent.")
        values = np.where(known[..., None], values, values[known].min() if known.any() else 0)
        alpha = known
    if values.dtype != np.uint8:
        values, how = shades.as_bytes(values)
        note(f"Images of more than 8 bits, or with signs, were scaled to 0..255 {how}.")
    if alpha is not None and alpha.min() != alpha.max():  # an even alpha draws nothing, and may hide all
        values, ground = shades.on_a_ground(values, alpha)
        note(f"Transparent images were laid on {ground}.")
    return values


def _stored_values(path: Path, number: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a frame's values with all their bits, `[height, width, 1 or 3]`, and its alpha if it has any."""
    with _opened(path, number) as image:
        raw_modes = {_raw_mode(tile) for tile in image.tile}
        clear = image.info.get("transparency")  # the one value that stands for "transparent"
        if raw_modes == {_GREY_WITH_ALPHA}:
            values = _decoded_as(image, "RGBA").view(">u2")
        elif len(raw_modes) == 1 and (raw_mode := raw_modes.pop()) in _FOR_LOW_BYTES:
            with _opened(path, number) as again:
                low = _decoded_as(again, _FOR_LOW_BYTES[raw_mode])
            values = _upright(image).astype(np.uint16) << 8 | low
        elif image.mode.startswith(("I", "F")) or _sample_format(image) == _SIGNED:
            values = _with_true_sign(_upright(image), image)[..., None]
        else:
            values, clear = _upright(image, "RGBA" if image.has_transparency_data else "RGB"), None
    if values.shape[-1] in (2, 4):
        return values[..., :-1], values[..., -1]
    return values, None if clear is None else (values != clear).any(axis=-1)


@contextlib.contextmanager
def _opened(path: Path, frame: int) -> Iterator[Any]:
    from PIL import Image

    with Image.open(path, formats=_IMAGE_FORMATS) as opened:
        image: Any = opened
        if frame:
            image.seek(frame)
        if [(tile[0], tile[3]) for tile in image.tile] == [("ppm", ("RGB", 0xFFFF))]:
            # PNM's own decoder rounds to 8 bits. The pixels lie as a PNG's do.
            image.tile = [_retold(image.tile[0], "raw", "RGB;16B")]
        yield image


def _upright(image: Any, mode: str | None = None) -> np.ndarray:
    from PIL import ImageOps

    turned = ImageOps.exif_transpose(image)
    if turned.mode == "La":  # Pillow converts premultiplied grey to nothing else
        turned = turned.convert("LA")
    return np.asarray(turned.convert(mode) if mode else turned)


def _raw_mode(tile: Any) -> Any:
    """Return how Pillow will unpack the bytes of a tile: `(decoder, box, offset, arguments)`."""
    return tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3]


def _decoded_as(image: Any, raw_mode: str) -> np.ndarray:
    tiles = []
    for tile in image.tile:
        arguments = (raw_mode, *tile[3][1:]) if isinstance(tile[3], tuple) else raw_mode
        tiles.append(_retold(tile, tile[0], arguments))
    image.tile = tiles
    return _upright(image)


def _retold(tile: Any, decoder: str, arguments: Any) -> Any:
    fields = (decoder, tile[1], tile[2], arguments)
    return fields if type(tile) is tuple else type(tile)(*fields)  # a named tuple from Pillow 11 on


def _sample_format(image: Any) -> int | None:
    return image.tag_v2.get(_SAMPLE_FORMAT, (_UNSIGNED,))[0] if image.format == "TIFF" else None


def _with_true_sign(values: np.ndarray, image: Any) -> np.ndarray:
    """Pillow takes all of a TIFF's 32-bit integers for signed, and all of its bytes for unsigned."""
    if _sample_format(image) == _SIGNED and values.dtype == np.uint8:
        return values.view(np.int8)
    if _sample_format(image) == _UNSIGNED and values.dtype == np.int32:
        return values.view(np.uint32)
    return values


def read_sound(path: Path, rate: int) -> np.ndarray:
    """Return a sound file as one float32 channel, from -1 to 1, at this rate."""
    import soundfile

    data_files.check_file(path)
    if path.suffix.lower() in UNREAD_SOUND_SUFFIXES:
        raise InputError(f"{path} is a kind of sound that is not read; convert it to WAV or FLAC.")
    with data_files.reading(path, "WAV, FLAC, MP3, Ogg or another sound that libsndfile reads"):
        try:
            channels, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            # Its own words can mislead: of a damaged MP3, it says that the file does not exist.
            raise ValueError("no sound could be decoded") from error
    if not channels.size:
        raise InputError(f"{path} holds no sound.", "save or copy it again.")
    sound = channels.mean(axis=1)
    if own_rate != rate:
        from scipy.signal import resample_poly  # it takes most of a second to import

        common = math.gcd(rate, own_rate)
        sound = resample_poly(sound, rate // common, own_rate // common)
    return sound.astype(np.float32)
