"""Spares the exporter from rebuilding, for every model, a table that never changes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock


@contextlib.contextmanager
def exporter_tables_kept() -> Iterator[None]:
    """Build onnxscript's table of translations once in the block. A torch that differs is merely slower."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, AttributeError):
            from torch.onnx._internal.exporter._registration import onnxscript_apis

            table = functools.cache(onnxscript_apis.get_torchlib_ops)
            stack.enter_context(mock.patch.object(onnxscript_apis, "get_torchlib_ops", table))
        yield
