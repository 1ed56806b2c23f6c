"""What every reader returns: a dump's tensors in execution order, read only when asked for."""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck import layouts
from graphcheck.errors import InputError
from graphcheck.layouts import Shape
from graphcheck.tensors.trace import Trace, Traced

_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "int8": "int8", "uint8": "int8"}
_LOW_SHARE = 0.25  # of the results, before a dump counts as computed in a low precision

_name_of = functools.cache(lambda dtype: dtype.name)  # numpy works it out anew each time


@dataclass(eq=False, slots=True)
class Entry:
    """One tensor of a dump."""

    name: str  # unique in its dump, and the same in another run of the same model
    dtype: np.dtype
    stored_shape: Shape  # as in the file
    file: str
    load: Callable[[], np.ndarray] | None = None  # in the file's order; None where only statistics were kept
    role: str = "result"  # one of `Traced.role`, or "scratch" for an output that is no activation
    node: str = ""
    op: str = ""
    layout: str | None = None  # None for the logical order
    logical_shape: Shape | None = None  # where there is a layout, and the dump kept the shape
    groups: int = 1
    modules: tuple[str, ...] = ()  # as far as the dump tells
    source: str | None = None
    statistics: dict[str, float] | None = None  # as recorded: some of min, max, mean and norm
    parents: tuple[str, ...] | None = None

    @property
    def shape(self) -> Shape | None:
        """The logical shape; None where the file has lost it."""
        return self.logical_shape if self.layout else self.stored_shape

    @property
    def dtype_name(self) -> str:
        return _name_of(self.dtype)

    def raw(self) -> np.ndarray:
        """Return the values in the file's order."""
        if self.load is None:
            raise InputError(
                f"{self.file} holds only statistics of {self.name}.", "dump again with tensors turned on."
            )
        return self.load()

    def read(self) -> np.ndarray:
        """Return the values in logical order, or in the file's where the logical shape is lost."""
        if self.layout and self.logical_shape is not None:
            return layouts.to_logical(self.raw(), self.layout, self.logical_shape, self.groups)
        return self.raw()


