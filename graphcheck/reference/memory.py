"""Follows tensors through views and writes in place, by their storage."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from graphcheck.reference.tape import Site, Step, Tape, Value, is_dense, repeating
from graphcheck.tensors.deferred import Deferred


class Window(NamedTuple):
    """The part of a storage that a tensor shows."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conjugate: bool
    negative: bool

    @classmethod
    def of(cls, t: torch.Tensor) -> Window:
        return cls(tuple(t.shape), t.stride(), t.storage_offset(), t.dtype, t.is_conj(), t.is_neg())

    def onto(self, raw: torch.Tensor, wide: bool) -> torch.Tensor:
        """View a flat tensor through this window."""
        flat = raw if wide else raw.view(self.dtype)
        view = flat.as_strided(self.shape, self.stride, self.offset)
        return view.conj() if self.conjugate else -view if self.negative else view


@dataclass
class _Block:
    """One storage: the value that holds all of it now, and the views read since the last write."""

    base: Value
    window: Window
    nbytes: int
    foreign: bool  # made outside the run, and not yet written to
    views: dict[Window, Value] = field(default_factory=dict)


class Memory:
    """Maps each live tensor to the tape's value for what it holds now."""

    def __init__(self, tape: Tape, names: dict[int, str]) -> None:
        self._tape = tape
        self._names = names  # by id of parameter or buffer
        self._blocks: dict[StorageWeakRef, _Block] = {}
        self._others: dict[int, tuple[torch.Tensor, Value]] = {}  # tensors without a plain storage
        self._saved: list[tuple[Any, Any]] = []
        self._saved_deferred: list[tuple[Deferred, Deferred]] = []
        self._allocated: dict[StorageWeakRef, tuple[torch.Tensor, Step]] = {}  # and written by no op so far

    def read(self, tensor: torch.Tensor, site: Site) -> Value:
        """Return the value of `tensor`, adding a leaf or a view where it has none."""
        if not _is_plain(tensor):
            if id(tensor) not in self._others:
                self.bind(tensor, self._leaf(tensor))
            return self._others[id(tensor)][1]
        block, window = self._blocks.get(_key(tensor)), Window.of(tensor)
        if block and window in block.views:
            return block.views[window]
        if block is None or (block.foreign and not block.base.dynamic):
            value = self._leaf(tensor)
            self.bind(tensor, value, foreign=True)
            return value
        run = functools.partial(_view, block.window, block.nbytes, window)
        (value,) = self._tape.add_step("aten.view", site, [block.base], run, [tensor], moves=True).outputs
        block.views[window] = value
        return value

    def bind(self, tensor: torch.Tensor, value: Value, *, foreign: bool = False) -> None:
        """Note that `tensor` holds `value`."""
        if not _is_plain(tensor):
            self._others[id(tensor)] = (tensor, value)
            return
        window = Window.of(tensor)
        fresh = _Block(value, window, tensor.untyped_storage().nbytes(), foreign)
        self._blocks.setdefault(_key(tensor), fresh).views[window] = value

    def holds(self, tensor: torch.Tensor) -> bool:
        """Say whether the tensor's storage has been seen, so that an op which returns it made a view."""
        return _is_plain(tensor) and _key(tensor) in self._blocks

    def allocated(self, tensor: torch.Tensor, step: Step) -> None:
        """Clear a tensor that `step` left empty, so that it shows if something fills it unseen.

        `torch._shape_as_tensor`, numpy and C++ extensions write through a pointer, past the dispatcher.
        """
        if _is_plain(tensor) and not tensor.is_meta and tensor.numel():
            tensor.untyped_storage().fill_(0)
            self._allocated[_key(tensor)] = (tensor.detach(), step)

    def keep_unseen_writes(self) -> None:
        """Put on the tape what was written past the dispatcher, at the end of a run."""
        for key in list(self._allocated):
            self._keep_unseen_write(key)

    def _keep_unseen_write(self, key: StorageWeakRef) -> None:
        tensor, step = self._allocated.pop(key)
        if tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).any():
            step.run = repeating([tensor.clone()])

    def before_write(self, tensor: torch.Tensor) -> None:
        """Keep what a weight or an input held, for the tape and for the user."""
        if _is_plain(tensor) and _key(tensor) in self._allocated:
            self._keep_unseen_write(_key(tensor))
        block = self._blocks.get(_key(tensor)) if _is_plain(tensor) else None
        if block is None or not block.foreign:
            return
        if isinstance(tensor, Deferred):
            self._keep_deferred(tensor, block)
        else:
            self._keep_storage(tensor, block)
        block.foreign = False

    def _keep_deferred(self, tensor: Deferred, block: _Block) -> None:
        self._saved_deferred.append((tensor, tensor.snapshot()))
        for value in block.views.values():
            if value.step is None:
                value.data = value.data.snapshot()
        if not _fills(block.base.data):
            whole = Deferred.over(tensor.shared.source, [tensor.shared.source.size])
            block.base, block.window = self._leaf(whole), Window.of(whole)

    def _keep_storage(self, tensor: torch.Tensor, block: _Block) -> None:
        storage = tensor.untyped_storage()
        self._saved.append((storage, copy := storage.clone()))
        for window, value in block.views.items():
            if value.step is None:
                value.data = value.data.new_empty(0).set_(copy, window.offset, window.shape, window.stride)
        if not block.base.dynamic and not _fills(block.base.data):
            whole = tensor.new_empty(0).set_(copy)
            block.base, block.window = self._leaf(whole), Window.of(whole)

    def written(self, tensor: torch.Tensor, value: Value, site: Site) -> None:
        """Note that `tensor` now holds `value`, which outdates every other view of its storage."""
        block = self._blocks.get(_key(tensor)) if _is_plain(tensor) else None
        if block is None or _fills(tensor):
            if block:
                del self._blocks[_key(tensor)]
            self.bind(tensor, value)
            return
        window, old = Window.of(tensor), block.base
        run = functools.partial(_write, block.window, block.nbytes, window)
        like = torch.empty(old.shape, dtype=old.dtype, device="meta")
        (block.base,) = self._tape.add_step("aten.copy_", site, [old, value], run, [like]).outputs
        block.base.device, block.base.stride, block.base.opaque = old.device, old.stride, False
        block.views = {block.window: block.base, window: value}

    @property
    def written_storages(self) -> list[torch.UntypedStorage]:
        """Those of the tensors that existed before the run, and that it wrote to."""
        return [storage for storage, _ in self._saved]

    def restore(self) -> None:
        """Undo the run's writes to tensors that existed before it."""
        for storage, copy in self._saved:
            if storage.nbytes() == copy.nbytes():
                storage.copy_(copy)
        for tensor, before in self._saved_deferred:
            tensor.shared.source = before.shared.source

    def _leaf(self, tensor: torch.Tensor) -> Value:
        return self._tape.add_value(tensor, data=tensor.detach(), name=self._names.get(id(tensor), ""))


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def _key(tensor: torch.Tensor) -> StorageWeakRef:
    # A weak reference keeps the storage's address from being reused, and lets its data go.
    return StorageWeakRef(tensor.untyped_storage())


def _fills(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes()


def _spread(base: torch.Tensor, window: Window, nbytes: int) -> torch.Tensor:
    """Lay a value out as its storage was."""
    raw = base.new_zeros(nbytes // window.dtype.itemsize)
    raw.as_strided(window.shape, window.stride, window.offset).copy_(base)
    return raw


def _view(base: Window, nbytes: int, window: Window, tensors: list[Any], wide: bool) -> list[Any]:
    if wide and window.dtype != base.dtype:
        raise TypeError("bits cannot be reinterpreted in another width")
    return [window.onto(_spread(tensors[0], base, nbytes), wide)]


def _write(base: Window, nbytes: int, window: Window, tensors: list[Any], wide: bool) -> list[Any]:
    if wide and window.dtype != base.dtype:
        raise TypeError("bits cannot be reinterpreted in another width")
    raw = _spread(tensors[0], base, nbytes)
    window.onto(raw, wide).copy_(tensors[1])
    return [base.onto(raw, wide)]
