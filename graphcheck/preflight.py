"""What can be checked and started before torch is imported, which takes seconds."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from graphcheck.errors import InputError
from graphcheck.loading import specs
from graphcheck.options import Options
from graphcheck.runtime import providers
from graphcheck.runtime.client import Worker, Workers

if TYPE_CHECKING:
    from graphcheck.dumps import Dump

# torch's idle threads spin for milliseconds after each op, on the cores that the worker and the comparison
# then need. This is about a tenth of a millisecond, which still bridges the ops of one forward pass.
_SPINS = 5000


def start_workers(options: Options, workers: Workers) -> list[Worker]:
    """Return a worker for each provider that the options name; they load while torch works."""
    if options.metric:
        from graphcheck.tensors import asked

        asked.parse(options.metric)  # a misspelling is refused before the export
    names = () if options.dump is not None else options.ep
    chosen = dict.fromkeys(providers.resolve(name, options.ep_options, options.ep_python) for name in names)
    return [workers.get(provider) for provider in chosen]


def open_dump(options: Options) -> Dump | None:
    """List the dump that the options name."""
    if options.dump is None:
        return None
    from graphcheck import dumps

    dump = dumps.open_dump(options.dump)
    if options.onnx is not None and dump.arranged:  # else the file is what gives the dump its shapes
        raise InputError("--onnx and --dump both name the thing to check.", "give one of them.")
    return dump


def begin(spec: str, options: Options, workers: Workers) -> Dump | None:
    """Refuse a missing file or a broken dump at once, and start the workers."""
    onnx = None if specs.on_hub(options.onnx or "") else options.onnx
    weights = options.weights and specs.weights_of(options.weights)[0]
    for path in (specs.file_of(spec)[0], onnx, options.inputs, weights):
        if path is not None and not Path(path).exists():
            raise InputError(f"{path} does not exist.", "check the path.")
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))
    start_workers(options, workers)
    return open_dump(options)
