"""Dumps a model's layers, from torch or from onnxruntime."""

from graphcheck.dump_command.run import DumpRequest, compare_statistics, dump, dump_into

__all__ = ["DumpRequest", "compare_statistics", "dump", "dump_into"]
