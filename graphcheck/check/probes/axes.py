"""The axes of the model's inputs that a graph declares dynamic, and which of them change together."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from graphcheck.check.probes import totals
from graphcheck.check.probes.probe import Axis
from graphcheck.interface.candidate import Runnable
from graphcheck.reference.model import Case

Group = tuple[Axis, ...]


class DynamicAxes:
    """Those of one graph, with their sizes in one sample."""

    def __init__(self, candidate: Runnable, first: Case) -> None:
        self._shapes = {path: array.shape for path, array in first.inputs.items()}
        self._unfed = [path for path in first.inputs if path not in candidate.feeding.read_paths]
        self._totals = list(totals.in_sample(first.inputs))
        self.names: dict[Axis, str | None] = {}  # as the graph calls each

        given = candidate.feeds(first).arrays
        for port in candidate.interface.inputs:
            path = candidate.feeding.paths.get(port.name)
            if path not in first.inputs:
                continue
            ours, theirs = self._shapes[path], given[port.name].shape
            for number, declared in enumerate((None,) * len(theirs) if port.shape is None else port.shape):
                if not isinstance(declared, int):
                    for own in _own_axes(ours, theirs, number):
                        if ours[own]:
                            self.names.setdefault(Axis(path, own), declared)

    def size(self, axis: Axis) -> int:
        return self._shapes[axis.path][axis.number]

    def by_name(self) -> list[Group]:
        """Return the groups that the graph lets change alone."""

        def tied(one: Axis, other: Axis) -> bool:
            same_name = self.names[one] is not None and self.names[one] == self.names[other]
            # A model broadcasts a size of 1, and may cut a mask to its tokens. Nobody means either.
            unnoticed = self.size(one) == 1 or _are_tokens_and_mask(one.path, other.path)
            one_cache = any({one, other} <= set(total.cached) for total in self._totals)
            return self.size(one) == self.size(other) and (
                same_name or one_cache or (unnoticed and one.number == other.number)
            )

        return self._groups(tied)

    def by_place(self) -> list[Group]:
        """Return the groups of one size and place, such as all inputs' batches, whatever their names."""
        named = self.by_name()

        def tied(one: Axis, other: Axis) -> bool:
            alike = one.number == other.number and self.size(one) == self.size(other)
            return alike or any(one in group and other in group for group in named)

        return self._groups(tied)

    def by_size(self) -> list[Group]:
        """Return the groups of one size, such as the sides of a square image."""
        return self._groups(lambda one, other: self.size(one) == self.size(other))

    def _groups(self, tied: Callable[[Axis, Axis], bool]) -> list[Group]:
        groups: list[list[Axis]] = []
        following = {total.mask for total in self._totals}
        for axis in (axis for axis in self.names if axis not in following):
            joined = [group for group in groups if any(tied(axis, other) for other in group)]
            groups = [group for group in groups if group not in joined]
            groups.append([*(member for group in joined for member in group), axis])
        order = list(self.names)
        groups.sort(key=lambda group: min(map(order.index, group)))
        return [(*group, *self._followers(group)) for group in groups]

    def _followers(self, group: Iterable[Axis]) -> list[Axis]:
        """An input that the graph lacks, such as a mask of ones, keeps the sizes of those that it matches."""
        found = []
        for path, number in group:
            leading = self._shapes[path][: number + 1]
            found += [
                Axis(other, number) for other in self._unfed if self._shapes[other][: number + 1] == leading
            ]
        return list(dict.fromkeys(found))


def _own_axes(ours: tuple[int, ...], theirs: tuple[int, ...], number: int) -> list[int]:
    """Return the model's axes that an axis of the graph's input may stand for."""
    if ours == theirs:
        return [number]
    same_size = [own for own, size in enumerate(ours) if size == theirs[number]]
    if number == 0 and 0 in same_size:
        return [0]
    # The input is converted on its way, so any axis but the batch may set the size, as samples do frames.
    return same_size or list(range(1, len(ours)))


def _are_tokens_and_mask(one: str, other: str) -> bool:
    return one != other and one.replace("attention_mask", "input_ids") == other.replace(
        "attention_mask", "input_ids"
    )
