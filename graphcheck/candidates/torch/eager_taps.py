"""Copies the result of each op that a module dispatches, with its operands and its place in the source.

Tensors are followed by their memory. A tap always holds what a tensor held at one moment, so a write in place
makes a new tap, and outdates all other views of that memory.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from graphcheck.candidates.torch import op_kinds
from graphcheck.candidates.torch.records import Tap, Taps, TensorStore
from graphcheck.reference import bounds, record
from graphcheck.reference.calls import tensors_in
from graphcheck.reference.memory import Window
from graphcheck.reference.sites import Sites
from graphcheck.reference.tape import Site, is_dense
from graphcheck.reference.watching import Watching
from graphcheck.results import Place
from graphcheck.tensors.trace import Op

_LARGEST_CONSTANT = 1 << 20  # bytes; a larger result of weights alone, such as a cast, is not worth a copy


@dataclass
class _Memory:
    """One storage: the taps that have written what it holds now, and the views of that which have a tap."""

    writers: list[int]
    views: dict[Window, int] = field(default_factory=dict)


class EagerTapper(Watching):
    """Taps one run."""

    def __init__(self, module: torch.nn.Module, prefix: str, store: TensorStore) -> None:
        super().__init__()
        self.taps = Taps()
        self._store = store
        self._sites = Sites(module, prefix)
        self._paths = {id(part): path for path, part in module.named_modules(prefix=prefix)}
        self._parameters = {id(tensor): name for name, tensor in module.named_parameters()}
        self._memories: dict[StorageWeakRef, _Memory] = {}
        self._others: dict[int, tuple[torch.Tensor, int]] = {}  # tensors without a plain storage, kept alive
        self._turns: collections.Counter[str] = collections.Counter()

    @contextlib.contextmanager
    def tapping(self) -> Iterator[None]:
        """Tap what runs in the block."""
        with self._sites.following(lambda: 0, lambda *_: None), self:
            yield

    def add_input(self, name: str, tensor: torch.Tensor) -> None:
        self._bind(tensor, self.taps.add(Tap(name, "input", self._store.save(tensor), parents=[])))

    def add_output(self, name: str, tensor: torch.Tensor) -> None:
        source = self._tap_of(tensor, Site())
        values = self._store.save(tensor)
        self.taps.add(Tap(name, values=values, node=name, op="output", kind=Op.REARRANGES, parents=[source]))
        self.taps.outputs.append(name)

    def add_failure(self, error: Exception, line: Site) -> None:
        """Note an error that Python itself raised between two ops, at a line, in the innermost module."""
        if self.taps.failed is not None:
            return
        module = ""
        for frame, _ in traceback.walk_tb(error.__traceback__):
            module = self._paths.get(id(frame.f_locals.get("self")), module)
        site = Site(module, line.file, line.line)
        self._fail(self._node(site, "raise"), "raise", site, [len(self.taps.taps) - 1])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(op, "namespace", "") in ("profiler", "prim"):
            return op(*args, **kwargs)
        site = self._sites.current()
        name = op_kinds.name_of(op)
        node = self._node(site, name)
        written = record.written_by(op, args, kwargs)
        operands = tensors_in([*args, *kwargs.values()])
        reads_only_a_shape = (name.endswith("_like") or name.startswith("new_")) and not written
        parents = [] if reads_only_a_shape else [self._tap_of(tensor, site) for tensor in operands]

        try:
            bounds.require_in_range(op, args)  # on a GPU, such an index would spoil every later run
            result, drew = record.call_noting_draws(op, args, kwargs)
        except Exception:
            self._fail(node, name, site, parents)
            raise
        self.taps.failed = None  # the module has caught any earlier error

        varies = drew or any(self.taps.taps[parent].varies for parent in parents)
        made = [tensor for tensor in tensors_in(result) if not any(tensor is other for other in written)]
        for number, tensor in enumerate([*written, *made]):
            kind = Op.DRAWS if drew else op_kinds.kind_of_call(op, operands, tensor)
            if Op.REARRANGES in kind and not varies:  # a transposed weight is that weight
                self._bind(tensor, parents[0])
                continue
            tap = Tap(
                f"{node}:{number}" if number else node,
                op=name,
                node=node,
                kind=kind & ~(Op.ATTENDS | Op.PRODUCT) if number else kind,
                parents=parents,
                place=_place(site, op),
                varies=varies,
            )
            holds_nothing_yet = "empty" in name
            is_worth_a_copy = varies or tensor.numel() * tensor.itemsize <= _LARGEST_CONSTANT
            if varies and _is_a_reordered_part(op, operands, tensor):
                tap = self._after_memory_order(tap, tensor)
            self._fill(tap, tensor if is_worth_a_copy and not holds_nothing_yet else None)
            self._bind(tensor, self.taps.add(tap), is_written=number < len(written))
        return result

    def _after_memory_order(self, tap: Tap, part: torch.Tensor) -> Tap:
        """Add a part of a fused result in that result's own order, and return its tap as a view of that.

        The queries of a fused product are often cut out after the heads have been moved forward. In memory
        they still lie as the model's separate product gives them.
        """
        as_stored = dataclasses.replace(tap, name=f"{tap.name} as stored")
        self._fill(as_stored, part.permute(sorted(range(part.dim()), key=part.stride, reverse=True)))
        return dataclasses.replace(tap, kind=Op.REARRANGES, parents=[self.taps.add(as_stored)])

    def _node(self, site: Site, op: str) -> str:
        """Return a name for a call of an op: its module's path and its own name, numbered if they repeat."""
        name = f"{site.module}/{op}" if site.module else op
        self._turns[name] += 1
        return name if self._turns[name] == 1 else f"{name}_{self._turns[name]}"

    def _fail(self, node: str, op: str, site: Site, parents: list[int]) -> None:
        self.taps.add(Tap(node, "untapped", op=op, node=node, parents=parents, place=_place(site, op)))
        self.taps.failed = node

    def _fill(self, tap: Tap, tensor: torch.Tensor | None) -> None:
        if tensor is None or tensor.is_nested or tensor.is_meta or not _can_be_read(tensor):
            tap.role = "untapped"
        else:
            with _disable_current_modes():
                tap.values = self._store.save(tensor)

    def _tap_of(self, tensor: torch.Tensor, site: Site) -> int:
        """Return the tap for what a tensor holds now, which is added if there is none."""
        if not _has_plain_storage(tensor):
            if id(tensor) not in self._others:
                self._bind(tensor, self._add_constant(tensor))
            return self._others[id(tensor)][1]

        memory = self._memories.get(StorageWeakRef(tensor.untyped_storage()))
        if memory and Window.of(tensor) in memory.views:
            return memory.views[Window.of(tensor)]
        # Weights may share one storage, as an LSTM's do on a GPU.
        if memory is None or all(self.taps.taps[writer].role == "constant" for writer in memory.writers):
            position = self._add_constant(tensor)
        else:  # another view of it has been written to
            node = self._node(site, "view")
            varies = any(self.taps.taps[writer].varies for writer in memory.writers)
            tap = Tap(node, op="view", node=node, parents=list(memory.writers), varies=varies)
            self._fill(tap, tensor)
            position = self.taps.add(tap)
        self._bind(tensor, position)
        return position

    def _add_constant(self, tensor: torch.Tensor) -> int:
        name = self._parameters.get(id(tensor))
        tap = Tap(name or f"constant {len(self.taps.taps)}", "constant", parents=[], varies=False)
        if name and _has_plain_storage(tensor):
            tap.dtype = tensor.dtype
        else:
            self._fill(tap, tensor)
        return self.taps.add(tap)

    def _bind(self, tensor: torch.Tensor, position: int, *, is_written: bool = False) -> None:
        """Note that a tensor now holds what a tap does."""
        if not _has_plain_storage(tensor):
            self._others[id(tensor)] = (tensor, position)
            return
        # A weak reference keeps the storage's address from being reused, and lets its data go.
        memory = self._memories.setdefault(StorageWeakRef(tensor.untyped_storage()), _Memory([position]))
        if is_written:
            fills_it = (
                is_dense(tensor) and tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes()
            )
            memory.writers = [position] if fills_it else [*memory.writers, position]
            memory.views.clear()
        memory.views[Window.of(tensor)] = position


def _is_a_reordered_part(op: Any, operands: list[torch.Tensor], result: torch.Tensor) -> bool:
    if not (
        getattr(op, "is_view", False) and _has_plain_storage(result) and result.numel() < operands[0].numel()
    ):
        return False
    strides = [stride for stride, size in zip(result.stride(), result.shape, strict=True) if size > 1]
    return strides != sorted(strides, reverse=True)


def _has_plain_storage(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or hasattr(tensor, "__tensor_flatten__")
    return tensor.layout == torch.strided and not is_special


def _can_be_read(tensor: torch.Tensor) -> bool:
    """Say whether a tensor has numbers to give. A subclass has them only if it says how."""
    return not hasattr(tensor, "__tensor_flatten__") or "dequantize" in vars(type(tensor))


def _place(site: Site, op: Any) -> Place:
    return Place([site.module], str(getattr(op, "overloadpacket", op)), site.source, site.code)
