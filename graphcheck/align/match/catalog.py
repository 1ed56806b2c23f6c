"""An index over the candidate's tensors: how they are wired, and which of them are taken.

A tensor is known by its *index*, which is its position in the trace. A *family* is a tensor with all that
only rearrange or copy it, and is known by the index of its first member. Since its members hold the same
elements, a reference value *claims* a whole family when it adopts one of them.
"""

from __future__ import annotations

import collections
import heapq
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from graphcheck.align.match.lookalikes import Lookalike, SampleIndex, Surroundings
from graphcheck.align.match.partner import Partner, Shape, fits_shape, is_readable, read_as
from graphcheck.reference import sampling
from graphcheck.reference.tape import Value
from graphcheck.tensors.convert import to_torch
from graphcheck.tensors.metrics import is_exact
from graphcheck.tensors.trace import Op, Trace, Traced

NEXT_NODES = 16  # an exporter makes one torch op into fewer nodes than this
UNCLAIMED = -1
_FRONTIER_NODES = 256  # far more than any one torch op becomes, and bounds the work for each result


class GraphSpan(NamedTuple):
    """The candidate's side of a span, as indices in execution order."""

    inside: list[int]  # the tensors that it computes, its result included
    starts: list[int]  # the claimed tensors, inputs and weights that it reads


