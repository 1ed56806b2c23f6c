"""A backend's file as a `Runnable`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from graphcheck.candidates.backend import sparing
from graphcheck.candidates.backend.file import LoadedFile
from graphcheck.errors import KernelCrash, ProviderCrash, ProviderError
from graphcheck.interface.candidate import Description, Observation, Refusal, Runnable
from graphcheck.interface.feeding import Feeds
from graphcheck.interface.ports import Interface, Origin
from graphcheck.precision import POLICIES, Arithmetic
from graphcheck.reference.model import Case
from graphcheck.results import Gap, RuntimeVersion
from graphcheck.runtime import tensor_files
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.trace import Trace


@dataclass(frozen=True, kw_only=True)
class BackendCandidate(Runnable):
    """It has the capability `Optimizes`."""

    file: LoadedFile
    declared: Interface
    runtime: str  # as `--runtime` spells it
    steady_sizes: Mapping[tuple[str, int], int]  # of the model's axes that nothing but the file calls dynamic

    @property
    def label(self) -> str:
        return self.declared.name

    @property
    def provider(self) -> str:
        return f"{self.runtime}:{(self.file.worker.device or 'cpu').lower()}"

    @property
    def interface(self) -> Interface:
        return self.declared

    @property
    def arithmetic(self) -> Arithmetic:
        traits = self.file.traits
        return Arithmetic(
            floats=POLICIES[traits.floats],
            quantized=POLICIES[traits.quantized] if traits.quantized else None,
            computed=POLICIES[traits.computed],
            rough=traits.rough,
            fast_convolutions=traits.fast_convolutions,
            narrows_int64=traits.narrows_int64,
        )

    def run(self, feeds: Feeds) -> Observation:
        try:
            outputs = self.file.run(feeds.arrays)
        except ProviderError as error:
            if isinstance(error, ProviderCrash) and not isinstance(error, KernelCrash):
                raise
            return Observation(refusal=Refusal(error, at_undeclared_size=self._is_at_another_size(feeds)))
        return Observation(
            outputs, gaps=self._hidden_axes(feeds), discard=functools.partial(tensor_files.discard, outputs)
        )

    def tap(self, feeds: Feeds, sizes: Sequence[int]) -> Trace | None:
        try:
            return self.file.tap(feeds.arrays)
        except ProviderError as error:  # also a crash, since the file itself may run well
            self.file.untappable = self.file.untappable or error.cause
            return None

    def trace_as_deployed(self, case: Case, is_faithful: Callable[[Outputs], bool]) -> Trace:
        def is_faithful_as_read(outputs: Outputs) -> bool:
            return is_faithful(self.feeding.read(outputs))

        trace = sparing.tapped(self.file, self.feeds(case).arrays, is_faithful_as_read)
        return self.as_the_model_sees(trace, case)

    def describe(self) -> Description:
        worker = self.file.worker
        notices = [*self.file.traits.notices, *self.feeding.notices, *self.notices_of_defaults]
        if self.file.untappable:
            notices.append(self.file.untappable)
        return Description(
            RuntimeVersion(self.runtime, worker.version),
            versions=worker.converter_versions if self.interface.origin is Origin.CONVERTED else {},
            placement={self.provider: 1},
            notices=notices,
        )

    def close(self) -> None:
        self.file.close()

    def _hidden_axes(self, feeds: Feeds) -> list[Gap]:
        """Return a gap for each dynamic input of which nothing tells the dynamic axes, so none is probed."""
        gaps = []
        for port in self.interface.inputs if self.file.traits.hides_fixed_axes else ():
            shape, path = feeds.arrays[port.name].shape, self.feeding.paths.get(port.name)
            axes = range(len(shape))
            is_steady = all((path, axis) in self.interface.unpromised_axes for axis in axes)
            if any(port.largest) and is_steady and not any(port.has_room(shape, axis) for axis in axes):
                why = "the file does not say which axes are dynamic; give a sample of a smaller size"
                gaps.append(Gap(f"other sizes of {path}", why))
        return gaps

    def _is_at_another_size(self, feeds: Feeds) -> bool:
        """Say whether a call has a size that nobody asked for. A converter may open every axis by itself."""
        if self.feeding.convert:  # its axes are then not the model's
            return False
        for port, array in feeds.arrays.items():
            for axis, size in enumerate(array.shape):
                steady = self.steady_sizes.get((self.feeding.paths.get(port, port), axis), size)
                if size != steady:
                    return True
        return False
