"""`--save`: keeps the conversion that was checked, whole, and never over somebody else's file.

An ONNX file is signed. The files of other runtimes have no room for that, so their digests lie beside them.
"""

from __future__ import annotations

import shutil
from pathlib import Path

from graphcheck import backend_registry, files, temporary
from graphcheck.backend_registry import Backend
from graphcheck.errors import InputError, Unwritable
from graphcheck.graph import writing
from graphcheck.options import ONNXRUNTIME, Options


def check(options: Options) -> None:
    """Refuse, before the slow work, a call that converts nothing or a place that holds another file."""
    if options.save is None:
        return
    out, backend = Path(options.save), backend_registry.find(options.runtime)
    is_given = any(each is not None for each in (options.onnx, options.against, options.dump))
    if is_given or (backend is None and options.runtime != ONNXRUNTIME):
        raise InputError("--save keeps a conversion, and this call converts nothing.", "leave it out.")

    suffixes = backend.suffixes if backend else (".onnx",)
    if not out.name.lower().endswith(suffixes):
        raise InputError(
            f"--save {out} is no name for a file of {options.runtime}.", f"end it in {suffixes[0]}."
        )
    if backend:
        _check_parts(out, backend)
    else:
        writing.check_destination(out, None)


def save(converted: Path, options: Options, *, passes: bool) -> str:
    """Write the file where `--save` says, and return what the report should say of that."""
    assert options.save is not None
    out, backend = Path(options.save), backend_registry.find(options.runtime)
    if backend:
        _write_parts(converted, out, backend)
        written = _parts_of(out, backend)
    else:
        writing.write(converted, out, None)
        written = writing.parts_of(out)
    names = " and ".join(map(str, written))
    return f"Saved the conversion as {names}." + ("" if passes else " It does not pass.")


def _parts_of(path: Path, backend: Backend) -> list[Path]:
    return [path, *backend.beside(path)]


def _listing_of(out: Path) -> Path:
    return out.with_name(f".{out.name}.graphcheck")


def _check_parts(out: Path, backend: Backend) -> None:
    listing = _listing_of(out)
    files.check_writable(listing)
    digests = listing.read_text(encoding="utf-8").split() if listing.is_file() else []
    for part in _parts_of(out, backend):
        files.check_writable(part, lambda path: writing.digest(path) in digests)
    files.check_place(out)


def _write_parts(converted: Path, out: Path, backend: Backend) -> None:
    _check_parts(out, backend)
    sources = _parts_of(converted, backend)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with temporary.folder(beside=out) as folder:
            for source, part in zip(sources, _parts_of(out, backend), strict=True):
                shutil.copyfile(source, folder / part.name)
            lines = [files.MARK, *map(writing.digest, sources)]
            (folder / _listing_of(out).name).write_text("\n".join(lines) + "\n", encoding="utf-8")
            with files.signals_deferred():
                for path in (*_parts_of(out, backend), _listing_of(out)):
                    (folder / path.name).replace(path)
    except OSError as error:
        raise Unwritable.of(out, error) from error
