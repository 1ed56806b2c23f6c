"""Has the worker convert a captured model."""

from __future__ import annotations

import tempfile
from pathlib import Path

from graphcheck import progress
from graphcheck.backends.client import BackendWorker, DriverError
from graphcheck.backends.driver import Conversion
from graphcheck.candidates.backend import unsupported
from graphcheck.candidates.backend.capturing import FlatModel
from graphcheck.candidates.kind import Setting
from graphcheck.errors import ExportError


def convert(model: FlatModel, worker: BackendWorker, setting: Setting, *, plain: bool) -> Conversion:
    """Return the converter's file. If it refuses an op, the error has that op's module and line."""
    progress.step(f"converting for {worker.backend.title}")
    worker.require_converter()  # that it is missing is no fault of the model
    captured = model.captured
    record = {
        "path": str(captured.path),
        "inputs": [port.to_json() for port in captured.inputs],
        "shapes": captured.shapes,
        "examples_path": str(captured.examples_path),
        "op_libraries": captured.op_libraries,
    }
    folder = tempfile.mkdtemp(dir=setting.scratch.absolute())
    task = f"convert {setting.reference.subject.name}"
    try:
        reply = worker.call(task, "convert", model=record, folder=folder, plain=plain)
    except DriverError as error:
        place = unsupported.place_of(error.message, setting.reference)
        advice = "rewrite that step with other ops." if place else error.next_step
        raise ExportError(error.cause + place, advice) from None
    return Conversion(Path(reply["path"]), reply["inputs"])
