"""What every reader returns: a dump's tensors in execution order, read only when asked for."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck import layouts
from graphcheck.dumps.checks import COPY_AGAIN, UnsafeFile
from graphcheck.errors import InputError
from graphcheck.layouts import Shape
from graphcheck.results import Gap
from graphcheck.tensors.trace import Trace, Traced

_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "int8": "int8", "uint8": "int8"}
_LOW_SHARE = 0.25  # of the results, before a dump counts as computed in a low precision
# Ops that finish a layer, so that their operand resembles the layer's result and is not it.
_FINISHING = re.compile("bias|add|norm|relu|clip", re.IGNORECASE)

_name_of = functools.cache(lambda dtype: dtype.name)  # numpy works it out anew each time


@dataclass(eq=False, slots=True)
class Entry:
    """One tensor of a dump."""

    name: str  # unique in its dump, and the same in another run of the same model
    dtype: np.dtype
    stored_shape: Shape  # as in the file
    file: str
    load: Callable[[], np.ndarray] | None = None  # in the file's order; None where only statistics were kept
    role: str = "result"  # one of `Traced.role`; "scratch" is no activation, and "unknown" an op's lost file
    node: str = ""
    op: str = ""
    layout: str | None = None  # None for the logical order
    logical_shape: Shape | None = None  # where there is a layout, and the dump kept the shape
    groups: int = 1
    modules: tuple[str, ...] = ()  # as far as the dump tells
    source: str | None = None
    statistics: dict[str, float] | None = None  # as recorded: some of min, max, mean and norm
    parents: tuple[str, ...] | None = None
    problem: InputError | None = None  # why it cannot be read; then only its name and place are known
    packed: bool = False  # in an archive or in text, where damage shows only once it is read
    # What bare bytes leave open: "dtype" (and shape), "shape", the "order" of its axes, or "scale".
    bare: str = ""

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
    unread: list[Entry] = field(default_factory=list)  # those of `entries` with a problem move here
    lost_input: Entry | None = None  # the one of them that held the model's input
    unfinished: dict[str, str] = field(
        default_factory=dict
    )  # results just before the lost end of their layer
    ordered: bool = True  # False where the entries are not known to be in execution order
    arranged: bool = True  # False until `arranging` has given bare files their shapes and axis orders
    samples: list[Run] = field(default_factory=list)  # the same run's further samples
    sample: int = 0  # the number that the tool gave this one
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
        leading = itertools.takewhile(lambda entry: entry.problem or entry.role == "constant", self.entries)
        # Where no input is marked, it is the first op's operand.
        feeds = [entry for entry in self.entries if entry.role == "input"]
        feeds = feeds or [entry for entry in leading if entry.role in ("operand", "unknown")]
        self.lost_input = self.lost_input or next((entry for entry in feeds if entry.problem), None)
        self.unfinished = self.unfinished | {
            before.name: entry.name
            for before, entry in itertools.pairwise(self.results)
            if entry.problem and not before.problem and _FINISHING.search(entry.op)
        }
        self.unread = [*self.unread, *(entry for entry in self.entries if entry.problem)]
        self.entries = [entry for entry in self.entries if not entry.problem]

    @property
    def gaps(self) -> list[Gap]:
        """Name each tensor that could not be read, with the cause."""
        return [Gap(entry.name, entry.problem.clause) for entry in self.unread if entry.problem]

    @property
    def lost_results(self) -> int:
        return sum(entry.role in ("result", "unknown") for entry in self.unread)

    def but(self, **fields: Any) -> Dump:
        return dataclasses.replace(self, **{"notices": list(self.notices), **fields})

    def setting_aside(self, name: str) -> Dump:
        """Return the dump with an unfinished result as one more gap."""
        cause = f"it differs, as it would if it were only a step towards the lost {self.unfinished[name]}."
        problem = InputError(cause, COPY_AGAIN)
        kept = (entry for entry in self.entries if self.origins.get(entry.name) != name)
        return self.but(entries=[lost(entry, problem) if entry.name == name else entry for entry in kept])

    def comparable(self) -> Dump:
        """Return the dump without the tensors that fail when read, or refuse one that has no result left."""
        dump = self.but(entries=[*map(tried, self.entries)])
        if any(entry.load or entry.statistics for entry in dump.results):
            return dump
        if dump.unread and not dump.results:
            raise dump.nothing_compared()
        held = "results with neither values nor statistics" if dump.results else "only inputs or weights"
        raise InputError(
            f"{self.path} holds {held}, so there is nothing to compare.",
            "give the folder that holds the layers' results, or dump them with their values.",
        )

    def nothing_compared(self) -> InputError:
        """The error of a dump that has lost so many tensors that the rest show nothing."""
        first = next((entry for entry in self.unread if entry.role == "result"), self.unread[0])
        assert first.problem
        return InputError(
            f"Too little of {self.path} could be read to compare it. Of {len(self.unread)} unread "
            f"tensor{'s' * (len(self.unread) > 1)}, the first is {first.name}: {first.problem.cause}",
            first.problem.next_step,
        )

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
    stray: bool = False  # such files often lie beside a dump, as the inputs that were fed do
    series: str = ""  # the same for the samples of one run


def unread(name: str, problem: InputError, role: str = "result") -> Entry:
    """Return the entry that stands for a tensor that cannot be read."""
    if isinstance(problem, UnsafeFile):
        raise problem
    return Entry(name, np.dtype(np.uint8), (0,), "", role=role, problem=problem)


def attempt(name: str, describe: Callable[[], Entry], role: str = "result") -> Entry:
    """Describe a tensor. One that cannot be read does not cost the others."""
    try:
        return describe()
    except InputError as error:
        return unread(name, error, role)


def lost(entry: Entry, problem: InputError) -> Entry:
    """Return an entry as one that cannot be read after all."""
    return dataclasses.replace(unread(entry.name, problem, entry.role), node=entry.node, op=entry.op)


def tried(entry: Entry) -> Entry:
    """Return the entry once it is known to give numbers."""
    try:
        if entry.bare == "scale":
            raise InputError(
                f"{entry.file} holds quantized integers, without their scale.",
                "run again without --use_native_output_files.",
            )
        if entry.packed:
            entry.raw()
            entry.packed = False
    except InputError as error:
        return lost(entry, error)
    return entry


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
