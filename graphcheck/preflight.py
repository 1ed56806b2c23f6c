"""What can be checked and started before torch is imported, which takes seconds."""

from __future__ import annotations

from pathlib import Path

from graphcheck.errors import InputError
from graphcheck.loading import specs
from graphcheck.options import Options
from graphcheck.runtime import providers
from graphcheck.runtime.client import Worker, Workers


def start_workers(options: Options, workers: Workers) -> list[Worker]:
    """Return a worker for each provider that the options name; they load while torch works."""
    names = () if options.dump is not None else options.ep
    chosen = dict.fromkeys(providers.resolve(name, options.ep_options, options.ep_python) for name in names)
    return [workers.get(provider) for provider in chosen]


def begin(spec: str, options: Options, workers: Workers) -> None:
    """Refuse a missing file or a broken dump at once, and start the workers."""
    for path in (specs.file_of(spec)[0], options.onnx, options.inputs, options.weights):
        if path is not None and not Path(path).exists():
            raise InputError(f"{path} does not exist.", "check the path.")
    if options.dump is not None:
        from graphcheck.dumps import open_dump

        open_dump(options.dump)
    start_workers(options, workers)
