"""Runs a model so that every run starts alike, and nothing of the user's is changed."""

from __future__ import annotations

import collections
import contextlib
import copy
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

# Of a larger model, each run copies only the parameters that its recorded run was seen to write to.
_COPIED_PARAMETER_BYTES = 16 << 20
_written_parameters = WeakIdKeyDictionary()
_CONTAINERS = {list, dict, set, collections.OrderedDict, collections.defaultdict, collections.deque}
_KEPT = {*_CONTAINERS, torch.Tensor, torch.nn.Parameter}


@contextlib.contextmanager
def preserved(module: Any, seed: int) -> Iterator[None]:
    """Run the block seeded, in eval mode and in full precision; then put everything back."""
    with seeded(seed), plain_kernels(), _restored(module), torch.no_grad():
        if module is not None and any(m.training for m in module.modules()):
            with contextlib.suppress(NotImplementedError):  # an exported program has one mode
                module.eval()
        yield


def note_written(module: torch.nn.Module, storages: Sequence[torch.UntypedStorage]) -> None:
    """Have every later run put back the parameters that lie in these storages, however large they are."""
    if not storages:
        return
    addresses = {storage.data_ptr() for storage in storages}
    for parameter in filter(_is_dense, module.parameters()):
        if parameter.untyped_storage().data_ptr() in addresses:
            _written_parameters[parameter] = True


def is_lazy(module: torch.nn.Module) -> bool:
    """Say whether a model makes some of its weights in its first run."""
    return any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


class Randomness:
    """The state of Python's, numpy's and torch's generators, as it is now."""

    def __init__(self) -> None:
        self._save()

    def _save(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch = [(generator, generator.get_state()) for generator in _torch_generators()]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in self._torch:
            generator.set_state(state)

    def copy(self) -> Randomness:
        return copy.copy(self)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Draw from this state in the block, which moves it on; then put the caller's back."""
        callers = Randomness()
        self.restore()
        try:
            yield
        finally:
            self._save()
            callers.restore()


def _torch_generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's, numpy's and torch's generators for the block."""
    callers = Randomness()
    try:
        random.seed(seed)
        np.random.seed(seed)
        for generator in _torch_generators():
            generator.manual_seed(seed)
        yield
    finally:
        callers.restore()


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Turn off the attention fast path, which no exporter takes, and TF32."""
    backends = torch.backends
    with contextlib.ExitStack() as stack:
        stack.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        backends.mha.set_fastpath_enabled(False)
        owners = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        owners += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
        for owner in owners:
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        # torch.export reads the older switches, and reading one raises if it disagrees with the newer ones.
        for read, write, plain in (
            (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
            (torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32, False),
        ):
            try:
                before = read()
            except RuntimeError:
                # They disagree already, so this one could not be put back. Nothing is hidden: kernels obey
                # the newer switches, which are set below, and an export that reads this one fails aloud.
                continue
            if before != plain:
                stack.callback(write, before)
                write(plain)
        for owner in owners:
            if owner.fp32_precision in ("tf32", "bf16"):
                owner.fp32_precision = "ieee"
        yield


@contextlib.contextmanager
def _restored(root: Any) -> Iterator[None]:
    modules = [] if root is None else list(root.modules())
    modes = [module.training for module in modules]
    attributes = [vars(module) for module in modules]
    held = [(key, v) for names in attributes for key, v in names.items() if type(v) in _KEPT]
    tables = [(key, v) for key, v in held if type(v) in _CONTAINERS]
    # transformers adds hooks on its first run. Those that callers remove in the block stay removed.
    hooks = [(v, {*v}) for key, v in tables if "hook" in key and isinstance(v, dict)]
    owned = [v for key, v in tables if "hook" not in key]
    containers = [(container, container.copy()) for container in attributes + owned]
    loose = [v for _, v in held if type(v) not in _CONTAINERS]
    # This runs for every sample, and `parameters()` would walk the model again.
    by_id = {id(p): p for module in modules for p in module._parameters.values() if _is_dense(p)}
    parameters = list(by_id.values())
    homes = [(parameter, parameter.data) for parameter in parameters]  # `weight.data = ...` moves one
    contents = [(tensor, tensor.detach().clone()) for tensor in _writable_tensors(modules, loose, parameters)]
    try:
        yield
    finally:
        for table, keys in hooks:
            for key in table.keys() - keys if table else ():
                del table[key]
        for container, before in containers:
            if container or before:
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(before)
        for module, mode in zip(modules, modes, strict=True):
            if module.training != mode:
                module.training = mode
        for parameter, home in homes:
            if not _is_at(parameter, home):
                parameter.data = home
        for tensor, before in contents:
            _put_back(tensor, before)


def _writable_tensors(
    modules: list[Any], loose: list[torch.Tensor], parameters: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Return the tensors that a run may write to in place."""
    found = [*loose, *(buffer for module in modules for buffer in module._buffers.values())]
    # An embedding with `max_norm` renormalizes its table in place.
    found += [
        module.weight for module in modules if vars(module).get("max_norm") and hasattr(module, "weight")
    ]
    if sum(parameter.nbytes for parameter in parameters) <= _COPIED_PARAMETER_BYTES:
        found += parameters
    elif _written_parameters:
        found += [parameter for parameter in parameters if parameter in _written_parameters]
    return [tensor for tensor in found if _is_dense(tensor)]


def _is_dense(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and value.layout == torch.strided and not (value.is_meta or value.is_nested)


def _is_at(tensor: torch.Tensor, home: torch.Tensor) -> bool:
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) == (home.data_ptr(), home.shape, home.stride())


def _put_back(tensor: torch.Tensor, before: torch.Tensor) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (before.shape, before.dtype, before.device):
        tensor.data = before
    elif not torch.equal(tensor, before):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(before)
