"""Mutates CANN files. Each must be read, listed and shown, or be refused by name, with little memory."""

import random
import tracemalloc

from dumps import vendors
from dumps.helpers import SAMPLES

from graphcheck.dumps import inspection, open_dump
from graphcheck.dumps.diff import diff
from graphcheck.errors import InputError
from graphcheck.files import json_text
from graphcheck.report.inspection import listing_text, tensor_text

NUMBERS = (0, 0, 1, 1, 1, 2, 3, 4, 16, 16, 32, 255, 2**20, 2**31, 2**39, 2**63, 2**64 - 1)
MOST_BYTES = 32 << 20


def mutated(rng, samples):
    """Damage a real file, mostly in its header."""
    data = bytearray(rng.choice(samples))
    header = 8 + int.from_bytes(data[:8], "little")
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(header)
        kind = rng.randrange(8)
        if kind < 5:
            data[at : at + 1] = bytes([rng.choice((rng.randrange(256), rng.randrange(42)))])
        elif kind == 5:
            data[at : at + 1] = vendors.varint(rng.choice(NUMBERS))
        elif kind == 6:
            data[at : at + 4] = b""
        else:
            del data[rng.randrange(len(data) + 1) :]
    return bytes(data)


def invented(rng):
    """A well-formed header with unlikely numbers, which gets past the size checks more often."""
    layout = rng.choice((0, 1, 3, 3, 4, 4, 12, 14, 16, 25, 27, 29, 29, 31, 32, 33))
    small = NUMBERS[: rng.choice((6, 10, len(NUMBERS)))]
    shape = [rng.choice(small) for _ in range(rng.choice((0, 2, 4, 4, 5, 5, 6)))]
    if len(shape) > 3 and rng.random() < 0.5:
        shape[-2:] = 16, 16
    original = [rng.choice(small) for _ in range(rng.randrange(6))]
    size = rng.choice((0, 8, 8192))
    numbers = (1, rng.randrange(37)), (2, layout), (6, size), (8, rng.choice(NUMBERS))
    shapes = (
        (number, vendors.field(1, b"".join(map(vendors.varint, dims))))
        for number, dims in ((3, shape), (7, original))
    )
    output = vendors.field(3, b"".join(vendors.field(*pair) for pair in (*numbers, *shapes)))
    return vendors.cann_file("a", output, rng.randbytes(size))


def use(file):
    dump = open_dump(file)
    listing_text(inspection.listing(dump))
    for entry in dump.entries:
        shown = inspection.select(entry, raw=False, slices=None)
        document = {
            "format": 1,
            "notices": [],
            "tensor": inspection.describe(entry) | inspection.details(shown),
        }
        json_text(document)
        tensor_text(document, shown.part, None)
    dump.inputs()
    diff(dump, open_dump(file))


def problem(file):
    """Say what goes wrong with a file, if anything does."""
    tracemalloc.start()
    try:
        use(file)
    except InputError as error:
        if str(file) not in error.cause or "Error" in error.cause.partition("DecodeError")[0]:
            return f"unclear refusal: {error.cause}"
    except Exception as error:
        return repr(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return f"it took {peak} bytes" if peak > MOST_BYTES else None


def failures(folder, cases, seed):
    """Yield what went wrong, and the bytes that did it."""
    rng, file = random.Random(seed), folder / f"Op.a.1.2.{vendors.START}"
    samples = [
        path.read_bytes() for path in sorted((SAMPLES / "cann/edge").iterdir()) if path.suffix != ".csv"
    ]
    for _ in range(cases):
        file.write_bytes(data := mutated(rng, samples) if rng.random() < 0.5 else invented(rng))
        if found := problem(file):
            yield found, data
