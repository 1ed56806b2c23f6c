"""Chooses the kind of candidate from the options, for `compare`, `dump`, `zoo` and `ops` alike."""

from __future__ import annotations

import pkgutil

from graphcheck import backend_registry
from graphcheck.candidates.kind import Kind
from graphcheck.options import Options
from graphcheck.runtime.client import Workers

# The kind for each of `options.RUNTIMES`. It is imported only when it is chosen.
_KINDS = {
    "onnxruntime": "graphcheck.candidates.onnx.kind:OnnxKind",
    "torch": "graphcheck.candidates.torch.kind:TorchKind",
    "inductor": "graphcheck.candidates.torch.kind:TorchKind",
}
_DUMP = "graphcheck.candidates.dump.kind:DumpKind"
_BACKEND = "graphcheck.candidates.backend.kind:BackendKind"


def kind_for(options: Options, workers: Workers) -> Kind:
    """Return the kind that the options ask for. Its workers start now, and load while torch works."""
    if options.dump is not None:
        return pkgutil.resolve_name(_DUMP)(options, workers)
    # `Options` has already set the runtime by what `--against` names.
    if options.runtime in _KINDS:
        return pkgutil.resolve_name(_KINDS[options.runtime])(options, workers)
    return pkgutil.resolve_name(_BACKEND)(options, workers, backend_registry.find(options.runtime))
