"""What every reader checks before it trusts a file."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from graphcheck.errors import InputError, first_line
from graphcheck.files import StrPath
from graphcheck.layouts import Shape

MAX_RANK = 16
MAX_ELEMENTS = 1 << 40
MAX_JSON_BYTES = 4 << 30
COPY_AGAIN = "copy or write the dump again."

# Those that numpy alone lacks.
NARROW = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_PLAIN = ("bool", "float16", "float32", "float64", "complex64", "complex128")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = frozenset(_PLAIN + _INTEGERS + NARROW)


class UnsafeFile(InputError):
    """A pickle, or a name that leads out of the folder. It is no accident, so the whole dump is refused."""


def damaged(file: StrPath, cause: str) -> InputError:
    return InputError(f"{file} is damaged: {cause}.", COPY_AGAIN)


@contextlib.contextmanager
def reading(file: StrPath, kind: str) -> Iterator[None]:
    """Turn whatever a file of the wrong structure raises into an error that names it."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror or error}.", COPY_AGAIN) from error
    except Exception as error:
        raise InputError(f"{file} is not valid as {kind} ({first_line(error)}).", COPY_AGAIN) from error


def known_dtype(name: str, file: StrPath) -> np.dtype:
    """Look up a dtype as numpy, torch or MindSpore spells it."""
    key = name.lower().removeprefix("torch.")
    if key not in DTYPES:
        raise InputError(f"{file} has the unknown dtype {name!r}.", "leave this tensor out of the dump.")
    if key in NARROW:
        import ml_dtypes  # takes longer than listing thousands of tensors

        return np.dtype(getattr(ml_dtypes, key))
    return np.dtype(key)


def checked_shape(dims: Iterable[int], file: StrPath) -> Shape:
    shape = tuple(dims)
    if len(shape) > MAX_RANK:
        raise damaged(file, f"it gives a tensor {len(shape)} axes, and the limit is {MAX_RANK}")
    if not all(type(n) is int and n >= 0 for n in shape) or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise damaged(file, f"no tensor has the shape {shape}")
    return shape


def inside(folder: StrPath, name: str, named_by: StrPath = "") -> str:
    """Return the path of a regular file in `folder`, and refuse a name or link that leads out of it."""
    path = os.path.join(folder, name)
    plain_name = os.path.basename(name) == name
    with contextlib.suppress(OSError):  # the usual case takes one system call
        if plain_name and stat.S_ISREG(os.lstat(path).st_mode):
            return path
    if not plain_name or os.path.islink(path):
        root = os.path.realpath(folder)
        if os.path.commonpath([root, os.path.realpath(path)]) != root:
            raise UnsafeFile(
                f"{named_by or folder} refers to {name}, which is outside the dump's folder.",
                "put the file itself in the folder.",
            )
    if not os.path.isfile(path):
        raise InputError(f"{path} is missing, though {named_by or folder} lists it.", COPY_AGAIN)
    return path


def subfolder(folder: StrPath, name: str) -> str:
    """Return a dump's own subfolder, which must not be a link to another place."""
    path = os.path.join(folder, name)
    if os.path.islink(path):
        raise UnsafeFile(
            f"{path} is a link, which may lead outside the dump.", "put the folder itself there."
        )
    return path


def read_json(file: StrPath) -> Any:
    with reading(file, "JSON"), open(file, "rb") as stream:
        if os.fstat(stream.fileno()).st_size > MAX_JSON_BYTES:
            raise InputError(f"{file} is over the limit of {MAX_JSON_BYTES >> 30} GB.", "dump fewer tensors.")
        return json.load(stream)


def head(file: StrPath, count: int) -> bytes:
    with reading(file, "a file"), open(file, "rb", buffering=0) as stream:
        return stream.read(count)


def natural(name: str) -> list[str | int]:
    """A sort key under which step2 comes before step10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]
