"""Runs a pack of operators, and makes sure that a pass would be the device's or the compiler's own.

Opening a pack runs it once under watch. That refuses it if the device has no kernel for it, if it does not
compile whole, or if one of its calls runs nothing on the device. The run that is judged is watched by no
dispatch mode, under which torch would choose other kernels.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from graphcheck.candidates.kind import NothingToRun
from graphcheck.candidates.torch import op_kinds
from graphcheck.candidates.torch.arguments import Arguments
from graphcheck.candidates.torch.executor import ModuleExecutor, Placement
from graphcheck.candidates.torch.operators.placing import OnDevice
from graphcheck.candidates.torch.survey import ProductWatcher, Survey
from graphcheck.errors import ProviderError, first_line
from graphcheck.reference import record
from graphcheck.reference.calls import tensors_in
from graphcheck.runtime.tensor_files import TensorFile

_NO_WORK = ("detach", "alias", "lift_fresh")
_COPIES = ("to_copy", "copy")  # work only within the device
_BOILERPLATE = " This could be because"  # after the first sentence of torch's message for a missing kernel


class OperatorPlacement(Placement):
    """Its module is a pack, whose children each make one call."""

    def executor(self, module: torch.nn.Module) -> ModuleExecutor:
        return OperatorExecutor(self, module)


class OperatorExecutor(ModuleExecutor):
    """It runs its pack on one sample."""

    def __init__(self, placement: Placement, module: torch.nn.Module) -> None:
        eager = dataclasses.replace(placement.setup, compiled=False)
        super().__init__(dataclasses.replace(placement, setup=eager), module)
        self._setup = placement.setup
        self._first_error: Exception | None = None
        self._graphs = 0  # that inductor has compiled
        with self._as_provider_errors("run autograd"), torch.enable_grad():
            torch.ones(1, requires_grad=True).backward()  # a fork may not, and is then passed over
        if not self._setup.is_on_the_cpu:
            _keep_on(self._device, self._eager)
        if self._setup.compiled:
            torch.compiler.reset()  # all packs share their code, and so dynamo's limit of recompilations
            self._deployed = torch.compile(self._eager, backend=self._compile, fullgraph=True, dynamic=False)

    def survey(self, arguments: Arguments) -> Survey:
        """Return what an eager run shows of the pack, or raise why its results would prove nothing."""
        with self._as_provider_errors("take the inputs"):
            placed = self._placed(arguments)
        self._require_layouts(arguments, placed)

        watcher = _WorkWatcher(self._device)
        outputs: list[str] = []
        with self._trying(), watcher.watching(self._eager):
            outputs = [
                name for name, _ in record.results_of(record.call_model(self._eager, placed.as_sample()))
            ]
        if watcher.saw_an_idle_call and not self._setup.is_on_the_cpu:
            raise NothingToRun(f"the call runs no op on {self._setup.device}")

        if self._setup.compiled:
            self._first_error = None
            with self._trying():
                record.call_model(self._deployed, self._placed(arguments).as_sample())
        self._require_support()
        return watcher.survey(self._eager, outputs, None)

    def run(self, arguments: Arguments) -> dict[str, TensorFile]:
        if self._first_error:  # after it, a device may only repeat that it has failed
            with self._as_provider_errors("run the call"):
                raise self._first_error
        return super().run(arguments)

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        self._graphs += 1
        return torch._dynamo.lookup_backend("inductor")(graph, inputs)

    def _require_layouts(self, arguments: Arguments, placed: Arguments) -> None:
        for (_, given), (_, moved) in zip(arguments.leaves, placed.leaves, strict=True):
            if _is_channels_last(given) and not _is_channels_last(moved):
                raise ProviderError(f"{self._setup.device} does not keep a tensor channels-last")

    def _require_support(self) -> None:
        error = self._first_error
        is_compiled = self._setup.compiled
        if isinstance(error, NotImplementedError):
            raise ProviderError(str(error).strip().partition("\n")[0].partition(_BOILERPLATE)[0])
        if is_compiled and isinstance(error, torch._dynamo.exc.TorchDynamoException):
            raise ProviderError(f"it does not compile as one graph: {first_line(error)}")
        if is_compiled and error is None and not self._graphs:
            raise NothingToRun("torch.compile compiled nothing: the call has no op, or dynamo is turned off")

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            with self._running():
                yield
        except Exception as error:
            self._first_error = error

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(super()._running())
            if self._setup.compiled:
                stack.enter_context(
                    torch._dynamo.config.patch(trace_autograd_ops=True, suppress_errors=False)
                )
            yield

    def _guarding_indices(self, arguments: Arguments) -> contextlib.AbstractContextManager[Any]:
        """The CPU has taken these very indices, and the guard would need kernels of the device."""
        return contextlib.nullcontext()


class _WorkWatcher(ProductWatcher):
    """Also notes whether each call of a pack runs an op on the device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.saw_an_idle_call = False
        self._device = device
        self._has_worked = False  # in the call that is running

    @contextlib.contextmanager
    def watching(self, pack: torch.nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for call in pack.children():
                stack.enter_context(call.register_forward_hook(self._end_call))
            stack.enter_context(self)
            yield

    def _end_call(self, *_: Any) -> None:
        self.saw_an_idle_call |= not self._has_worked
        self._has_worked = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        name = op_kinds.name_of(op)
        on_device = [tensor.device.type == self._device.type for tensor in tensors_in([args, result])]
        if name in _COPIES:
            self._has_worked |= all(on_device)
        elif name not in _NO_WORK:
            self._has_worked |= any(on_device)
        return result


def _keep_on(device: torch.device, pack: torch.nn.Module) -> None:
    """Have the pack make its calls on the device. What reads its results afterwards is left alone."""
    forward = pack.forward

    def forward_on_device(*inputs: torch.Tensor) -> Any:
        with OnDevice(device):
            return forward(*inputs)

    pack.forward = forward_on_device


def _is_channels_last(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return False
    formats = (torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=layout) for layout in formats)
