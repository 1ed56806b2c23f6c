"""All that the aligner sees of a candidate: tensors in execution order, read only when needed."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphcheck.results import Place


class Op(enum.Flag):
    """What an op does, whatever its maker calls it."""

    OTHER = 0
    REARRANGES = enum.auto()  # keeps every element of its first operand
    EXPANDS = enum.auto()
    MEASURES = enum.auto()  # reads only a shape
    SIZED = enum.auto()  # takes sizes, which an export may freeze
    CONSTANT = enum.auto()
    PRODUCT = enum.auto()
    ATTENDS = enum.auto()  # a whole attention, with its rotation and its cache, in one node
    RECURS = enum.auto()  # a convolution or a linear attention, with its state, in one node
    CACHES = enum.auto()  # a further result of either sort of node
    ROUTES = enum.auto()  # chooses experts, runs them and mixes their results, in one node
    NORM = enum.auto()
    AFFINE = enum.auto()  # scales or shifts each element
    SORTS = enum.auto()
    BRANCHES = enum.auto()  # holds a graph of its own
    DRAWS = enum.auto()
    TRAINING = enum.auto()  # is in training mode
    QUANTIZED = enum.auto()  # makes, reads or computes with scaled integers
    QUANTIZES = enum.auto()
    DEQUANTIZES = enum.auto()
    SCALED_BIAS = enum.auto()  # keeps its bias at the scale of its operand
    SUPPLIED = enum.auto()  # no op of the candidate: the user's own code made this input for it

    @classmethod
    def by_table(cls, table: Mapping[Op, str], fits: Callable[[str], object]) -> Op:
        """Return all the kinds together whose entry in a table `fits` an op."""
        kind = cls.OTHER
        for each, entry in table.items():
            if fits(entry):
                kind |= each
        return kind


@dataclass(frozen=True, eq=False)
class Traced:
    """One tensor of a tapped graph or of a dump."""

    name: str  # unique in its trace
    shape: tuple[int, ...]  # of what `read` returns
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    node: str = ""  # the node or op that made it
    op: str = ""  # that node's type, as its maker spells it
    # "result", "input" (of the model), "constant" (a weight), "operand" (an op's recorded input),
    # or "untapped" (only its place in the graph is known)
    role: str = "result"
    # Names of the tensors that its node read; None where there is no graph.
    parents: tuple[str, ...] | None = None
    # A name from `graphcheck.layouts` if `read` is in device order with the logical shape lost.
    layout: str | None = None
    provider: str | None = None
    kind: Op = Op.OTHER
    replaceable: bool = False  # `Trace.run_on` takes other values for it
    place: Place | None = None  # of its op, in a candidate that has source code
    handed_on: Callable[[np.ndarray], np.ndarray] | None = None  # makes its values those that its readers get
    glimpse: np.ndarray | None = None  # its sampled elements, where they were taken to spare a `read`


@dataclass(frozen=True, eq=False)
class Stored:
    """A weight that is kept in a few bits, as a matrix whose rows are cut into blocks with a scale each."""

    name: str
    node: str  # the first that reads it
    shape: tuple[int, int]
    read: Callable[[slice], np.ndarray]  # some rows, as the numbers that they stand for
    bits: int
    block: int  # 0 where the whole has one scale
    epsilon: float = 0.0  # the relative step of a small float
    gathered: bool = False  # rows are looked up in it, as in an embedding
    experts: int = 0  # whose matrices lie one under another in it


@dataclass
class Trace:
    """All tensors of one run."""

    tensors: list[Traced] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)  # names of the model's outputs, where known
    failed: str | None = None  # the node that refused the sample, and so ended the run
    module_of: Callable[[str], str | None] = lambda node: None  # as the exporter noted it
    stored: Sequence[Stored] = ()
    noun: str = "graph"  # what messages call the candidate, as in "the graph has no node for this step"

    @property
    def has_source(self) -> bool:
        """Whether its ops have lines of their own, as in a torch module, and were not converted."""
        return any(tensor.place for tensor in self.tensors)

    @property
    def is_of_one_run(self) -> bool:
        """False once a tensor that was dropped for room has been computed again, with other values."""
        return True

    def results(self) -> dict[str, Traced]:
        """Return the model's outputs, as far as they were computed."""
        by_name = {item.name: item for item in self.tensors}
        return {name: by_name[name] for name in self.outputs if name in by_name}

    def with_tensors(self, tensors: list[Traced]) -> Trace:
        """Return the same run, with other descriptions of its tensors."""
        trace = copy.copy(self)
        trace.tensors = tensors
        return trace

    def varies(self, tensor: Traced) -> bool:
        """Say whether a tensor is one of the candidate's own, and depends on an input or a random draw."""
        return tensor.role in ("input", "result")

    def run_on(self, values: Mapping[str, np.ndarray]) -> Trace | None:
        """Return the run in which the readers of some tensors get other values; None if it cannot be made.

        It has the same tensors in the same order, and the named ones still hold what was computed for them.
        """
        return None

    def keep(self, names: Iterable[str]) -> None:
        """Let these tensors be the last to be dropped for room."""

    def discard(self) -> None:
        """Free what holds the values, which will not be read again."""
