"""A picture with content never becomes a blank sample, whatever its depth, range or transparency."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import graphcheck
from graphcheck.errors import InputError
from graphcheck.loading import media, models
from graphcheck.options import Options

GREY = np.random.default_rng(0).permutation(256).reshape(16, 16).astype(np.uint8)  # every shade once
COLOUR = np.stack([GREY, GREY.T, GREY[::-1]], axis=-1)
UNIT, INK = GREY / 255, GREY >= 200
DARK_ON_WHITE, LIGHT_ON_BLACK = np.where(INK, 0, 255), np.where(INK, 255, 0)


def deep(picture, bits):
    return np.rint(picture / 255 * (2**bits - 1)).astype(np.uint16)


def by_pillow(values, **options):
    return lambda path: Image.fromarray(values).save(path, **options)


def png16(values, clear=()):
    """Pillow writes 16 bits only for plain grey."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    if clear:
        chunks.insert(1, b"tRNS" + np.array(clear, ">u2").tobytes())
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return lambda path: path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def tiff(values, order="<", deflate=False):
    """A TIFF of one strip, in any dtype."""
    height, width, channels = np.atleast_3d(values).shape
    strip = values.astype(values.dtype.newbyteorder(order)).tobytes()
    strip = zlib.compress(strip) if deflate else strip
    strip += b"\0" * (len(strip) % 2)
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflate else 1}
    tags |= {262: 1 if channels == 1 else 2, 273: 8, 277: channels, 278: height, 279: len(strip)}
    tags[339] = "uif".index(values.dtype.kind) + 1
    table = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return lambda path: path.write_bytes(
        head + strip + struct.pack(f"{order}H", len(tags)) + table + bytes(4)
    )


def pnm(magic, values):
    return lambda path: path.write_bytes(magic + b" 16 16 65535\n" + values.astype(">u2").tobytes())


def ink(shade, channels, opaque=255, dtype=np.uint8):
    """Only alpha holds the drawing."""
    return np.dstack([np.full((16, 16, channels), shade), INK * opaque]).astype(dtype)


def palette(shade):
    def write(path):
        image = Image.frombytes("P", (16, 16), INK.astype(np.uint8).tobytes())
        image.putpalette([shade] * 3 + [shade] * 3)
        image.save(path, transparency=0, optimize=False)

    return write


def pages(path):
    Image.new("L", (16, 16)).save(path, save_all=True, append_images=[Image.fromarray(GREY)])


def with_one(values, outlier):
    values = values.copy()
    values[GREY == 0] = outlier
    return values


