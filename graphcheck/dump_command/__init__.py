"""Dumps a model's layers, from torch or from onnxruntime."""

from graphcheck.dump_command.run import DumpRequest, compare_statistics, dump

__all__ = ["DumpRequest", "compare_statistics", "dump"]
