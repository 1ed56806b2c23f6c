"""Writes an ONNX file for the user: whole or not at all, and never over somebody else's.

A result is signed with a digest of its own bytes. So a later call can tell an earlier result, which it may
replace, from any other file, and from a result that somebody has edited since.

A destination is checked before anything heavy is loaded, so onnx is imported only where it is needed.
"""

from __future__ import annotations

import filecmp
import hashlib
import shutil
from pathlib import Path

from graphcheck import files, temporary
from graphcheck.errors import InputError, Unwritable
from graphcheck.loading.external_data import locations

LARGE_BYTES = 1 << 30  # weights past this go to a data file; protobuf ends at twice as much
# Constants up to this size stay in the graph: shape inference reads them, and cannot read a data file.
INLINE_BYTES = 1024
_CHUNK_BYTES = 1 << 20  # a file is hashed in pieces, so that it need not fit in memory


# Where a result may go.


def check_destination(out: Path, given: Path | None) -> None:
    """Refuse a destination that holds anything but an earlier result, or a plain copy of the `given` file."""

    def may_replace_graph(path: Path) -> bool:
        if _is_signed(path):
            return True
        return given is not None and given.is_file() and filecmp.cmp(path, given, shallow=False)

    def may_replace_data(path: Path) -> bool:
        return out.is_file() and _is_signed(out) and path.name in locations(out)

    files.check_writable(out, may_replace_graph)
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is no plain file.", "name a file to write.")
    files.check_writable(_data_file_of(out), may_replace_data)
    if given and given.is_file():
        check_weights_survive(out, given)
    files.check_place(out)


def check_weights_survive(out: Path, given: Path) -> None:
    """Refuse a destination whose data file a given graph reads, as a renamed earlier result does."""
    data_file = _data_file_of(out)
    if not data_file.exists():
        return
    for name in locations(given):
        if (given.parent / name).resolve() == data_file:
            raise InputError(f"{data_file} holds the weights of {given}.", "choose another name.")


def _data_file_of(path: Path) -> Path:
    graph_file = path.resolve()
    return graph_file.with_name(f"{graph_file.name}.data")


# Writing it.


def write(source: Path, out: Path, given: Path | None) -> None:
    """Write the graph at `source`. Its weights lie apart if they are large, or if the `given` file's do."""
    check_destination(out, given)
    target = out.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Only a rename within one file system is atomic, so the file is made beside its target.
        with temporary.folder(beside=target) as folder:
            partial = Path(folder, target.name)
            save(source, partial, given, _data_file_of(partial).name)
            _move_into_place(partial, target)
    except OSError as error:
        raise Unwritable.of(out, error) from error


def parts_of(path: Path) -> list[Path]:
    """Return a graph's file, and those of its weights."""
    return [path, *(path.parent / name for name in locations(path))]


def size_of(path: Path) -> int:
    """Return the bytes of a graph and its weights."""
    return sum(file.stat().st_size for file in parts_of(path))


def save(source: Path, partial: Path, given: Path | None, data_name: str) -> None:
    """Save a graph and sign it. An unchanged file in one piece is copied instead, byte for byte."""
    import onnx_ir as ir

    if source == given and not locations(source):
        shutil.copyfile(source, partial)
        return

    model = ir.load(source, format="protobuf")
    had_data_file = given is not None and bool(locations(given))
    if had_data_file or size_of(source) > LARGE_BYTES:
        ir.save(model, partial, "protobuf", data_name, INLINE_BYTES)
    else:
        ir.save(ir.external_data.load_to_model(model), partial, "protobuf")
    signature = _signature(digest(partial))
    with partial.open("ab") as file:
        file.write(signature)


def _move_into_place(partial: Path, target: Path) -> None:
    """Replace a graph and its data. They are two files, so a signal waits until both are in place."""
    with files.signals_deferred():
        if _data_file_of(partial).exists():
            _data_file_of(partial).replace(_data_file_of(target))
        else:
            _data_file_of(target).unlink(missing_ok=True)
        partial.replace(target)


# The signature.


def _signature(sha256: str) -> bytes:
    """Return the bytes to append to a model with this digest.

    protobuf merges what is appended, so they become one more entry of the graph's metadata.
    """
    import onnx

    entry = onnx.StringStringEntryProto(key=f"{files.MARK}_{sha256[:16]}", value=sha256)
    return onnx.ModelProto(graph=onnx.GraphProto(metadata_props=[entry])).SerializeToString()


def _is_signed(path: Path) -> bool:
    """Say whether a file ends with the signature of all that comes before."""
    signature_length = len(_signature(hashlib.sha256().hexdigest()))  # which is the same for any digest
    body_length = path.stat().st_size - signature_length
    with path.open("rb") as file:
        file.seek(max(body_length, 0))
        ending = file.read()
    if files.MARK.encode() not in ending:  # so a stranger's file need not be hashed
        return False
    return ending == _signature(digest(path, body_length))


def digest(path: Path, length: int | None = None) -> str:
    """Return the SHA-256 of a file, or of its first `length` bytes."""
    length = path.stat().st_size if length is None else length
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(min(_CHUNK_BYTES, length - file.tell())):
            hasher.update(chunk)
    return hasher.hexdigest()
