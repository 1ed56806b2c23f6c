"""Writes the repaired file: whole or not at all, and never over somebody else's."""

from __future__ import annotations

import contextlib
import filecmp
import hashlib
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from shutil import copyfile

from graphcheck import files
from graphcheck.errors import InputError
from graphcheck.loading.external_data import locations

LARGE_BYTES = 1 << 30  # weights past this go to a data file; protobuf ends at twice as much
_CHUNK = 1 << 20


def check(out: Path, given: Path | None) -> None:
    """Refuse a destination that holds anything but an earlier result, or a plain copy of the `given` file."""

    def ours(path: Path) -> bool:
        return _is_signed(path) or bool(given and given.is_file() and filecmp.cmp(path, given, shallow=False))

    files.check_writable(out, ours)
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is no plain file.", "name a file to write.")
    data = _data_of(out)
    files.check_writable(data, lambda _: out.is_file() and _is_signed(out) and data.name in locations(out))
    if given and given.is_file():
        spare(out, given)
    folder = next(parent for parent in out.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(
            f"Cannot write {out}: {folder} is no folder that may be written.", "choose another place."
        )


def spare(out: Path, given: Path) -> None:
    """Refuse a destination whose data file a given graph reads, as a renamed earlier result does."""
    data = _data_of(out)
    if data.exists() and any((given.parent / name).resolve() == data for name in locations(given)):
        raise InputError(f"{data} holds the weights of {given}.", "choose another name.")


def write(source: Path, out: Path, given: Path | None) -> None:
    """Write the graph at `source`. Its weights lie apart if they are large, or if the `given` file's do."""
    check(out, given)
    target = out.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=target.parent) as folder:
            partial = Path(folder, target.name)
            _save(source, partial, given)
            with _uninterrupted():
                if _data_of(partial).exists():
                    _data_of(partial).replace(_data_of(target))
                else:
                    _data_of(target).unlink(missing_ok=True)
                partial.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.", "choose another place.") from error


def size_of(path: Path) -> int:
    """Return the bytes of a graph and its weights."""
    return sum(file.stat().st_size for file in (path, *(path.parent / name for name in locations(path))))


def _save(source: Path, partial: Path, given: Path | None) -> None:
    import onnx_ir as ir

    from graphcheck.repair.surgery import INLINE_BYTES

    apart = bool(given and locations(given)) or size_of(source) > LARGE_BYTES
    if source == given and not locations(source):
        copyfile(source, partial)
        return
    model = ir.load(source, format="protobuf")
    if apart:
        ir.save(model, partial, "protobuf", _data_of(partial).name, INLINE_BYTES)
    else:
        ir.save(ir.external_data.load_to_model(model), partial, "protobuf")
    signature = _signature(_digest(partial, partial.stat().st_size))
    with partial.open("ab") as file:
        file.write(signature)


def _signature(digest: str) -> bytes:
    """protobuf merges what is appended. With the digest, a file that was edited since is no longer ours."""
    import onnx

    entry = onnx.StringStringEntryProto(key=f"{files.MARK}_{digest[:16]}", value=digest)
    return onnx.ModelProto(graph=onnx.GraphProto(metadata_props=[entry])).SerializeToString()


def _is_signed(path: Path) -> bool:
    length = path.stat().st_size - len(_signature(hashlib.sha256().hexdigest()))
    with path.open("rb") as file:
        file.seek(max(length, 0))
        end = file.read()
    return files.MARK.encode() in end and end == _signature(_digest(path, length))


def _digest(path: Path, length: int) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(min(_CHUNK, length - file.tell())):
            hasher.update(chunk)
    return hasher.hexdigest()


def _data_of(path: Path) -> Path:
    return path.resolve().with_name(f"{path.resolve().name}.data")


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A graph and its data are two files, so a signal waits until both are in place."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) * (threading.current_thread() is threading.main_thread())
    before = {number: signal.signal(number, lambda got, _: received.append(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for got in received[:1]:
            signal.raise_signal(got)
