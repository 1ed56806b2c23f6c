"""A torch module in a process of its own, as a `Runnable`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphcheck.candidates.torch.arguments import Arguments, arguments_for, without_compiling
from graphcheck.candidates.torch.process import ExecutorProcess
from graphcheck.candidates.torch.records import Tap, Taps
from graphcheck.candidates.torch.setup import Setup
from graphcheck.candidates.torch.survey import Survey
from graphcheck.errors import KernelCrash, ProviderCrash, ProviderError
from graphcheck.interface.candidate import Description, Observation, Refusal, Runnable
from graphcheck.interface.feeding import Feeds
from graphcheck.interface.ports import Interface, Origin
from graphcheck.loading.subject import Subject
from graphcheck.precision import FP32, POLICIES, Arithmetic
from graphcheck.reference import sampling
from graphcheck.reference.model import Reference
from graphcheck.results import RuntimeVersion
from graphcheck.runtime import tensor_files
from graphcheck.runtime.tensor_files import TensorFile
from graphcheck.tensors.trace import Trace, Traced


@dataclass(frozen=True, kw_only=True)
class TorchCandidate(Runnable):
    """The model itself in another setup, or a port of it in any setup."""

    reference: Reference
    subject: Subject  # that holds the module
    process: ExecutorProcess
    survey: Survey
    declared: Interface
    output_names: Mapping[str, str]  # where they are not the module's own
    steady_sizes: Mapping[tuple[str, int], int]  # of the axes that nothing says it takes at other sizes
    notices: Sequence[str]

    @property
    def setup(self) -> Setup:
        return self.process.placement.setup

    @property
    def label(self) -> str:
        return self.declared.name

    @property
    def provider(self) -> str:
        return self.setup.provider

    @property
    def interface(self) -> Interface:
        return self.declared

    @property
    def compiles(self) -> bool:
        return self.setup.compiled

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(
            floats=POLICIES[self.survey.floats],
            quantized=POLICIES[self.survey.quantized] if self.survey.quantized else None,
            computed=POLICIES["tf32"] if self.setup.tf32 else FP32,
            fast_convolutions=not self.setup.is_on_the_cpu,
        )

    def run(self, feeds: Feeds) -> Observation:
        try:
            files = self.process.call("run", self._arguments(feeds))
        except ProviderError as error:
            if isinstance(error, ProviderCrash) and not isinstance(error, KernelCrash):
                raise
            # A device, a narrow dtype or a compiler may simply lack a kernel.
            is_plain = self.setup == Setup()
            return Observation(refusal=Refusal(error, is_plain, self._is_at_another_size(feeds)))
        outputs = {self.output_names.get(name, name): _complex_as_pairs(file) for name, file in files.items()}
        return Observation(outputs, discard=functools.partial(tensor_files.discard, files))

    def tap(self, feeds: Feeds, sizes: Sequence[int]) -> Trace | None:
        ports = {path: port for port, path in self.feeding.paths.items()}
        taps = self.process.call("tap", self._arguments(feeds), ports)
        return None if taps is None else self._trace(taps)

    def describe(self) -> Description:
        runtime = RuntimeVersion("inductor" if self.setup.compiled else "torch", str(torch.__version__))
        return Description(runtime, placement={self.provider: 1}, notices=self.notices)

    def close(self) -> None:
        """Its kind ends the process. Until then that keeps what was compiled, and the module's own state."""

    def _arguments(self, feeds: Feeds) -> Arguments:
        """Return the sample as the module's call, with what differs from it, such as its own state."""
        own = self.reference.inputs(feeds.sample)
        changed = {}
        for port, array in feeds.arrays.items():
            path = self.feeding.paths.get(port, port)
            if path in own and not _is_the_same(array, own[path]):
                changed[path] = array
        sample = self.reference.with_inputs(feeds.sample, changed)
        return arguments_for(self.subject, self.reference.subject, sample)

    def _is_at_another_size(self, feeds: Feeds) -> bool:
        """Say whether a port is called at a size that it never promised. The model itself takes any."""
        if self.interface.origin is not Origin.FOREIGN:
            return False
        inputs = self.reference.inputs(feeds.sample)
        for (path, axis), size in self.steady_sizes.items():
            if path in inputs and inputs[path].shape[axis : axis + 1] != (size,):
                return True
        return False

    def _trace(self, taps: Taps) -> Trace:
        outputs = [self.output_names.get(name, name) for name in taps.outputs]
        names = []
        for tap in taps.taps:
            if tap.op == "output":
                names.append(self.output_names.get(tap.name, tap.name))
            elif tap.name in outputs:  # a cache has one name as an input and as an output
                names.append(f"{tap.name} as given")
            else:
                names.append(tap.name)
        tensors = [self._traced(tap, name, names) for tap, name in zip(taps.taps, names, strict=True)]

        modules = {tap.node: tap.place.modules[0] for tap in taps.taps if tap.place}
        has_the_models_names = self.interface.origin is Origin.CONVERTED
        module_of = modules.get if has_the_models_names else lambda node: None
        return _TorchTrace(tensors, outputs, taps.failed, module_of, noun=self.interface.noun, taps=taps)

    def _traced(self, tap: Tap, name: str, names: list[str]) -> Traced:
        values: Any
        if tap.values:
            values = _complex_as_pairs(tap.values)
        elif tap.dtype:
            values = _Parameter(without_compiling(self.subject.module).get_parameter(tap.name), tap.dtype)
        else:
            values = _Parameter(torch.zeros(0), torch.bool)
        return Traced(
            name,
            values.shape,
            values.dtype,
            values.read,
            node=tap.node,
            op=tap.op,
            role=tap.role,
            parents=None if tap.parents is None else tuple(names[parent] for parent in tap.parents),
            kind=tap.kind,
            place=tap.place,
        )


@dataclass(kw_only=True)
class _TorchTrace(Trace):
    taps: Taps

    @functools.cached_property
    def _constant(self) -> set[str]:
        return {tap.name for tap in self.taps.taps if not tap.varies}

    def varies(self, tensor: Traced) -> bool:
        return super().varies(tensor) and tensor.name not in self._constant

    def discard(self) -> None:
        tensor_files.discard({tap.name: tap.values for tap in self.taps.taps})


class _Parameter:
    """A weight as the other process runs it, read from the module in this one."""

    def __init__(self, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        self._tensor = tensor
        self._cast = dtype
        self.shape = (*tensor.shape, 2) if dtype.is_complex else tuple(tensor.shape)
        self.dtype = sampling.plain(torch.empty(0, dtype=dtype)).dtype

    def read(self) -> np.ndarray:
        return sampling.plain(self._tensor.detach().to(self._cast))


def _complex_as_pairs(file: TensorFile) -> TensorFile:
    """Return a tensor as the core holds it, where a complex number is a pair of floats."""
    if file.dtype.kind != "c":
        return file
    return dataclasses.replace(file, shape=(*file.shape, 2), stored_as=f"float{file.dtype.itemsize * 4}")


def _is_the_same(one: np.ndarray, other: np.ndarray) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype) and one.tobytes() == other.tobytes()
