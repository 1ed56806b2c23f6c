"""Torch to ONNX, as the user's own `torch.onnx.export` call would do it."""

from graphcheck.candidates.onnx.export.exporting import Exported, export

__all__ = ["Exported", "export"]
