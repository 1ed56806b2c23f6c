"""Which files an ONNX model keeps its weights in. Imports no torch."""

from __future__ import annotations

from pathlib import Path


def locations(path: Path) -> list[str]:
    """Return their names as the model spells them, which is relative to its folder."""
    import onnx

    model = onnx.load(path, format="protobuf", load_external_data=False)
    tensors = onnx.external_data_helper._get_all_tensors(model)
    return sorted({e.value for tensor in tensors for e in tensor.external_data if e.key == "location"})
