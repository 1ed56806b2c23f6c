"""Turns one call of the model into the inputs of a candidate."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from graphcheck.errors import InputError
from graphcheck.interface import output_forms
from graphcheck.interface.assignments import USUAL_DEFAULTS, Inputs, fits
from graphcheck.interface.output_forms import OutputForm
from graphcheck.interface.ports import Interface
from graphcheck.loading.subject import Sample
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.port import Port

OWN = "(its own)"  # in place of a path, for a port that gets none of the model's inputs


class Call(Protocol):
    """One call of the model, whether or not it has been recorded as a `Case`."""

    @property
    def label(self) -> str: ...
    @property
    def sample(self) -> Sample: ...
    @property
    def inputs(self) -> Inputs: ...  # the sample's tensors and numbers, by their paths


class Misfit(InputError):
    """A call is not of the types and shapes that the candidate declares."""


@dataclass(frozen=True)
class Feeds:
    """What a candidate runs on."""

    arrays: Inputs  # by port, in its declared dtype
    sample: Sample  # that they come from; a candidate that `takes_any_call` puts them back into it


@dataclass(frozen=True)
class Feeding:
    """How the model's inputs reach a candidate's ports. It is settled once, and holds for every call."""

    paths: Mapping[str, str] = field(default_factory=dict)  # the model's input for each port
    # Gives the arrays by port, where they are not simply the model's.
    convert: Callable[[Call], Inputs] | None = None
    notices: Sequence[str] = ()
    # For each port that `to_onnx_inputs` supplies, the model's inputs that it depends on.
    hooked: Mapping[str, Sequence[str]] = field(default_factory=dict)
    moves_channels: bool = False  # some port takes an input with its channels last
    output_forms: Mapping[str, OutputForm] = field(default_factory=dict)  # where they are not the model's

    def read(self, outputs: Outputs) -> Outputs:
        """Return a run's outputs in the model's forms."""
        return output_forms.read(outputs, self.output_forms) if self.output_forms else outputs

    @property
    def read_paths(self) -> set[str]:
        """The model's inputs that reach the candidate."""
        return set(self.paths.values()).union(*self.hooked.values())

    def feeds(self, interface: Interface, call: Call) -> Feeds:
        """Return the candidate's inputs for a call, or raise `Misfit`."""
        if interface.takes_any_call:
            return Feeds(self._unchecked(call), call.sample)

        source = self.convert(call) if self.convert else call.inputs
        arrays = {}
        for port in interface.inputs:
            if port.name not in self.paths:
                array = _usual_default(port, source)
            elif self.convert:
                array = source.get(port.name)
            else:
                array = source.get(self.paths[port.name])
            arrays[port.name] = _cast(array, port, interface, call)
        return Feeds(arrays, call.sample)

    def _unchecked(self, call: Call) -> Inputs:
        """Return all inputs of a call. One that the first sample did not have keeps its path for a name."""
        if self.convert:
            return self.convert(call)
        port_of = {path: port for port, path in self.paths.items()}
        return {port_of.get(path, path): array for path, array in call.inputs.items()}


def _usual_default(port: Port, inputs: Inputs) -> np.ndarray | None:
    """Return the default of a port in the shape of the token ids; None if there are none."""
    for array in inputs.values():
        if array.dtype.kind == "i" and array.ndim == 2:
            return USUAL_DEFAULTS[port.name](array.shape).astype(np.int64)
    return None


def _cast(array: np.ndarray | None, port: Port, interface: Interface, call: Call) -> np.ndarray:
    if array is None or not fits(port, array):
        given = "nothing" if array is None else f"{array.dtype} {list(array.shape)}"
        noun = interface.noun
        raise Misfit(
            f"{call.label.capitalize()} does not fit the {noun}'s input {port}: it has {given}.",
            f"give samples of the shapes that the {noun} takes, or export those axes as dynamic.",
        )
    with np.errstate(over="ignore"):
        return np.asarray(array, dtype=port.dtype, order="C")