@dataclass
class Dump:
    """One run of one model on one device."""

    format: str
    path: Path
    entries: list[Entry]
    notices: list[str] = field(default_factory=list)  # grows when a read finds non-zero padding
    outputs: list[str] = field(default_factory=list)  # names of the model's outputs, where known
    calls: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # in msprobe's spelling
    data: dict[str, Entry] = field(default_factory=dict)  # by the `data_name` that calls use
    stated_precision: str | None = None
    _dirty: bool = False

    def __post_init__(self) -> None:
        taken: set[str] = set()
        repeats: Counter[str] = Counter()
        for entry in self.entries:  # an op in a loop runs several times
            name = entry.name
            while entry.name in taken:
                repeats[name] += 1
                entry.name = f"{name}#{repeats[name] + 1}"
            taken.add(entry.name)

    @property
    def results(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.role == "result"]

    @property
    def has_values(self) -> bool:
        """Whether any result was kept as more than statistics."""
        return any(entry.load for entry in self.results)

    @property
    def names_layouts(self) -> bool:
        """Whether an entry without a layout is known to be in logical order."""
        return self.format not in ("npy", "polygraphy", "onnx-test-data")

    @property
    def precision(self) -> str:
        """The arithmetic that the results' dtypes point to."""
        if self.stated_precision:
            return self.stated_precision
        kinds: Counter[str] = Counter()
        for dtype, count in Counter(entry.dtype for entry in self.results).items():
            if dtype.name in _PRECISIONS or dtype.kind == "f":
                kinds[_PRECISIONS.get(dtype.name, "fp32")] += count
        common = (low for low in ("int8", "bf16", "fp16") if kinds[low] > _LOW_SHARE * kinds.total())
        return next(common, "fp32")

    def read(self, data_name: str) -> np.ndarray:
        """Return the tensor that one of `calls` refers to."""
        if data_name not in self.data:
            raise InputError(f"{self.path} has no tensor {data_name}.", "dump again with tensors turned on.")
        return self.data[data_name].read()

    def values(self, entry: Entry) -> np.ndarray:
        """Return `entry.read()`, and note non-zero padding."""
        if entry.layout and entry.logical_shape is not None:
            return self.unblock(entry, entry.layout, entry.logical_shape)
        return entry.raw()

    def unblock(self, entry: Entry, layout: str, shape: Shape) -> np.ndarray:
        """Return the entry as a logical array of this shape, and note non-zero padding."""
        device = entry.raw()
        logical = layouts.to_logical(device, layout, shape, entry.groups)
        if device.size > logical.size and layouts.nonzero(device) > layouts.nonzero(logical):
            self.note_padding(entry)
        return logical

    def note_padding(self, entry: Entry) -> None:
        if not self._dirty:
            self._dirty = True
            self.notices.append(f"{entry.name} has non-zero padding, which is never compared.")

    def store(self) -> Trace:
        """Return the tensors as the candidate side of a comparison."""
        kept = [entry for entry in self.entries if entry.load and entry.role != "scratch"]
        return Trace([self._stored(entry) for entry in kept], list(self.outputs))

    def inputs(self) -> list[Traced]:
        """Return the model's inputs, or where none is marked, the operands that may be among them."""
        return [self._stored(entry) for entry in self.input_entries()]

    def input_entries(self) -> list[Entry]:
        marked = [entry for entry in self.entries if entry.role == "input" and entry.load]
        if marked or self.format == "graphcheck":
            return marked
        operands = (entry for entry in self.entries if entry.role == "operand" and entry.load)
        return [entry for entry in operands if entry.name not in self.origins]

    @functools.cached_property
    def origins(self) -> dict[str, str]:
        """For each operand that repeats a weight or an earlier tensor bit for bit, that tensor's name."""
        if not any(entry.role == "operand" and entry.load for entry in self.entries):
            return {}
        latest: dict[bytes, str] = {}
        origins = {}
        for entry in sorted(self.entries, key=lambda entry: entry.role != "constant"):
            if entry.load and entry.role != "scratch":
                bits = np.ascontiguousarray(entry.read()).reshape(-1).view(np.uint8)
                digest = hashlib.sha1(bits.data, usedforsecurity=False).digest()
                if entry.role == "operand" and digest in latest:
                    origins[entry.name] = latest[digest]
                else:
                    latest[digest] = entry.name
        return origins

    def steps_towards(self, names: set[str]) -> set[str]:
        """Name the other results that are steps towards these, such as the five that make a GELU."""
        inside: set[str] = set()
        feeding: set[str] = set()
        modules: set[str] = set()
        for entry in reversed(self.results):
            if entry.name in names:
                modules.update(entry.modules)
            elif entry.name in feeding or modules.intersection(entry.modules):
                inside.add(entry.name)
            else:
                continue
            feeding.update(entry.parents or ())
        return inside

    def _stored(self, entry: Entry) -> Traced:
        lost = entry.shape is None
        return Traced(
            entry.name,
            entry.stored_shape if entry.shape is None else entry.shape,
            entry.dtype,
            functools.partial(self.values, entry),
            entry.node,
            entry.op,
            entry.role,
            entry.parents,
            entry.layout if lost else None,
        )


@dataclass(frozen=True)
class Run:
    """A dump that a reader has recognized, and not yet opened."""

    path: str  # what the user passes to pick this one
    open: Callable[[], Dump]


def set_layout(entry: Entry, layout: str) -> bool:
    """Give an entry the layout that its file names; False if its shape cannot be in that layout."""
    padded = layouts.padded_shape(entry.stored_shape, layout)
    if layouts.pads(layout):
        weight = (
            layout.startswith("FRACTAL_Z") and len(entry.stored_shape) == 4 and entry.stored_shape[2] == 16
        )
        if padded is None and not weight:
            return False
        entry.layout = layout
        if weight and entry.role == "operand":
            entry.role = "constant"
    elif padded is not None:  # vendors also label a bias NHWC
        entry.layout, entry.logical_shape = layout, padded
    return True