class Catalog:
    """The tensors of one trace."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.items = trace.tensors
        self.position = {item.name: index for index, item in enumerate(self.items)}
        self.has_graph = any(item.parents for item in self.items)  # a dump may have only an order
        self.parents = [self._data_parents(item) for item in self.items]
        self.children: list[list[int]] = [[] for _ in self.items]
        for index, parents in enumerate(self.parents):
            for parent in parents:
                self.children[parent].append(index)

        self.family = self._families_by_wiring() if self.has_graph else self._families_by_value()
        self.members: dict[int, list[int]] = collections.defaultdict(list)
        for index, family in enumerate(self.family):
            self.members[family].append(index)

        self.from_inputs = self._which_come_from_inputs()
        self._products = {index for index, item in enumerate(self.items) if Op.PRODUCT in item.kind}
        self.claims: dict[int, list[Value]] = {}  # by family
        # For each tensor, the index of the last value that claims its family.
        self.last_holders = np.full(len(self.items), UNCLAIMED, np.int32)
        self._samples = SampleIndex(self.items)
        self._reordered_glimpses: dict[Partner, np.ndarray] = {}
        # By the families of their roots. Each result asks several times, and they hold until a claim changes.
        self._frontiers: dict[frozenset[int], list[int]] = {}

    def _data_parents(self, item: Traced) -> list[int]:
        """Return the tensors whose elements went into one, as opposed to those that gave it a size."""
        if Op.MEASURES in item.kind or not item.parents:
            return []
        names = item.parents
        if item.kind & (Op.REARRANGES | Op.EXPANDS):
            names = names[:1]
        return [self.position[name] for name in names if name in self.position]

    def _which_come_from_inputs(self) -> list[bool]:
        """Return for each tensor whether an input's elements go into it."""
        from_inputs = [item.role == "input" for item in self.items]
        for index, parents in enumerate(self.parents):
            from_inputs[index] = from_inputs[index] or any(from_inputs[parent] for parent in parents)
        return from_inputs

    def _families_by_wiring(self) -> list[int]:
        """Return each tensor's family, where the graph says which nodes only rearrange their operand."""
        families = list(range(len(self.items)))
        for index, item in enumerate(self.items):
            if Op.REARRANGES in item.kind and self.parents[index]:
                families[index] = families[self.parents[index][0]]
        return families

    def _families_by_value(self) -> list[int]:
        """Return each tensor's family, where there is no graph and equal elements have to tell.

        A dump holds one tensor several times: as an op's result, and as each reader's operand.
        """
        families = list(range(len(self.items)))
        first_with_sample: dict[tuple[int, bytes], int] = {}
        for index, item in enumerate(self.items):
            if item.role == "constant" or not is_readable(item):
                continue
            array = item.read()
            sample = sampling.glimpse(sampling.plain_array(array))
            if not sample.any():  # unrelated tensors may both be all zeros
                continue
            first = first_with_sample.setdefault((array.size, sample.tobytes()), index)
            if first != index and np.array_equal(self.items[first].read().ravel(), array.ravel()):
                families[index] = first
        return families

    def claimed(self, index: int) -> bool:
        """Say whether some value has adopted a member of this tensor's family."""
        return self.family[index] in self.claims

    def claim(self, index: int, value: Value) -> None:
        """Note that a value has adopted a tensor."""
        family = self.family[index]
        self.claims.setdefault(family, []).append(value)
        self._note_claims(family)

    def unclaim(self, index: int, value: Value) -> None:
        """Take one value's claim back."""
        family = self.family[index]
        self.claims[family].remove(value)
        if not self.claims[family]:
            del self.claims[family]
        self._note_claims(family)

    def _note_claims(self, family: int) -> None:
        """Renew what follows from the claims, after those of one family have changed."""
        self._frontiers.clear()
        holders = (value.index for value in self.claims.get(family, ()))
        self.last_holders[self.members[family]] = max(holders, default=UNCLAIMED)

    def readable(self, index: int) -> bool:
        """Say whether a tensor's values are there, and are numbers."""
        return is_readable(self.items[index])

    def is_exact(self, index: int) -> bool:
        """Say whether a tensor holds integers or truth values."""
        return is_exact(self.items[index].dtype)

    def fits(self, index: int, shape: Shape) -> bool:
        """Say whether a tensor can be read in this shape."""
        return fits_shape(self.items[index], shape)

    def read(self, partner: Partner) -> np.ndarray:
        """Return the partner's values, arranged as the reference has them."""
        item = self.items[partner.index]
        array = read_as(item, partner.shape, partner.order)
        is_costly_to_read = item.glimpse is not None
        if is_costly_to_read and partner.order is not None:
            self._reordered_glimpses[partner] = sampling.glimpse(array)
        return array

    def glimpse(self, partner: Partner) -> np.ndarray:
        """Return the partner's sampled elements, as the reference has them."""
        if partner.order is None:
            taken = self.items[partner.index].glimpse
        else:
            taken = self._reordered_glimpses.get(partner)
        return sampling.glimpse(self.read(partner)) if taken is None else taken

    def tensor(self, partner: Partner, value: Value) -> torch.Tensor:
        """Return the partner as a stand-in for `value`: on its device, and as a rule in its dtype."""
        array, handed_on = self.read(partner), self.items[partner.index].handed_on
        tensor = to_torch(handed_on(array) if handed_on else array)
        if value.grid:
            return torch.quantize_per_tensor(tensor.float(), *value.grid, value.dtype)
        if value.dtype.is_complex and tensor.shape[-1:] == (2,):
            tensor = torch.view_as_complex(tensor.double().contiguous())
        are_integers = self.is_exact(partner.index) and not value.dtype.is_floating_point
        if are_integers and not torch.equal(tensor.to(value.dtype).long(), tensor.long()):
            return tensor.to(value.device)  # converting would undo a wrap-round, and blame its reader
        return tensor.to(value.device, value.dtype)

    def lookalikes(self, array: np.ndarray, within: float, *, constants: bool) -> list[Lookalike]:
        """Return the tensors whose sampled elements lie `within` a relative distance, nearest first."""
        return self.around(array, constants=constants).lookalikes(within)

    def around(self, array: np.ndarray, *, constants: bool) -> Surroundings:
        """Return the search for an array's look-alikes, for a caller that may need only the nearest."""
        return self._samples.around(array, constants=constants)

    def transposed(self, array: np.ndarray, among: Iterable[int], within: float) -> list[Lookalike]:
        """Return those of a few tensors that look like the array in another axis order, nearest first."""
        return self._samples.transposed(array, among, within)

    def frontier(self, roots: Iterable[int]) -> list[int]:
        """Return the unclaimed tensors computed from `roots`, those after the last root first.

        Without a graph, they are the unclaimed tensors that follow the last root.
        """
        families = frozenset(self.family[root] for root in roots)
        if not self.has_graph:
            return self._unclaimed_after(max(families, default=-1))
        if families not in self._frontiers:
            self._frontiers[families] = self._unclaimed_from(families)
        return list(self._frontiers[families])

    def _unclaimed_from(self, families: frozenset[int]) -> list[int]:
        """Return the frontier of some families in a graph."""
        # A mask may be made anew for each layer, so its partner does not say which layer has been reached.
        floats = {family for family in families if not self.is_exact(family)}
        last_root = max(floats or families, default=-1)
        # Tensors are taken in the order of their turns: their indices, and after all those the earlier ones.
        count = len(self.items)
        pending = [family + count if family < last_root else family for family in families]
        heapq.heapify(pending)

        turns: list[int] = []
        seen = set(families)
        while pending and len(turns) < _FRONTIER_NODES:
            turn = heapq.heappop(pending)
            index = turn % count
            if self.family[index] not in families:
                turns.append(turn)
            for child in self.children[index]:
                family = self.family[child]
                if child not in seen and (family in families or family not in self.claims):
                    seen.add(child)
                    heapq.heappush(pending, child + count if child < last_root else child)
        return [turn % count for turn in sorted(turns)]

    def _unclaimed_after(self, last_root: int) -> list[int]:
        """Return the next tensors of the trace that are neither claimed nor constants."""
        end = min(last_root + 1 + _FRONTIER_NODES, len(self.items))
        following = range(last_root + 1, end)
        return [
            index for index in following if not self.claimed(index) and self.items[index].role != "constant"
        ]

    def depths(self, roots: Iterable[int]) -> dict[int, int]:
        """Return for each tensor of the frontier how many products in a row lead to it."""
        depths: dict[int, int] = {}
        for index in sorted(self.frontier(roots)):
            depth = 0
            for parent in self.parents[index]:
                if parent in depths and depths[parent] > depth:
                    depth = depths[parent]
            depths[index] = depth + 1 if index in self._products else depth
        return depths

    def leads_to(self, index: int, roots: Iterable[int]) -> bool:
        """Say whether a float result that nothing has claimed lies on the way to one of `roots`."""
        kind = self.items[index].kind
        is_quantized_copy = Op.QUANTIZED in kind and Op.PRODUCT not in kind
        if self.claimed(index) or is_quantized_copy:
            return False
        ancestors: set[int] = set()
        pending = [root for root in roots if root > index]
        while pending:
            for parent in self.parents[pending.pop()]:
                if parent < index or parent in ancestors:
                    continue
                ancestors.add(parent)
                if not self.claimed(parent):
                    pending.append(parent)
        return index in ancestors

    def span(self, index: int) -> GraphSpan:
        """Return the tensors that lead to one from claimed tensors and weights, and those."""
        own_family = self.family[index]
        inside = {index}
        starts = set()
        pending = [index]
        while pending:
            for parent in self.parents[pending.pop()]:
                # What rearranges a claimed tensor lies inside, so only a family's first member is a start.
                heads_other_family = self.family[parent] == parent and parent != own_family
                is_adopted = heads_other_family and self.claimed(parent)
                if is_adopted or self.items[parent].role in ("input", "constant"):
                    starts.add(parent)
                elif parent not in inside:
                    inside.add(parent)
                    pending.append(parent)
        return GraphSpan(sorted(inside), sorted(starts))

    def kinds(self, index: int) -> list[Op]:
        """Return what the ops of a tensor's span do."""
        return [self.items[inside].kind for inside in self.span(index).inside]

    def count_products(self, index: int) -> int:
        """Count the convolutions and matrix products in a tensor's span."""
        return sum(Op.PRODUCT in kind for kind in self.kinds(index))

    def after_scale(self, index: int) -> int | None:
        """Return what a tensor becomes if its one reader scales or shifts it by a constant."""
        if len(self.children[index]) != 1:
            return None
        reader = self.children[index][0]
        if Op.AFFINE not in self.items[reader].kind:
            return None
        computed_operands = [parent for parent in self.parents[reader] if self.parents[self.family[parent]]]
        return reader if len(computed_operands) == 1 else None

    def nodes(self, indices: Iterable[int]) -> list[str]:
        """Name the nodes that made these tensors.

        Those that only rearrange, and then those that only work out sizes, are left out if others remain.
        """
        items = []
        for index in indices:
            is_an_untapped_size = self.items[index].role == "untapped" and not self.from_inputs[index]
            if self.items[index].node and not is_an_untapped_size:
                items.append(self.items[index])
        busy = [item for item in items if not item.kind & (Op.REARRANGES | Op.MEASURES | Op.CONSTANT)]
        telling = [item for item in busy if not self._looks_like_a_size(item) or item is items[-1]]
        shown = telling or busy or items
        return list(dict.fromkeys(item.node for item in shown))

    def _looks_like_a_size(self, item: Traced) -> bool:
        """Say whether a tensor holds wide integers that are no sums of a quantized product.

        Nor are they sizes if they were chosen by the data's values, as the indices from NMS are.
        """
        if item.dtype not in (np.int64, np.int32) or Op.PRODUCT in item.kind:
            return False
        parents = self.parents[self.position[item.name]]
        return not any(self.from_inputs[parent] and not self.is_exact(parent) for parent in parents)
