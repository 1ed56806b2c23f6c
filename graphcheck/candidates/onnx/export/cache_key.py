"""The key of an export: all that could change the graph and is known before it is made.

Neither the key nor the `footprint` sees the clock, or what native code alone reads or holds. Within one
process they also miss an assignment to a plain global of torch outside its exporters, and one to a library's
object whose name is computed. Each matters only if it changes the export and not the eager run.
"""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from graphcheck.candidates.onnx.export import registered
from graphcheck.candidates.onnx.export.fingerprint import Fingerprint
from graphcheck.loading import reading, sources
from graphcheck.loading.subject import Subject


def key_of(subject: Subject, settings: Any, trace: str) -> str | None:
    """Return the key, or None where one could not be trusted.

    Args:
        subject: The model and its samples.
        settings: Whatever else the export is given.
        trace: A digest of the eager run's ops.
    """
    program = subject.program
    model = subject.module if program is None else (str(program), program.state_dict, program.constants)
    digest = Fingerprint()
    try:
        # The tracer freezes values as well as shapes, so the inputs count whole.
        samples = [(sample.args, sample.kwargs) for sample in (*subject.samples, *subject.unlike)]
        digest.add([model, samples, subject.arg, settings, trace])
        digest.add([registered.custom_code(), registered.switches()])
    except Exception:  # `Opaque`, or whatever an unusual object raises: the model is then exported afresh
        return None
    users_files = digest.files | sources.loaded()
    named_variables = sorted((name, value) for name, value in os.environ.items() if name in digest.words)
    surroundings = (reading.digests(users_files), reading.variables(users_files), named_variables)
    digest.add(
        [surroundings, sources.installed(), sys.version, str(torch.__version__), torch.get_default_dtype()]
    )
    return digest.hexdigest()
