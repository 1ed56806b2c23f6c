"""Copies what each of inductor's kernels writes, and changes no fusion.

Inductor generates a Python function, `call`, with one line for each kernel. This steps through that function
with a trace hook, and after each such line copies the buffers on it whose contents are new. Which buffer a
kernel read is not known, so these taps have no parents.

All that rests on the spelling of generated code is in this file. If that changes, no kernel is found, and the
candidate shows only its outputs, which is a gap.
"""

from __future__ import annotations

import contextlib
import linecache
import re
import sys
import zlib
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch

from graphcheck.candidates.torch.records import Tap, Taps, TensorStore
from graphcheck.graph.ops import kind_of
from graphcheck.reference.calls import tensors_in
from graphcheck.tensors.convert import to_numpy

# A C++ kernel, a Triton kernel, a library's kernel, or one of torch's own ops.
_KERNEL = re.compile(
    r"\b(cpp_\w+|triton_\w+(?=\.run)|extern_kernels\.\w+|(?:torch\.ops|aten)\.[\w.]+)(?:\.run)?\("
)
_BUFFER = re.compile(r"\bbuf\d+\b")


class InductorTapper:
    """Taps one run of a module that has been compiled."""

    def __init__(self, store: TensorStore) -> None:
        self.taps = Taps()
        self.kernels = 0
        self._store = store
        self._contents: dict[int, int] = {}  # a checksum of what each address held when it was last copied

    @contextlib.contextmanager
    def tapping(self) -> Iterator[None]:
        """Tap the generated code that runs in the block."""
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    def add_input(self, name: str, tensor: torch.Tensor) -> None:
        self.taps.add(Tap(name, "input", self._store.save(tensor)))

    def add_output(self, name: str, tensor: torch.Tensor) -> None:
        self.taps.add(Tap(name, values=self._store.save(tensor), node=name, op="output"))
        self.taps.outputs.append(name)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        name = frame.f_code.co_name
        is_generated = "extern_kernels" in frame.f_globals and (
            name == "call" or name.startswith("partition_")
        )
        if not is_generated:
            return None
        finished_line = ""

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal finished_line  # the hook fires before a line runs, so after the one before it
            self._copy_results(finished_line, frame)
            finished_line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).partition("#")[0]
            return on_line

        return on_line

    def _copy_results(self, line: str, frame: FrameType) -> None:
        kernel = _KERNEL.search(line)
        if kernel is None or "assert_" in kernel[1]:
            return
        self.kernels += 1
        op = kernel[1].removesuffix(".default").rpartition(".")[2]
        node = f"{op}#{self.kernels}"
        # The name of a fused kernel lists every op that went into it, and into its neighbours.
        kind = kind_of("" if op.startswith(("cpp_", "triton_")) else op)
        for name in dict.fromkeys(_BUFFER.findall(line)):
            for tensor in tensors_in(frame.f_locals.get(name)):
                if self._is_new(tensor):
                    values = self._store.save(tensor)
                    self.taps.add(
                        Tap(f"{name}#{len(self.taps.taps)}", values=values, op=op, node=node, kind=kind)
                    )

    def _is_new(self, tensor: torch.Tensor) -> bool:
        """Say whether a buffer holds something else than before. Inductor reuses each for many results."""
        in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        checksum = zlib.crc32(np.ascontiguousarray(to_numpy(in_memory_order)).reshape(-1).view(np.uint8).data)
        is_new = self._contents.get(tensor.data_ptr()) != checksum
        self._contents[tensor.data_ptr()] = checksum
        return is_new
