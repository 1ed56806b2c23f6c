"""Lists a `Result_N` folder: a `.raw` file for each tensor, in float32 unless it is called `_native.raw`."""

from __future__ import annotations

import functools
import math
import os
import re
from pathlib import Path

import numpy as np

from graphcheck.dumps import checks, scopes
from graphcheck.dumps.arrays import read_raw
from graphcheck.dumps.dump import Dump, Entry, Run, attempt, unread
from graphcheck.dumps.qnn import input_list, metadata, names, rounding
from graphcheck.dumps.qnn.metadata import Declared, Metadata
from graphcheck.errors import InputError

MAX_FILES = 100_000
_RESULT = re.compile(r"Result_([0-9]{1,9})", re.IGNORECASE)
_SUFFIX = re.compile(r"(_native)?\.raw$", re.IGNORECASE)
_SAMPLED, _SAMPLED_SIZE = 12, 1 << 14  # tensors, and elements of each, that show the precision


def runs(folder: str, file_names: list[str]) -> list[Run]:
    if not _RESULT.fullmatch(Path(folder).absolute().name) or not (files := _listed(folder)):
        return []
    series = os.path.dirname(os.path.abspath(folder))
    return [Run(folder, lambda: _read(folder, files, whole=True), series=series)]


def loose_runs(folder: str, file_names: list[str]) -> list[Run]:
    """Such files in a folder of another name, or one of them alone."""
    files = [name for name in file_names if _SUFFIX.search(name)]
    return [Run(folder, lambda: _read(folder, files, whole=False), stray=True)] if files else []


def _listed(folder: str) -> list[str]:
    """SNPE keeps the slashes of a name, which makes folders."""
    files: list[str] = []
    for inner, _, found in os.walk(folder):
        files += [Path(inner, name).relative_to(folder).as_posix() for name in found if _SUFFIX.search(name)]
        if len(files) > MAX_FILES:
            raise InputError(f"{folder} has over {MAX_FILES} tensors.", "dump fewer tensors.")
    return [file for file in files if not os.path.basename(file).startswith("._")]  # macOS's attributes


def _read(folder: str, files: list[str], *, whole: bool) -> Dump:
    home, notices = Path(folder).absolute(), []
    number = _RESULT.fullmatch(home.name)
    try:
        listed = metadata.beside(home) if number else Metadata()
    except checks.UnsafeFile:
        raise
    except InputError as error:
        listed, notices = Metadata(), [f"The metadata was passed over: {error.cause}"]
    # Of a tensor that is there in both forms, the float32 one comes last, and stays.
    in_order = sorted(files, key=lambda file: (not _is_native(file), checks.natural(file)))
    by_name = {_SUFFIX.sub("", file): file for file in in_order}
    results, ordered = _results(folder, by_name, listed, whole)
    sample = int(number[1]) if number else 0
    if number and whole:
        results += _lacking(home, sample, {*by_name, *(entry.name for entry in results)})
    inputs, said = _inputs(home.parent, sample, listed) if whole else ([], [])
    dump = Dump("qnn", Path(folder), inputs + results, notices + said, ordered=ordered, sample=sample)
    dump.arranged, dump.stated_precision = False, _precision(dump, listed)
    return dump


def _lacking(home: Path, sample: int, held: set[str]) -> list[Entry]:
    """Every sample runs the same graph, so a file that the next one has is lost from this one."""
    near = (home.with_name(f"Result_{other}") for other in (sample - 1, sample + 1))
    theirs = {_SUFFIX.sub("", file): other.name for other in near for file in _listed(str(other))}
    known = set(map(names.key, held))
    return [
        unread(name, InputError(f"{home.name} has no file for it, though {other} has.", checks.COPY_AGAIN))
        for name, other in sorted(theirs.items())
        if names.key(name) not in known
    ]


def _is_native(file: str) -> bool:
    return file.lower().endswith("_native.raw")


def _results(folder: str, files: dict[str, str], listed: Metadata, whole: bool) -> tuple[list[Entry], bool]:
    """Return the entries, and whether the metadata has ordered them all."""
    keys, entries = names.by_key(files), []
    paired = [(t, t.name if t.name in files else keys.get(names.key(t.name))) for t in listed.outputs]
    parts = _parts_of_batch(folder, [(tensor, files[name]) for tensor, name in paired if name])
    for tensor, name in paired:
        if name:
            entries.append(attempt(name, functools.partial(_entry, name, folder, files[name], tensor, parts)))
        elif whole:
            cause = f"{folder} has no file for it, though {listed.file} lists it."
            entries.append(unread(tensor.name, InputError(cause, checks.COPY_AGAIN)))
    others = sorted(files.keys() - {name for _, name in paired}, key=checks.natural)
    entries += [attempt(name, functools.partial(_entry, name, folder, files[name])) for name in others]
    for entry in entries:
        entry.node, entry.modules = entry.name, scopes.from_onnx(f"/{entry.name}") * ("/" in entry.name)
    return entries, not others or len(entries) == 1


