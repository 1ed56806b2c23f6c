"""Reads an output in the model's form, where a format keeps it in another by custom.

A file for a phone often has its channels last, and ncnn has no axes of size 1. Which form an output has is
settled on one sample, and holds for every call.

The invariant: only a candidate whose interface allows a form is read so, and the report says when an output's
elements were moved. For any other, a wrong form is a finding.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphcheck.interface.ports import Interface
from graphcheck.reference import sampling
from graphcheck.tensors.lazy import LazyTensor, Outputs
from graphcheck.tensors.trace import Op, Trace, Traced

Shape = tuple[int, ...]

_IMAGE_AXES = 4
_SEQUENCE_AXES = 3
_UNRELATED = 0.5  # further apart than this, values do not say which form is the likelier


@dataclass(frozen=True)
class OutputForm:
    """The way from a candidate's form of an output to the model's."""

    channels_last: bool = False
    dropped: tuple[int, ...] = ()  # the candidate's axes of size 1 that the model lacks
    added: tuple[int, ...] = ()  # and the model's that the candidate lacks

    def applied(self, array: np.ndarray) -> np.ndarray:
        """Return an array in the model's form; unchanged if it is not in the candidate's."""
        if self.channels_last:
            return np.moveaxis(array, -1, 1) if array.ndim >= _SEQUENCE_AXES else array
        if any(axis >= array.ndim or array.shape[axis] != 1 for axis in self.dropped):
            return array
        return np.expand_dims(array.squeeze(self.dropped), self.added)

    def shape_of(self, shape: Shape) -> Shape:
        return self.applied(np.broadcast_to(False, shape)).shape

    def order(self, rank: int) -> sampling.Order:
        """Return the model's axes in the order in which the candidate keeps them."""
        return (0, *range(2, rank), 1) if self.channels_last else None


@dataclass(frozen=True)
class _Reformed:
    """An output, read in the model's form."""

    tensor: LazyTensor
    form: OutputForm

    @property
    def shape(self) -> Shape:
        return self.form.shape_of(self.tensor.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.tensor.dtype

    def read(self) -> np.ndarray:
        return np.asarray(self.form.applied(self.tensor.read()), order="C")


def settled(
    interface: Interface, outputs: Outputs, expected: Sequence[np.ndarray], *, inputs_moved: bool
) -> dict[str, OutputForm]:
    """Return the form of each output that is not the model's. `inputs_moved`: one has its channels last."""
    forms = {}
    for name, tensor in outputs.items():
        options = []
        for result in map(sampling.plain_array, expected):
            for form in _forms_between(tensor.shape, result.shape, interface, inputs_moved=inputs_moved):
                actual = sampling.glimpse(sampling.plain_array(form.applied(tensor.read())))
                distance = float(sampling.distances(actual[None], sampling.glimpse(result))[0])
                options.append((min(distance, _UNRELATED), form != OutputForm(), form))
        if options:
            *_, is_another, form = min(options, key=lambda option: option[:2])
            if is_another:
                forms[name] = form
    return forms


def _forms_between(
    theirs: Shape, ours: Shape, interface: Interface, *, inputs_moved: bool
) -> Iterator[OutputForm]:
    """Yield the forms in which an output has the model's shape."""
    if theirs == ours:
        yield OutputForm()

    # A transposition that was lost looks the same. So without such an input, only an image's shape will do.
    is_plainly_an_image = len(ours) >= _IMAGE_AXES and theirs != ours
    moved = OutputForm(channels_last=True)
    may_be_moved = interface.channels_last and (inputs_moved or is_plainly_an_image)
    if may_be_moved and len(theirs) >= _SEQUENCE_AXES and moved.shape_of(theirs) == ours:
        yield moved

    have_same_sizes = [size for size in theirs if size != 1] == [size for size in ours if size != 1]
    if interface.lacks_unit_axes and theirs != ours and have_same_sizes:
        yield _by_unit_axes(theirs, ours)


def _by_unit_axes(theirs: Shape, ours: Shape) -> OutputForm:
    """Return the form between two shapes that differ only in axes of size 1. It keeps those that it can."""
    dropped, added = [], []
    their_axis = our_axis = 0
    while their_axis < len(theirs) or our_axis < len(ours):
        their_size = theirs[their_axis : their_axis + 1]
        if their_size == ours[our_axis : our_axis + 1]:
            their_axis += 1
            our_axis += 1
        elif their_size == (1,):
            dropped.append(their_axis)
            their_axis += 1
        else:
            added.append(our_axis)
            our_axis += 1
    return OutputForm(dropped=tuple(dropped), added=tuple(added))


def read(outputs: Outputs, forms: Mapping[str, OutputForm]) -> Outputs:
    """Return a run's outputs in the model's forms."""
    return {
        name: _Reformed(tensor, forms[name]) if name in forms else tensor for name, tensor in outputs.items()
    }


def end_as_the_model(trace: Trace, forms: Mapping[str, OutputForm]) -> None:
    """Give a trace's outputs the model's forms, each by a further step that rearranges it."""
    for position, tensor in enumerate(list(trace.tensors)):
        if tensor.name not in forms or tensor.name not in trace.outputs:
            continue
        as_given = dataclasses.replace(tensor, name=f"{tensor.name} as given")
        reformed = _Reformed(tensor, forms[tensor.name])
        trace.tensors[position] = as_given
        trace.tensors.append(
            Traced(
                tensor.name,
                reformed.shape,
                tensor.dtype,
                reformed.read,
                op="output",
                role=tensor.role,
                parents=(as_given.name,),
                kind=Op.REARRANGES,
            )
        )
