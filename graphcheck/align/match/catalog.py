"""An index over the candidate's tensors: which look like a given one, and which come next in its graph."""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from graphcheck import layouts
from graphcheck.reference import sampling
from graphcheck.reference.tape import Value
from graphcheck.tensors.convert import to_torch
from graphcheck.tensors.metrics import is_exact
from graphcheck.tensors.trace import Op, Trace, Traced

Shape = tuple[int, ...]

_FRONTIER_NODES = 256  # far more than any one torch op becomes, and bounds the work for each result


@dataclass(frozen=True, order=True)
class Partner:
    """A candidate tensor, seen in a reference tensor's shape and axis order."""

    index: int
    shape: Shape
    order: sampling.Order = None


Found = tuple[float, Partner]  # with the distance between their samples


class Catalog:
    """Tensors are known by their position in the trace, and are claimed by whole families."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.items = trace, trace.tensors
        self.position = {item.name: index for index, item in enumerate(self.items)}
        self.has_graph = any(item.parents for item in self.items)
        self.parents = [self._data_parents(item) for item in self.items]
        self.children: list[list[int]] = [[] for _ in self.items]
        self.claims: dict[int, list[Value]] = {}
        self._by_size: dict[int, list[int]] = collections.defaultdict(list)
        self._blocked: dict[tuple[str, Shape], list[int]] = collections.defaultdict(list)
        self._tables: dict[object, tuple[list[int], np.ndarray]] = {}
        self.family = list(range(len(self.items)))
        for index, item in enumerate(self.items):
            for parent in self.parents[index]:
                self.children[parent].append(index)
            if Op.REARRANGES in item.kind and self.parents[index]:
                self.family[index] = self.family[self.parents[index][0]]
            if item.layout:
                self._blocked[item.layout, item.shape].append(index)
            elif self.readable(index):
                self._by_size[_size(item)].append(index)
        if not self.has_graph:
            self._join_copies()
        self.members: dict[int, list[int]] = collections.defaultdict(list)
        for index, family in enumerate(self.family):
            self.members[family].append(index)

    def _data_parents(self, item: Traced) -> list[int]:
        names = () if Op.MEASURES in item.kind else item.parents or ()
        names = names[:1] if item.kind & (Op.REARRANGES | Op.EXPANDS) else names
        return [self.position[name] for name in names if name in self.position]

    def _join_copies(self) -> None:
        """A dump holds one tensor several times: as an op's result, and as each reader's operand."""
        first: dict[object, int] = {}
        for index, item in enumerate(self.items):
            if item.role != "constant" and self.readable(index):
                array = item.read()
                if (sample := sampling.glimpse(sampling.plain_array(array))).any():
                    twin = first.setdefault((array.size, sample.tobytes()), index)
                    if twin != index and np.array_equal(self.items[twin].read().ravel(), array.ravel()):
                        self.family[index] = twin

    def readable(self, index: int) -> bool:
        """Say whether a tensor's values are there, and are numbers."""
        return self.items[index].role != "untapped" and self.items[index].dtype.kind not in "OUS"

    def claimed(self, index: int) -> bool:
        return self.family[index] in self.claims

    def claim(self, index: int, value: Value) -> None:
        self.claims.setdefault(self.family[index], []).append(value)

    def unclaim(self, index: int, value: Value) -> None:
        self.claims[self.family[index]].remove(value)
        if not self.claims[self.family[index]]:
            del self.claims[self.family[index]]

    def fits(self, index: int, shape: Shape) -> bool:
        """Say whether a tensor can be read in this shape."""
        item = self.items[index]
        if item.layout:
            return layouts.fits(item.shape, item.layout, shape)
        return self.readable(index) and _size(item) == math.prod(shape)

    def read(self, partner: Partner) -> np.ndarray:
        """Return the partner's values, arranged as the reference has them."""
        item = self.items[partner.index]
        if item.layout:
            return np.asarray(layouts.recover(item.read(), item.layout, partner.shape))
        return sampling.arrange(sampling.plain_array(item.read()), partner.shape, partner.order)

    def tensor(self, partner: Partner, value: Value) -> torch.Tensor:
        """Return the partner as a stand-in for `value`."""
        tensor = to_torch(self.read(partner))
        if value.grid:
            return torch.quantize_per_tensor(tensor.float(), *value.grid, value.dtype)
        if value.dtype.is_complex and tensor.shape[-1:] == (2,):
            tensor = torch.view_as_complex(tensor.double().contiguous())
        integers = is_exact(self.items[partner.index].dtype) and not value.dtype.is_floating_point
        if integers and not torch.equal(tensor.to(value.dtype).long(), tensor.long()):
            return tensor.to(value.device)  # converting would undo a wrap-round, and blame its reader
        return tensor.to(value.device, value.dtype)

    def lookalikes(self, array: np.ndarray, within: float, *, constants: bool) -> list[Found]:
        """Return the tensors whose sampled elements lie `within` a relative distance, nearest first."""
        sample, tables = sampling.glimpse(array), self._tables_for(array.shape, constants)
        return sorted(pair for table in tables for pair in _near(*table, sample, within, array.shape))

    def transposed(self, array: np.ndarray, among: Iterable[int], within: float) -> list[Found]:
        """The same among a few tensors, for every other order of the axes."""
        indices = [i for i in among if not self.items[i].layout and self.fits(i, array.shape)]
        table, found = np.array([self._glimpse(i) for i in indices]), list[Found]()
        for order in sampling.other_orders(array.shape) if indices else ():
            sample = sampling.glimpse(array.transpose(order))
            found += _near(indices, table, sample, within, array.shape, order)
        return sorted(found)

    def _glimpse(self, index: int) -> np.ndarray:
        return self._table(index, [index], None)[1][0]

    def _tables_for(self, shape: Shape, constants: bool) -> Iterator[tuple[list[int], np.ndarray]]:
        size = math.prod(shape)
        for wanted in (False, True)[: 1 + constants]:
            if (size, wanted) not in self._tables:
                same = [
                    i for i in self._by_size.get(size, ()) if (self.items[i].role == "constant") == wanted
                ]
                self._table((size, wanted), same, None)
            if self._tables[size, wanted][0]:
                yield self._tables[size, wanted]
        for (layout, device), indices in self._blocked.items():
            if math.prod(device) >= size and layouts.fits(device, layout, shape):
                yield self._table((layout, device, shape), indices, shape)

    def _table(self, key: object, indices: list[int], shape: Shape | None) -> tuple[list[int], np.ndarray]:
        if key not in self._tables:
            arrays = (
                sampling.plain_array(self.items[i].read()) if shape is None else self.read(Partner(i, shape))
                for i in indices
            )
            self._tables[key] = (indices, np.array([sampling.glimpse(array) for array in arrays]))
        return self._tables[key]

    def frontier(self, roots: Iterable[int]) -> list[int]:
        """Return the unclaimed tensors computed from `roots`, those after the last root first."""
        families = {self.family[root] for root in roots}
        latest = max(families, default=-1)
        if not self.has_graph:
            after = range(latest + 1, min(latest + 1 + _FRONTIER_NODES, len(self.items)))
            return [i for i in after if not self.claimed(i) and self.items[i].role != "constant"]
        seen, found = set(families), list[int]()
        heap = [(family < latest, family) for family in families]
        heapq.heapify(heap)
        while heap and len(found) < _FRONTIER_NODES:
            _, index = heapq.heappop(heap)
            if self.family[index] not in families:
                found.append(index)
            for child in self.children[index]:
                if child not in seen and (self.family[child] in families or not self.claimed(child)):
                    seen.add(child)
                    heapq.heappush(heap, (child < latest, child))
        return sorted(found, key=lambda index: (index < latest, index))

    def leads_to(self, index: int, roots: Iterable[int]) -> bool:
        """Say whether a float result that nothing has claimed lies on the way to one of `roots`."""
        if self.claimed(index) or (
            Op.QUANTIZED in self.items[index].kind and Op.PRODUCT not in self.items[index].kind
        ):
            return False
        pending, seen = [root for root in roots if root > index], set[int]()
        while pending:
            fresh = {parent for parent in self.parents[pending.pop()] if parent >= index} - seen
            seen |= fresh
            pending += (parent for parent in fresh if not self.claimed(parent))
        return index in seen

    def depths(self, roots: Iterable[int]) -> dict[int, int]:
        """Return for each tensor of the frontier how many products in a row lead to it."""
        depths: dict[int, int] = {}
        for index in sorted(self.frontier(roots)):
            before = max((depths.get(parent, 0) for parent in self.parents[index]), default=0)
            depths[index] = before + (Op.PRODUCT in self.items[index].kind)
        return depths

    def span(self, index: int) -> tuple[list[int], list[int]]:
        """Return the tensors that lead to one from claimed tensors and weights, and those."""
        inside, roots, pending = {index}, set(), [index]
        own = self.family[index]
        while pending:
            for parent in self.parents[pending.pop()]:
                starts = self.claimed(parent) and own != self.family[parent] == parent
                if starts or self.items[parent].role in ("input", "constant"):
                    roots.add(parent)
                elif parent not in inside:
                    inside.add(parent)
                    pending.append(parent)
        return sorted(inside), sorted(roots)

    def scaled(self, index: int) -> int | None:
        """Return what a tensor becomes if its one reader scales or shifts it by a constant."""
        if len(readers := self.children[index]) != 1 or Op.AFFINE not in self.items[readers[0]].kind:
            return None
        varying = [parent for parent in self.parents[readers[0]] if self.parents[self.family[parent]]]
        return readers[0] if len(varying) == 1 else None

    def kinds(self, index: int) -> list[Op]:
        """Return what the ops of a tensor's span do."""
        return [self.items[inside].kind for inside in self.span(index)[0]]

    def products(self, index: int) -> int:
        """Count those in a tensor's span."""
        return sum(Op.PRODUCT in kind for kind in self.kinds(index))

    def nodes(self, indices: Iterable[int]) -> list[str]:
        """Name the nodes that made these tensors; those that only rearrange are left out if others remain."""
        items = [self.items[index] for index in indices if self.items[index].node]
        busy = [item for item in items if not item.kind & (Op.REARRANGES | Op.MEASURES | Op.CONSTANT)]
        sizes = {item for item in busy if item.dtype in (np.int64, np.int32) and Op.PRODUCT not in item.kind}
        floats = [item for item in busy if item not in sizes or item is items[-1]]
        return list(dict.fromkeys(item.node for item in floats or busy or items))


def _near(
    indices: list[int],
    table: np.ndarray,
    sample: np.ndarray,
    within: float,
    shape: Shape,
    order: sampling.Order = None,
) -> list[Found]:
    gaps = sampling.distances(table, sample)
    return [(float(gaps[i]), Partner(indices[i], shape, order)) for i in np.flatnonzero(gaps <= within)]


def _size(item: Traced) -> int:
    return math.prod(item.shape) * (2 if item.dtype.kind == "c" else 1)