# The file's name, what writes it, and the picture that it shows.
FILES = {
    "plain.png": (by_pillow(COLOUR), COLOUR),
    "dim-bytes.png": (by_pillow(GREY // 32), GREY // 32),
    "unit-floats.tif": (by_pillow(UNIT.astype("f4")), GREY),
    "floats-to-255.tif": (by_pillow(GREY.astype("f4"), compression="tiff_lzw"), GREY),
    "floats-with-signs.tif": (by_pillow((UNIT * 2 - 1).astype("f4")), GREY),
    "negative-floats.tif": (by_pillow((UNIT - 9).astype("f4")), GREY),
    "tiny-floats.tif": (by_pillow((UNIT * 1e-20).astype("f4")), GREY),
    "huge-floats.tif": (tiff(((UNIT * 2 - 1) * 3e38).astype("f4"), ">"), GREY),
    "floats-to-three.tif": (by_pillow((UNIT * 3).astype("f4")), GREY),
    "kelvin.tif": (by_pillow((290 + UNIT * 5).astype("f4")), GREY),
    "no-data.tif": (by_pillow(with_one(UNIT.astype("f4"), -3e38)), GREY),
    "nan.tif": (by_pillow(with_one(UNIT.astype("f4"), np.nan)), with_one(GREY, 255)),
    "infinite.tif": (by_pillow(with_one(UNIT.astype("f4"), np.inf)), with_one(GREY, 255)),
    "drawn-in-nan.tif": (by_pillow(np.where(INK, 0, np.nan).astype("f4")), DARK_ON_WHITE),
    "int32-to-255.tif": (by_pillow(GREY.astype("i4")), GREY),
    "int32.tif": (tiff((UNIT * 4e9 - 2e9).astype("i4")), GREY),
    "uint32.tif": (tiff((UNIT * 4e9).astype("u4")), GREY),
    "hounsfield.tif": (tiff((UNIT * 4000 - 1000).astype("i2")), GREY),
    "int8.tif": (tiff((GREY.astype(int) - 128).astype("i1")), GREY),
    "mask.png": (by_pillow(INK.astype("u2")), LIGHT_ON_BLACK),
    "thermal.png": (by_pillow(GREY.astype("u2") + 29000), GREY),
    **{f"{bits}-bit.png": (by_pillow(deep(GREY, bits)), GREY) for bits in (8, 10, 12, 14, 16)},
    "dim-16-bit.png": (by_pillow(deep(GREY // 5, 16)), GREY // 5),
    "12-bit.tif": (tiff(deep(GREY, 12), ">"), GREY),
    "12-bit.pgm": (pnm(b"P5", deep(GREY, 12)), GREY),
    **{f"{bits}-bit-colour.png": (png16(deep(COLOUR, bits)), COLOUR) for bits in (8, 12, 16)},
    "10-bit-colour.tif": (tiff(deep(COLOUR, 10)), COLOUR),
    "10-bit-colour-deflated.tif": (tiff(deep(COLOUR, 10), ">", deflate=True), COLOUR),
    "10-bit-colour.ppm": (pnm(b"P6", deep(COLOUR, 10)), COLOUR),
    "12-bit-with-alpha.png": (png16(np.dstack([deep(GREY, 12), np.full_like(GREY, 65535, "u2")])), GREY),
    "black-ink.png": (by_pillow(ink(0, 3)), DARK_ON_WHITE),
    "white-ink.png": (by_pillow(ink(255, 3)), LIGHT_ON_BLACK),
    "grey-ink.png": (by_pillow(ink(128, 3)), np.where(INK, 128, 255)),
    "black-ink-la.png": (by_pillow(ink(0, 1)), DARK_ON_WHITE),
    "white-ink-la.tif": (by_pillow(ink(255, 1)), LIGHT_ON_BLACK),
    "black-ink.webp": (by_pillow(ink(0, 3), lossless=True), DARK_ON_WHITE),
    "faint-ink.png": (by_pillow(ink(0, 3, opaque=1)), DARK_ON_WHITE),
    "soft-ink.png": (by_pillow(np.dstack([0 * GREY, GREY])), 255 - GREY),
    "black-ink-16-bit.png": (png16(ink(0, 3, 65535, "u2")), DARK_ON_WHITE),
    "white-ink-16-bit.png": (png16(ink(4095, 1, 4095, "u2")), LIGHT_ON_BLACK),
    "black-palette.png": (palette(0), DARK_ON_WHITE),
    "white-palette.gif": (palette(255), LIGHT_ON_BLACK),
    "clear-grey.png": (by_pillow((~INK).astype("u1"), transparency=1), DARK_ON_WHITE),
    "clear-colour.png": (
        by_pillow(np.dstack([~INK] * 3).astype("u1"), transparency=(1, 1, 1)),
        DARK_ON_WHITE,
    ),
    "clear-16-bit.png": (png16(np.dstack([~INK * 257] * 3), clear=(257,) * 3), DARK_ON_WHITE),
    "alpha-all-zero.png": (by_pillow(np.dstack([COLOUR, 0 * GREY])), COLOUR),
    "blank-first-page.tif": (pages, GREY),
}


def written(folder, name):
    FILES[name][0](folder / name)
    return folder / name


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_the_picture_that_it_shows(tmp_path, name):
    expected = np.broadcast_to(np.atleast_3d(FILES[name][1]), (16, 16, 3))
    np.testing.assert_array_equal(media.read_image(written(tmp_path, name)), expected)


def test_a_deep_picture_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    by_pillow(deep(GREY, 12), exif=exif)(tmp_path / "a.png")
    np.testing.assert_array_equal(media.read_image(tmp_path / "a.png", 1), GREY[::-1, ::-1])


def test_equally_bright_colours_are_told_apart_in_grey(tmp_path):
    by_pillow(np.where(INK[..., None], [255, 0, 0], [0, 130, 0]).astype("u1"))(tmp_path / "a.png")
    np.testing.assert_array_equal(media.read_image(tmp_path / "a.png", 1), LIGHT_ON_BLACK)


@pytest.mark.parametrize("value", [0, -5, 1e9, np.nan])
def test_a_blank_picture_is_read_too(tmp_path, value):
    by_pillow(np.full((4, 4), value, "f4"))(tmp_path / "a.tif")
    assert np.ptp(np.asarray(media.read_image(tmp_path / "a.tif"))) == 0


def test_a_tiff_that_pillow_cannot_decode_is_refused(tmp_path):
    tiff((COLOUR / 255).astype("f4"))(tmp_path / "a.tif")
    with pytest.raises(InputError, match="kind that Pillow reads"):
        media.read_image(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("name", "notice"),
    [("unit-floats.tif", "from 0..1"), ("12-bit.png", "from 0..4095"), ("black-ink.png", "laid on white")],
)
def test_a_broken_first_layer_is_found(tmp_path, name, notice):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Conv2d(4, 2, 1)).eval()
    example = (torch.zeros(1, 3, 16, 16),)
    torch.onnx.export(model, example, tmp_path / "sound.onnx", dynamo=False)
    weight = model[0].weight.data
    model[0].weight.data = weight.transpose(2, 3).contiguous()
    torch.onnx.export(model, example, tmp_path / "broken.onnx", dynamo=False)
    model[0].weight.data = weight

    picture = written(tmp_path, name)
    sound = graphcheck.compare(model, inputs=picture, onnx=tmp_path / "sound.onnx")
    broken = graphcheck.compare(model, inputs=picture, onnx=tmp_path / "broken.onnx")
    assert sound.verdict == "pass" and any(notice in said for said in sound.notices)
    assert broken.verdict == "mismatch" and broken.findings[0].modules[-1] == "0"


@pytest.mark.parametrize("hub", ["hf", "timm", "torchvision"])
def test_a_hubs_own_transform_gets_the_same_picture(tmp_path, hub):
    package = pytest.importorskip("transformers" if hub == "hf" else hub)
    if hub == "hf":
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        package.ViTModel(package.ViTConfig(**sizes, image_size=16)).save_pretrained(tmp_path / "vit")
        package.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path / "vit")
    spec, arg = {
        "hf": (f"hf:{tmp_path / 'vit'}", {}),
        "timm": ("timm:test_resnet", {"pretrained": False}),
        "torchvision": ("torchvision:squeezenet1_1", {"weights": None}),
    }[hub]
    paths = []
    for name in ("unit-floats.tif", "12-bit-colour.png", "black-ink.png"):
        Image.fromarray(FILES[name][1].astype("u1")).save(tmp_path / f"shown-{name}.png")
        paths += [written(tmp_path, name), tmp_path / f"shown-{name}.png"]
    subject = models.from_objects(spec, paths, Options(arg=arg))
    tensors = [(*sample.args, *sample.kwargs.values())[0] for sample in (*subject.samples, *subject.more())]
    assert len(tensors) == len(paths)
    for unusual, plain in zip(tensors[::2], tensors[1::2], strict=True):
        assert unusual.equal(plain)
