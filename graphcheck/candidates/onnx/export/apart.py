"""Runs an export in another process, where it only tries a workaround or a repair.

Nobody asked for such an export, so its crash must cost nothing. The child tells how it went in a JSON file.
"""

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

from graphcheck.candidates.onnx.export.exported import Exported
from graphcheck.errors import ExportError, GraphcheckError, first_line
from graphcheck.loading import trees
from graphcheck.loading.subject import Subject
from graphcheck.runtime.process import end_with_the_parent

_MOST_SECONDS = 900  # an exporter that takes longer is taken to hang


def export_apart(
    job: Callable[[], Exported], subject: Subject, exporter: str, folder: Path, seconds: float = _MOST_SECONDS
) -> Exported:
    """Return the export that `job` makes, in a forked process where that is safe.

    The result of a forked export has no captured program.
    """
    if sys.platform != "linux" or not _is_on_the_cpu(subject):
        return _run_job(job)
    if exporter == "dynamo":  # here, so that a program which compares many models pays once
        importlib.import_module("torch.onnx._internal.exporter._compat")
    folder.mkdir(parents=True, exist_ok=True)
    outcome_file = folder / f"{exporter}.json"
    outcome_file.unlink(missing_ok=True)
    child = os.fork()
    if child == 0:
        _export_and_exit(job, outcome_file)
    _wait_or_kill(psutil.Process(child), min(seconds, _MOST_SECONDS), exporter)
    if not outcome_file.exists():
        raise ExportError(f"The {exporter} exporter crashed.")
    outcome = json.loads(outcome_file.read_text(encoding="utf-8"))
    if "error" in outcome:
        raise ExportError(outcome["error"])
    return Exported(Path(outcome["path"]), exporter, outcome["inputs"], _not_captured)


def _is_on_the_cpu(subject: Subject) -> bool:
    """Say whether a model needs no device. A fork cannot have one that this process has used."""
    tensors = (*subject.module.parameters(), *subject.module.buffers(), *trees.tensors(subject.samples[0]))
    return all(tensor.is_cpu for tensor in tensors)


def _run_job(job: Callable[[], Exported]) -> Exported:
    """Return a job's export. Whatever goes wrong is raised as a `GraphcheckError`."""
    try:
        return job()
    except GraphcheckError:
        raise
    except Exception as error:
        raise ExportError(first_line(error)) from error


def _export_and_exit(job: Callable[[], Exported], outcome_file: Path) -> NoReturn:
    try:
        end_with_the_parent()
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        # Wherever there is a GPU, dynamo saves the state of its generator, which raises in a fork.
        torch.cuda.is_available = torch.xpu.is_available = lambda: False
        try:
            exported = _run_job(job)
            outcome = {"path": str(exported.path), "inputs": exported.input_paths}
        except GraphcheckError as error:
            outcome = {"error": error.cause}
        outcome_file.write_text(json.dumps(outcome), encoding="utf-8")
    finally:
        os._exit(0)


def _wait_or_kill(child: psutil.Process, seconds: float, exporter: str) -> None:
    """Wait for the child to end. It is killed if its time is up, or if the wait is interrupted."""
    try:
        child.wait(seconds)
    except psutil.TimeoutExpired:
        raise ExportError(f"The {exporter} exporter was stopped, as its time was up.") from None
    finally:
        if child.is_running():
            child.kill()
            child.wait()


def _not_captured() -> Callable[..., object]:
    raise ExportError("The captured program stayed in another process.")
