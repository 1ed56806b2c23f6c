"""What can be checked and started before torch is imported, which takes seconds."""

from __future__ import annotations

import os
from pathlib import Path

from graphcheck.candidates import registry, saving
from graphcheck.candidates.kind import Kind
from graphcheck.errors import InputError
from graphcheck.loading import specs
from graphcheck.options import Options
from graphcheck.runtime.client import Workers

# torch's idle threads spin for milliseconds after each op, on the cores that the worker and the comparison
# then need. This is about a tenth of a millisecond, which still bridges the ops of one forward pass.
_SPINS = 5000


def start(options: Options, workers: Workers) -> Kind:
    """Return the kind of candidate that the options name, with its workers loading while torch works."""
    if options.metric:
        from graphcheck.tensors import asked

        asked.parse(options.metric)  # a misspelling is refused before the export
    saving.check(options)
    return registry.kind_for(options, workers)


def begin(spec: str, options: Options, workers: Workers) -> Kind:
    """The same for a command, which first refuses a file that is missing."""
    paths = [specs.file_of(spec)[0], options.inputs]
    if options.onnx is not None and not specs.on_hub(options.onnx):
        paths.append(options.onnx)
    if options.weights:
        paths.append(specs.weights_of(options.weights)[0])
    if isinstance(options.against, str):
        paths.append(specs.file_of(options.against)[0])
    for path in paths:
        if path is not None and not Path(path).exists():
            raise InputError(f"{path} does not exist.", "check the path.")
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))
    return start(options, workers)
