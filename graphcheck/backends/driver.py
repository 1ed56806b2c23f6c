"""What a runtime supplies. A `Driver` converts and loads files, and an `Executable` runs and taps one.

Both live in a worker process, so they may crash. Whatever they raise becomes a message. They deal in arrays
alone: pairing, limits, stages and reports are the same for every runtime.
"""

from __future__ import annotations

import abc
import importlib.util
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck.backend_registry import Backend
from graphcheck.tensors.port import Port
from graphcheck.tensors.trace import Op

__all__ = [
    "Backend",
    "BadFile",
    "Captured",
    "Driver",
    "Executable",
    "FileWeight",
    "NoDevice",
    "NodeResult",
    "Op",
    "Port",
    "Scale",
    "TappedRun",
    "Traits",
]

Arrays = Mapping[str, np.ndarray]


class BadFile(Exception):
    """A file is cut short, lacks its weights, or is of another format."""


class NoDevice(Exception):
    """The device that was asked for is not there. The message says which ones are."""


@dataclass(frozen=True)
class Captured:
    """A model for a converter. It takes only tensors, by position, and returns one or a tuple of them."""

    path: Path  # `.pt` of a trace, `.pt2` of an exported program, or `.onnx`
    inputs: Sequence[Port]  # a dynamic axis has a name; the ports' own names are free of punctuation
    # The inputs' shapes in each sample that has other ones. The first is the sample that was captured.
    shapes: Sequence[Sequence[tuple[int, ...]]]
    examples_path: Path
    op_libraries: Sequence[str] = ()  # the namespaces of its ops beside torch's, such as torchvision

    def to_json(self) -> list[Any]:
        ports = [port.to_json() for port in self.inputs]
        return [str(self.path), ports, self.shapes, str(self.examples_path), self.op_libraries]

    @classmethod
    def from_json(cls, record: list[Any]) -> Captured:
        path, ports, samples, examples_path, op_libraries = record
        shapes = [[tuple(shape) for shape in sample] for sample in samples]
        return cls(
            Path(path), [Port.from_json(port) for port in ports], shapes, Path(examples_path), op_libraries
        )

    def load(self) -> Any:
        """Return the `ScriptModule` or the `ExportedProgram`."""
        import torch

        for library in self.op_libraries:  # which registers its ops; loading names any that is missing
            if importlib.util.find_spec(library):
                importlib.import_module(library)
        return torch.export.load(self.path) if self.path.suffix == ".pt2" else torch.jit.load(self.path)

    def examples(self) -> tuple[Any, ...]:
        """Return the tensors that it was captured with."""
        import torch

        return tuple(torch.load(self.examples_path, weights_only=True))


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a loaded file declares, and what its runtime makes of it. Precisions go by their usual names."""

    inputs: Sequence[Port]  # a quantized one is float32 here; one that declares no sizes has no shape
    outputs: Sequence[str]  # in order, each with a name of its own
    named_outputs: Sequence[str] = ()  # those whose names somebody chose, and no converter made up
    floats: str = "fp32"  # the type of most weights; only the layers that show it are held to its limits
    quantized: str | None = None  # likewise, for the layers that have a quantized op or weight
    computed: str = "fp32"  # what the runtime may do to any op on this device, whatever the file declares
    rough: bool = False  # it also sums in 16 bits, and reads activations from tables
    fast_convolutions: bool = False  # it may convolve by Winograd's method or by FFT
    narrows_int64: bool = False  # by the format's custom, an output that is int64 in the model may be int32
    is_plain: bool = False  # it runs on the plain kernels already
    channels_last: bool = False  # by the format's custom, inputs and outputs may have their channels last
    lacks_unit_axes: bool = False  # the format does not keep an output's axes of size 1
    hides_fixed_axes: bool = False  # the format calls every axis of an input dynamic if one of them is
    notices: Sequence[str] = ()  # sentences for the report


@dataclass(frozen=True)
class Scale:
    """How the integers of a whole tensor stand for numbers: `(integer - zero_point) * step`."""

    step: float
    zero_point: int
    dtype: str  # of the integers, such as "int8"


@dataclass(frozen=True)
class NodeResult:
    """One tensor that a node computed, in whatever axis order the runtime keeps it."""

    name: str  # unique among the inputs, the weights and the results
    values: np.ndarray | None  # None where only its place in the graph is known
    op: str  # the node's type, as its maker spells it
    parents: Sequence[str]  # the inputs, weights and earlier results that the node read, in its own order
    kind: Op = Op.OTHER
    node: str = ""  # what reports call the node; by default, the result's name
    scale: Scale | None = None  # that it is rounded to. Integer values are read through it.


@dataclass(frozen=True)
class FileWeight:
    """A constant of the file, as the numbers that it stands for. One that is kept in fp16 has that dtype."""

    name: str
    values: np.ndarray
    bits: int = 0  # of each number, if it is quantized
    block: int = 0  # so many numbers along the last axes share a scale; 0 where all do
    gathered: bool = False  # rows are looked up in it, as in an embedding


@dataclass(frozen=True)
class TappedRun:
    """Every tensor of one run."""

    results: Iterable[NodeResult]  # in execution order; each is stored before the next is asked for
    outputs: Mapping[str, str]  # for each of the file's outputs, the result, input or weight that it is


class Executable(abc.ABC):
    """A loaded file. Feeds and outputs are real numbers: it quantizes and dequantizes them itself."""

    @abc.abstractmethod
    def traits(self) -> Traits:
        """Return what is read from the file and the runtime."""

    @abc.abstractmethod
    def run(self, feeds: Arrays) -> Arrays:
        """Return the outputs exactly as a user of the runtime gets them. No run depends on an earlier one."""

    def tap(self, feeds: Arrays, only: Collection[str] | None = None) -> TappedRun:
        """Return every tensor. If this fails, the outputs are still checked, and the report has a gap.

        Where a tap stops a fusion, results that are not among `only` should be left without values.
        """
        raise NotImplementedError("its driver cannot read inner tensors")

    def weights(self) -> Iterable[FileWeight]:
        """Return the constants that results name as their parents."""
        return ()

    def expose(self, result: str, folder: Path) -> tuple[str, str]:
        """Write the file into a reproducer's folder, and return the first two arguments of its script.

        That is `run(path, tensor, feeds, device, plain)` in `Backend.script`, which returns this result in
        real numbers. The path is a name within the folder.
        """
        raise NotImplementedError("its driver writes no reproducers")


class Driver(abc.ABC):
    """One runtime on one device. Making it imports the runtime, and raises `NoDevice` if that is absent."""

    def __init__(self, device: str | None) -> None:
        self.device = device

    @abc.abstractmethod
    def version(self) -> str:
        """Return the runtime's."""

    @abc.abstractmethod
    def load(self, path: Path, *, plain: bool) -> Executable:
        """Return a file, ready to run at the runtime's defaults, or else on its `plain` kernels."""

    def import_converter(self) -> Mapping[str, str]:
        """Import all that `convert` needs, and return the versions. This goes on while the model loads."""
        return {}

    def convert(self, model: Captured, folder: Path, *, plain: bool) -> Path:
        """Write a model into a folder, at the converter's defaults, or else for the `plain` kernels.

        Return the file, whose inputs and outputs are the model's, in their order.
        If an error names an op as torch does, such as `aten::cummax`, the report names its module.
        """
        raise NotImplementedError("its driver has no converter")
