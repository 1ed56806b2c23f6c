"""The side that is checked. This is all that `check/` knows of an ONNX file, a dump or a torch module.

A candidate answers two questions about a call. `observe` gives its outputs exactly as its users get them, and
the verdict on the outputs rests on those alone. `trace` gives every tensor on the way there, which may take
another, tapped run; that is what places a fault.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np

from graphcheck.errors import GraphcheckError, KernelCrash, ProviderCrash
from graphcheck.interface import converting, output_forms
from graphcheck.interface.feeding import Call, Feeding, Feeds, Misfit
from graphcheck.interface.ports import Interface
from graphcheck.precision import Arithmetic
from graphcheck.reference.model import Case
from graphcheck.results import Gap, RuntimeVersion
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.trace import Trace


@dataclass(frozen=True)
class Refusal:
    """A candidate stopped with an error on a call."""

    error: GraphcheckError
    # It was loaded, on kernels that have every op. So the error is its own even if it has never run.
    is_conclusive: bool = False
    # The call has a size that nothing says the candidate takes. A torch module declares no axes.
    at_undeclared_size: bool = False

    @property
    def message(self) -> str:
        return self.error.cause

    @property
    def is_traceable(self) -> bool:
        """Whether a trace can show where it stopped."""
        return not isinstance(self.error, Misfit | ProviderCrash)

    def is_a_fault(self, *, has_run: bool, on_probe: bool = False) -> bool:
        """Say whether it shows the candidate to be wrong, and not the check to be impossible."""
        if isinstance(self.error, ProviderCrash):  # memory or a device may fail whatever the candidate is
            return isinstance(self.error, KernelCrash) and on_probe
        # On the first sample, other inputs mean another model's file, and a vendor may lack a kernel.
        return has_run or on_probe or self.is_conclusive


@dataclass(frozen=True)
class Observation:
    """What a candidate did on one call, as it is deployed: its outputs, or else a refusal."""

    outputs: Outputs = field(default_factory=dict)
    refusal: Refusal | None = None
    gaps: Sequence[Gap] = ()  # what it could not show
    discard: Callable[[], None] = lambda: None  # frees the outputs, which will not be read again

    def required(self) -> Outputs:
        """Return the outputs, or raise the refusal's error."""
        if self.refusal:
            raise self.refusal.error
        return self.outputs


@dataclass(frozen=True)
class Description:
    """What a report says about a candidate, once it has run."""

    runtime: RuntimeVersion | None = None
    versions: Mapping[str, str] = field(default_factory=dict)  # of further libraries that its result rests on
    placement: Mapping[str, int] = field(default_factory=dict)  # how many nodes each provider ran
    notices: Sequence[str] = ()
    cached: bool = False  # its conversion came from the cache


class Candidate(Protocol):
    """What every kind of candidate can do."""

    @property
    def label(self) -> str:
        """What reports call it, such as "dynamo export"."""

    @property
    def provider(self) -> str | None:
        """What it runs on, if that is known."""

    @property
    def arithmetic(self) -> Arithmetic:
        """What it declares, and what it really computes in."""

    def observe(self, case: Case) -> Observation:
        """Return its outputs as deployed, or its refusal."""

    def trace(self, case: Case) -> Trace | None:
        """Return all of its tensors; None if it shows only its outputs, which is a gap."""

    def describe(self) -> Description:
        """Return what a report says about it."""

    def close(self) -> None:
        """Free its memory. What it has returned stays readable, and a further call opens it again."""


@dataclass(frozen=True, kw_only=True)
class Runnable(Candidate, abc.ABC):
    """A candidate that takes new inputs, as all but a dump do.

    A kind supplies `interface`, `run` and `tap`, which know only its own ports. The fields say how those
    ports meet the model; `check/` fills them in, on a copy.
    """

    feeding: Feeding = field(default_factory=Feeding)
    # Outputs that only the candidate itself reads again, each with the model's output that it should be.
    cache: Mapping[str, str | None] = field(default_factory=dict)
    # The model's Python numbers that it has no input for, each with its value in the first sample.
    frozen: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    @abc.abstractmethod
    def interface(self) -> Interface:
        """Its ports, their dynamic axes, and its state."""

    @abc.abstractmethod
    def run(self, feeds: Feeds) -> Observation:
        """Return its outputs as deployed. An error of the runtime is a refusal."""

    @abc.abstractmethod
    def tap(self, feeds: Feeds, sizes: Sequence[int]) -> Trace | None:
        """Return all of its tensors. `sizes` are the bytes of the reference's results, a guide to its own."""

    @property
    def compiles(self) -> bool:
        """Whether its runtime compiles it again for each size and each set of taps, which is slow."""
        return False

    @property
    def notices_of_defaults(self) -> list[str]:
        """A sentence for each port that gets none of the model's inputs."""
        unfed = [name for name in self.interface.input_names if name not in self.feeding.paths]
        return [f"The file's input {name} got its usual default." for name in unfed]

    def fed(self, feeding: Feeding) -> Self:
        """Return it with another feeding."""
        return dataclasses.replace(self, feeding=feeding)

    def feeds(self, call: Call) -> Feeds:
        """Return its inputs for a call of the model, or raise `Misfit`."""
        return self.feeding.feeds(self.interface, call)

    def observe(self, call: Call) -> Observation:
        try:
            feeds = self.feeds(call)
        except Misfit as error:
            return Observation(refusal=Refusal(error))
        return self._in_the_models_forms(self.run(feeds))

    def trace(self, case: Case) -> Trace | None:
        trace = self.tap(self.feeds(case), case.sizes)
        return trace and self.as_the_model_sees(trace, case)

    def as_the_model_sees(self, trace: Trace, case: Case) -> Trace:
        """Return one of its traces, made to start with the model's inputs and to end in the model's forms."""
        if self.feeding.convert:
            converting.start_from_the_model(trace, self.feeding, case.inputs)
        output_forms.end_as_the_model(trace, self.feeding.output_forms)
        return trace

    def repeat(self, call: Call, count: int) -> Iterator[Outputs]:
        """Yield the outputs of so many more runs, for their random draws. Each lasts until the next."""
        feeds = self.feeds(call)
        for _ in range(count):
            observation = self._in_the_models_forms(self.run(feeds))
            yield observation.required()
            observation.discard()

    def _in_the_models_forms(self, observation: Observation) -> Observation:
        return dataclasses.replace(observation, outputs=self.feeding.read(observation.outputs))
