"""Chooses the kind of candidate from the options, for `compare`, `dump`, `zoo` and `ops` alike."""

from __future__ import annotations

import pkgutil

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


def kind_for(options: Options, workers: Workers) -> Kind:
    """Return the kind that the options ask for. Its workers start now, and load while torch works."""
    # `Options` has already made the runtime "torch" where `--against` names a MODEL.
    path = _DUMP if options.dump is not None else _KINDS[options.runtime]
    return pkgutil.resolve_name(path)(options, workers)
