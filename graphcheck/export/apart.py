"""Exports only to try a workaround. The user did not ask for it, so its crash must not cost the finding."""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import psutil
import torch

from graphcheck.errors import ExportError
from graphcheck.export import Exported, export
from graphcheck.loading.subject import Subject
from graphcheck.options import Options

_MOST_SECONDS = 900


def export_apart(subject: Subject, options: Options, folder: Path) -> Exported:
    """Export in a forked process, where that is safe; the result has no captured program."""
    if sys.platform != "linux" or torch.cuda.is_initialized():
        return export(subject, options, folder)
    if options.exporter == "dynamo":  # here, so that a program which compares many models pays once
        importlib.import_module("torch.onnx._internal.exporter._compat")
    note = folder / f"{options.exporter}.json"
    if not (child := os.fork()):
        _export_and_exit(subject, options, note)
    process = psutil.Process(child)
    try:
        process.wait(_MOST_SECONDS)
    except psutil.TimeoutExpired:
        process.kill()
        process.wait()
    if not note.exists():
        raise ExportError(f"The {options.exporter} exporter failed.")
    path, inputs = json.loads(note.read_text(encoding="utf-8"))
    return Exported(Path(path), str(options.exporter), inputs, _not_captured)


def _export_and_exit(subject: Subject, options: Options, note: Path) -> NoReturn:
    try:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        exported = export(subject, options, note.parent)
        note.write_text(json.dumps([str(exported.path), exported.input_paths]), encoding="utf-8")
    finally:
        os._exit(0)


def _not_captured() -> Callable[..., object]:
    raise ExportError("The captured program stayed in another process.")
