"""Dumps a model's layers, from torch or from onnxruntime."""

from graphcheck.dumping.run import Request, compare_statistics, dump

__all__ = ["Request", "compare_statistics", "dump"]
