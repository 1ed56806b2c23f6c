"""Exports only to try a workaround or a repair. Nobody asked for it, so its crash must cost nothing."""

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

from graphcheck.candidates.onnx.export import Exported
from graphcheck.errors import ExportError, GraphcheckError, first_line

_MOST_SECONDS = 900


def export_apart(
    job: Callable[[], Exported], exporter: str, folder: Path, seconds: float = _MOST_SECONDS
) -> Exported:
    """Export in a forked process, where that is safe; the result has no captured program."""
    if sys.platform != "linux" or torch.cuda.is_initialized():
        return _exported(job)
    if exporter == "dynamo":  # here, so that a program which compares many models pays once
        importlib.import_module("torch.onnx._internal.exporter._compat")
    folder.mkdir(parents=True, exist_ok=True)
    note = folder / f"{exporter}.json"
    note.unlink(missing_ok=True)
    if not (child := os.fork()):
        _export_and_exit(job, note)
    process = psutil.Process(child)
    try:
        process.wait(min(seconds, _MOST_SECONDS))
    except psutil.TimeoutExpired:
        raise ExportError(f"The {exporter} exporter was stopped, as its time was up.") from None
    finally:
        if process.is_running():
            process.kill()
            process.wait()
    if not note.exists():
        raise ExportError(f"The {exporter} exporter crashed.")
    said = json.loads(note.read_text(encoding="utf-8"))
    if "error" in said:
        raise ExportError(said["error"])
    return Exported(Path(said["path"]), exporter, said["inputs"], _not_captured)


def _exported(job: Callable[[], Exported]) -> Exported:
    try:
        return job()
    except GraphcheckError:
        raise
    except Exception as error:
        raise ExportError(first_line(error)) from error


def _export_and_exit(job: Callable[[], Exported], note: Path) -> NoReturn:
    try:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        try:
            exported = _exported(job)
            said = {"path": str(exported.path), "inputs": exported.input_paths}
        except GraphcheckError as error:
            said = {"error": error.cause}
        note.write_text(json.dumps(said), encoding="utf-8")
    finally:
        os._exit(0)


def _not_captured() -> Callable[..., object]:
    raise ExportError("The captured program stayed in another process.")
