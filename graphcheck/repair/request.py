"""Refuses a call of `fix` that cannot succeed, before torch is imported."""

from __future__ import annotations

import math
import os
from pathlib import Path

from graphcheck.errors import InputError
from graphcheck.loading import specs
from graphcheck.options import ONNXRUNTIME, Options
from graphcheck.repair import writing

SECONDS = 600  # of a search, unless the user says otherwise


def check(model: object, options: Options, out: Path, seconds: float) -> None:
    if options.dump is not None:
        raise InputError(
            "A dump holds no graph to repair.", "give the ONNX file that it was made from with --onnx."
        )
    if options.runtime != ONNXRUNTIME:
        raise InputError("fix repairs ONNX files alone.", "run compare, which names the line to change.")
    if not 0 < seconds < math.inf:
        raise InputError(f"time_limit cannot be {seconds}.", "give a number of seconds, more than zero.")
    spec = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    reference = specs.file_of(spec)[0] if spec.lower().endswith(".onnx") else None
    if options.onnx is None or Path(options.onnx).is_file():  # of a hub's file, or a folder's, later
        writing.check(out, Path(given) if (given := options.onnx or reference) else None)
    if reference and reference.is_file():
        writing.spare(out, reference)