def _parts_of_batch(folder: str, files: list[tuple[Declared, str]]) -> int:
    """Where each input file holds less than the graph's batch, so does each Result folder."""
    sizes = ((t, os.path.getsize(os.path.join(folder, file))) for t, file in files if not _is_native(file))
    ratios = {4 * math.prod(tensor.shape) / max(size, 1) for tensor, size in sizes}
    ratio = ratios.pop() if len(ratios) == 1 else 1
    even = ratio > 1 and ratio % 1 == 0 and all(t.shape and t.shape[0] % ratio == 0 for t, _ in files)
    return int(ratio) if even and (Path(folder).absolute().parent / "Result_1").is_dir() else 1


def _entry(name: str, folder: str, relative: str, tensor: Declared | None = None, parts: int = 1) -> Entry:
    file, native = checks.inside(folder, relative), _is_native(relative)
    dtype: np.dtype
    dtype, bare = np.dtype(np.float32), "" if tensor else "shape"
    if native and tensor:
        dtype, bare = checks.known_dtype(tensor.dtype, file), "scale" * tensor.quantized
    elif native:
        dtype, bare = np.dtype(np.uint8), "dtype"
    size = len(checks.head(file, 1)) and os.path.getsize(file)  # which also shows that it can be read
    shape: tuple[int, ...] = (size // dtype.itemsize,)
    if tensor:
        shape = (*(n // parts for n in tensor.shape[:1]), *tensor.shape[1:])
        if size != (needed := math.prod(shape) * dtype.itemsize):
            raise checks.damaged(file, f"it has {size} bytes, and {shape} in {dtype} takes {needed}")
    elif not size or size % dtype.itemsize:
        raise checks.damaged(file, f"it is truncated: {size} bytes are no whole tensor of {dtype}")
    return Entry(name, dtype, shape, file, functools.partial(read_raw, file, 0, dtype, shape), bare=bare)


def _inputs(output: Path, sample: int, listed: Metadata) -> tuple[list[Entry], list[str]]:
    """The runner saves no inputs, but their list is often at hand."""
    native = "--use_native_input_files" in listed.command
    entries = []
    try:
        if not (listing := input_list.find(output, listed.option("--input_list"))):
            return [], []
        for position, (name, file) in enumerate(input_list.files(listing, sample, output.parent)):
            declared = [t for t in listed.inputs if t.name == name] if name else listed.inputs[position:]
            name = name or (declared[0].name if declared else f"input {position}")
            entry = _entry(name, *os.path.split(file)) if not native else _native_input(file, declared)
            entry.name, entry.node, entry.role = name, name, "input"
            entries.append(entry)
    except InputError as error:
        return [], [f"The inputs were not read: {error.cause}"]
    return entries, [f"The inputs are those that {listing} names."]


def _native_input(file: str, declared: list[Declared]) -> Entry:
    if not declared or declared[0].quantized:
        raise InputError(f"{file} holds quantized integers, without their scale.")
    dtype = checks.known_dtype(declared[0].dtype, file)
    shape = (os.path.getsize(file) // dtype.itemsize,)
    return Entry("", dtype, shape, file, functools.partial(read_raw, file, 0, dtype, shape), bare="shape")


def _precision(dump: Dump, listed: Metadata) -> str | None:
    """A graph that is declared in float32 still runs in float16 on the NPU, which only the values show."""
    reals = [tensor for tensor in listed.outputs if tensor.quantized or "float" in tensor.dtype]
    if 2 * sum(tensor.quantized for tensor in reals) > len(reals):
        return "int8"
    if 2 * sum(tensor.dtype == "float16" for tensor in reals) > len(reals):
        return "fp16"
    wide = [entry for entry in dump.results if entry.dtype == np.float32]
    spread = wide[:: max(len(wide) // _SAMPLED, 1)]
    sizes = (min(math.prod(entry.stored_shape), _SAMPLED_SIZE) for entry in spread)
    return rounding.precision(read_raw(e.file, 0, e.dtype, (n,)) for e, n in zip(spread, sizes, strict=True))
