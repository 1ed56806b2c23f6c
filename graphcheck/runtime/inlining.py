"""A copy of a graph with its weights inside, for providers that cannot read external data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from graphcheck import disk
from graphcheck.files import StrPath

_MOST_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the framing


@contextlib.contextmanager
def inlined(path: StrPath, data_dir: StrPath | None) -> Iterator[Path | None]:
    """Yield the copy; None if the weights are inside already, or are too large for one file."""
    import onnx
    from onnx import external_data_helper as external

    model = onnx.load_model(path, load_external_data=False)
    if outside := [*filter(external.uses_external_data, external._get_all_tensors(model))]:
        folder = Path(data_dir or Path(path).parent)
        places = map(external.ExternalDataInfo, outside)
        size = sum(place.length or (folder / place.location).stat().st_size for place in places)
    if not outside or size + model.ByteSize() > _MOST_BYTES:
        yield None
        return
    external.load_external_data_for_model(model, str(folder))
    with disk.scratch_folder() as scratch:
        onnx.save_model(model, copy := scratch / "inlined.onnx")
        del model, outside
        yield copy
