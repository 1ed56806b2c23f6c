"""Says what a file really is, where it was given as something else. Imports no torch."""

from __future__ import annotations

import enum
import zipfile
from pathlib import Path

from graphcheck.errors import InputError

_HEAD_BYTES = 64
_OLD_TORCH_NUMBER = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # pickled first in a file from before 1.6
_BUILT_FOR_A_DEVICE = (".engine", ".plan", ".trt", ".rknn", ".dlc", ".om", ".mlmodel")


class Format(enum.Enum):
    """What a file is, and what to do with such a one."""

    ORT = (
        "is in onnxruntime's own ORT format, whose layers cannot be read",
        "give the .onnx file that it was converted from.",
    )
    TORCHSCRIPT = (
        "is a TorchScript archive, which has lost its Python modules",
        "give the model.py that it was made from. Without that, write a model.py whose get_model() returns "
        "torch.jit.load({quoted}), and add --onnx FILE or --exporter legacy.",
    )
    WEIGHTS = (
        "holds saved weights, such as a state dict or a checkpoint, and no graph",
        "write a model.py that builds the model, and add --weights {path}. If it is a whole pickled model "
        "that you trust, let get_model() return torch.load({quoted}, weights_only=False).",
    )
    PROGRAM = ("is a program from torch.export.save", "give it as the MODEL, with a name that ends in .pt2.")
    LITERT = ("is a LiteRT model", "give it with --against, with a name that ends in .tflite.")
    EXECUTORCH = ("is an ExecuTorch program", "give it with --against, with a name that ends in .pte.")
    NCNN = ("is an ncnn graph", "give it with --against, with a name that ends in .param.")
    GGUF = ("is a GGUF file, for llama.cpp", "give the PyTorch model that it was made from, or an ONNX file.")
    HDF5 = ("is an HDF5 file, such as a Keras model", "convert it to ONNX, and give that file.")
    OF_A_DEVICE = (
        "is named like a model that was built for one vendor's runtime",
        "give the ONNX file that it was built from; or dump its tensors on the device, for --dump.",
    )
    LFS_POINTER = ("is a Git LFS pointer, and not the file itself", "run `git lfs pull`.")
    WEB_PAGE = ("is a web page, and not the file that it shows", "download the raw file.")

    def refusal(self, path: Path) -> InputError:
        what, next_step = self.value
        return InputError(f"{path} {what}.", next_step.format(path=path, quoted=repr(str(path))))


_BY_IDENTIFIER = {b"ORTM": Format.ORT, b"TFL3": Format.LITERT, b"ET12": Format.EXECUTORCH}  # of a FlatBuffer
_BY_START = {
    b"GGUF": Format.GGUF,
    b"\x89HDF": Format.HDF5,
    b"7767517": Format.NCNN,
    b"version https://git-lfs": Format.LFS_POINTER,
    b"<!DOCTYPE html": Format.WEB_PAGE,
    b"<!doctype html": Format.WEB_PAGE,
    b"<html": Format.WEB_PAGE,
}
# In this order, since TorchScript has a data.pkl too.
_BY_MEMBER = {
    "constants.pkl": Format.TORCHSCRIPT,
    "archive_format": Format.PROGRAM,
    "data.pkl": Format.WEIGHTS,
}


def refuse(path: Path, *, unless: Format | None = None) -> None:
    """Raise if a file that could not be read has a known format, other than the one that was expected."""
    found = format_of(path)
    if found is not None and found is not unless:
        raise found.refusal(path)


def format_of(path: Path) -> Format | None:
    """Return a file's format, by its content where that tells. None for any other, and for a damaged one."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head.startswith(b"PK"):
            return _of_archive(path)
    except (OSError, zipfile.BadZipFile):  # the caller has its own error for such a file
        return None

    if head[4:8] in _BY_IDENTIFIER:
        return _BY_IDENTIFIER[head[4:8]]
    for start, found in _BY_START.items():
        if head.lstrip().startswith(start):
            return found
    is_safetensors = head[4:10] == b'\0\0\0\0{"'  # the header's length in 64 bits, and then JSON
    if is_safetensors or _OLD_TORCH_NUMBER in head:
        return Format.WEIGHTS
    return Format.OF_A_DEVICE if path.suffix.lower() in _BUILT_FOR_A_DEVICE else None


def _of_archive(path: Path) -> Format | None:
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2] for name in archive.namelist()}  # torch puts all in one folder
    return next((found for member, found in _BY_MEMBER.items() if member in members), None)
