"""A dump holds one run, has no graph, and may lack layers."""

from __future__ import annotations

import collections
import dataclasses
from dataclasses import dataclass, field

from graphcheck import layouts
from graphcheck.dumps.dump import Dump
from graphcheck.graph.ops import kind_of
from graphcheck.interface.candidate import Candidate, Description, Observation
from graphcheck.options import Options
from graphcheck.precision import POLICIES, Arithmetic, Tolerance
from graphcheck.reference.model import Case
from graphcheck.results import Gap
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.trace import Trace


@dataclass(frozen=True)
class DumpCandidate(Candidate):
    """Whatever the case, it gives the run that it holds."""

    dump: Dump
    options: Options
    in_series: bool = False  # it is one of several samples, so its number says which
    outputs: Outputs = field(default_factory=dict)  # most formats mark none, so aligning finds them

    @property
    def label(self) -> str:
        return str(self.options.dump)

    @property
    def provider(self) -> None:
        return None

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(computed=POLICIES[self.dump.precision])

    @property
    def tolerance(self) -> Tolerance:
        return self.arithmetic.tolerance(self.options)

    @property
    def gaps(self) -> list[Gap]:
        """The tensors that could not be read, and the options that a dump cannot honour."""
        flags = ["--probe"] if self.options.probe else []
        flags += self.options.flags_of_onnxruntime
        why = "a dump holds one run, and cannot be run again"
        return [*self.dump.gaps, *(Gap(flag, why) for flag in flags)]

    def observe(self, case: Case) -> Observation:
        return Observation(self.outputs, gaps=self.gaps)

    def trace(self, case: Case) -> Trace:
        stored = self.dump.store()
        guessed = {} if self.dump.names_layouts else _likeliest_layouts(stored, case)
        tensors = []
        for tensor in stored.tensors:
            layout = tensor.layout or guessed.get(tensor.shape)
            tensors.append(dataclasses.replace(tensor, layout=layout, kind=kind_of(tensor.op)))
        return Trace(tensors, stored.outputs)

    def describe(self) -> Description:
        return Description(notices=self.dump.notices)

    def close(self) -> None:
        """Nothing is held open."""


def _likeliest_layouts(trace: Trace, case: Case) -> dict[layouts.Shape, str]:
    """Return a layout for each shape that names none, and that only blocking fits to the model's tensors."""
    model_shapes = {shape for shape in case.shapes if len(shape) > 1}
    device_shapes = {tensor.shape for tensor in trace.tensors if not tensor.layout and len(tensor.shape) > 3}
    fitting = collections.defaultdict(set)
    for device_shape in device_shapes - model_shapes:
        for shape in model_shapes:
            for name in filter(layouts.pads, layouts.fitting(device_shape, shape)):
                fitting[device_shape].add(name)

    # One device writes few layouts, so the one that explains most shapes is the likeliest.
    votes = collections.Counter(name for names in fitting.values() for name in names)

    def rank(name: str) -> tuple[int, int]:
        return -votes[name], layouts.NAMES.index(name)

    return {shape: min(names, key=rank) for shape, names in fitting.items()}
