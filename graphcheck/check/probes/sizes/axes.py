"""The axes of the model's inputs that a candidate declares dynamic, and which of them change together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from graphcheck.check.probes.probe import Axis
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.interface.candidate import Runnable
from graphcheck.reference.model import Case

Group = tuple[Axis, ...]  # axes of one size, which a probe changes together


def size_of(group: Group, case: Case) -> int:
    """Return the size that a group's axes have in a case."""
    path, number = group[0]
    return int(case.inputs[path].shape[number])


class DynamicAxes:
    """The dynamic axes of one candidate, with their sizes in the first sample."""

    def __init__(self, runner: ProbeRunner) -> None:
        first = runner.first
        read_paths = runner.candidate.feeding.read_paths
        self._shapes = {path: array.shape for path, array in first.inputs.items()}
        self._unfed_paths = [path for path in first.inputs if path not in read_paths]
        self._cache_masks = runner.cache_masks
        self.names = _declared_names(runner.candidate, first)

    def size(self, axis: Axis) -> int:
        """Return the size of an axis in the first sample."""
        return self._shapes[axis.path][axis.number]

    @functools.cached_property
    def by_name(self) -> list[Group]:
        """The groups that the candidate lets change alone."""
        return self._groups(self._are_tied_by_name)

    @functools.cached_property
    def by_place(self) -> list[Group]:
        """The groups of one size and place, such as all inputs' batches, whatever their names."""
        return self._groups(self._are_tied_by_place)

    @functools.cached_property
    def by_size(self) -> list[Group]:
        """The groups of one size, such as the sides of a square image."""
        return self._groups(self._have_one_size)

    def _have_one_size(self, one: Axis, other: Axis) -> bool:
        return self.size(one) == self.size(other)

    def _are_tied_by_name(self, one: Axis, other: Axis) -> bool:
        if not self._have_one_size(one, other):
            return False
        if self.names[one] is not None and self.names[one] == self.names[other]:
            return True
        if any(one in mask.cached and other in mask.cached for mask in self._cache_masks):
            return True
        # A model broadcasts a size of 1, and may cut a mask to its tokens. Nobody means either.
        may_differ_unnoticed = self.size(one) == 1 or _are_tokens_and_mask(one.path, other.path)
        return may_differ_unnoticed and one.number == other.number

    def _are_tied_by_place(self, one: Axis, other: Axis) -> bool:
        if one.number == other.number and self._have_one_size(one, other):
            return True
        return any(one in group and other in group for group in self.by_name)

    def _groups(self, are_tied: Callable[[Axis, Axis], bool]) -> list[Group]:
        """Return the groups that chains of ties make, in the order of the candidate's axes."""
        sums_of_others = {mask.axis for mask in self._cache_masks}  # a resizing works those out
        groups: list[list[Axis]] = []
        for axis in self.names:
            if axis in sums_of_others:
                continue
            joined = []
            apart = []
            for group in groups:
                if any(are_tied(axis, member) for member in group):
                    joined += group
                else:
                    apart.append(group)
            groups = [*apart, [*joined, axis]]

        order = list(self.names)
        groups.sort(key=lambda group: min(map(order.index, group)))
        return [(*group, *self._unfed_followers(group)) for group in groups]

    def _unfed_followers(self, group: Iterable[Axis]) -> list[Axis]:
        """Return the matching axes of the inputs that the candidate lacks, such as a mask of ones.

        Such an input declares nothing, so it keeps the sizes of those whose shapes start like its own.
        """
        followers = []
        for path, number in group:
            leading_sizes = self._shapes[path][: number + 1]
            for unfed_path in self._unfed_paths:
                if self._shapes[unfed_path][: number + 1] == leading_sizes:
                    followers.append(Axis(unfed_path, number))
        return list(dict.fromkeys(followers))


def _declared_names(candidate: Runnable, first: Case) -> dict[Axis, str | None]:
    """Return each of the model's axes that is dynamic and not empty, with what the candidate calls it."""
    names: dict[Axis, str | None] = {}
    fed = candidate.feeds(first).arrays
    of_complex_parts = _axes_of_complex_parts(first)
    for port in candidate.interface.inputs:
        path = candidate.feeding.paths.get(port.name)
        if path not in first.inputs:
            continue
        model_shape = first.inputs[path].shape
        fed_shape = fed[port.name].shape
        declared_shape = (None,) * len(fed_shape) if port.shape is None else port.shape
        for fed_number, declared in enumerate(declared_shape):
            if isinstance(declared, int):
                continue
            for number in _model_axes_behind(fed_number, fed_shape, model_shape):
                axis = Axis(path, number)
                is_promised = axis not in candidate.interface.unpromised_axes or port.has_room(
                    fed_shape, fed_number
                )
                if is_promised and model_shape[number] and axis not in of_complex_parts:
                    names.setdefault(axis, declared)
    return names


def _axes_of_complex_parts(case: Case) -> set[Axis]:
    """Return the last axis of each complex input's array. It holds the two parts, and the model lacks it."""
    return {Axis(value.name, len(value.shape)) for value in case.tape.inputs if value.dtype.is_complex}


def _model_axes_behind(
    fed_number: int, fed_shape: tuple[int, ...], model_shape: tuple[int, ...]
) -> list[int]:
    """Return the model's axes that an axis of the candidate's input may stand for."""
    if model_shape == fed_shape:
        return [fed_number]
    same_size = [number for number, size in enumerate(model_shape) if size == fed_shape[fed_number]]
    if fed_number == 0 and 0 in same_size:
        return [0]
    # The input is converted on its way, so any axis but the batch may set the size, as samples do frames.
    return same_size or list(range(1, len(model_shape)))


def _are_tokens_and_mask(one_path: str, other_path: str) -> bool:
    def as_tokens(path: str) -> str:
        return path.replace("attention_mask", "input_ids").replace("inputs_embeds", "input_ids")

    return one_path != other_path and as_tokens(one_path) == as_tokens(other_path)
