"""Places a module as its setup says, and runs it: as deployed, surveyed or tapped."""

from __future__ import annotations

import contextlib
import itertools
import traceback
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from graphcheck import disk
from graphcheck.candidates.torch.arguments import Arguments, without_compiling
from graphcheck.candidates.torch.eager_taps import EagerTapper
from graphcheck.candidates.torch.inductor_taps import InductorTapper
from graphcheck.candidates.torch.records import Taps, TensorStore
from graphcheck.candidates.torch.setup import Setup
from graphcheck.candidates.torch.survey import ProductWatcher, Survey
from graphcheck.errors import ProviderCrash, ProviderError, first_line
from graphcheck.loading import guard, trees
from graphcheck.reference import bounds, record, sites
from graphcheck.reference.tape import Site
from graphcheck.runtime import messages
from graphcheck.runtime.tensor_files import TensorFile

# Past its own limit of 8, dynamo would silently run the module eagerly. Probes and steps need about 20.
_MOST_COMPILATIONS = 256


@dataclass(frozen=True)
class Placement:
    """All that an executor is made from."""

    module: torch.nn.Module
    setup: Setup
    input_dtype: torch.dtype | None  # that float inputs are cast to, where the module's is not the model's
    # Each call starts from the module's first state, as the reference's does. Otherwise it lives on, as it
    # will for its users, so that what it wrongly keeps from one call shows in the next.
    forgets: bool
    prefix: str  # the module's name in the whole model
    seed: int
    scratch: Path

    def executor(self, module: torch.nn.Module) -> ModuleExecutor:
        """Return the executor of the module, or of a copy of it."""
        return ModuleExecutor(self, module)


class ModuleExecutor:
    """It changes the module that it is given."""

    def __init__(self, placement: Placement, module: torch.nn.Module) -> None:
        """Raises `ProviderError` if the device is missing, or does not take the module."""
        self._placement = placement
        self._setup = setup = placement.setup
        self._seeds = itertools.count(placement.seed + 1)  # each run makes its own random draws
        self._device = _working_device(setup.device)
        with self._as_provider_errors("take the module"):
            self._module = module.to(self._device, setup.dtype)
            with contextlib.suppress(NotImplementedError):  # an exported program has one mode
                self._module.eval()
        self._eager = without_compiling(self._module)
        self._deployed = self._module
        if setup.compiled and self._eager is self._module:
            with self._as_provider_errors("compile the module"):
                self._deployed = torch.compile(self._module)

    def run(self, arguments: Arguments) -> dict[str, TensorFile]:
        """Return the outputs as deployed."""
        with self._as_provider_errors("run the module"), self._running(), self._store() as store:
            arguments = self._placed(arguments)
            with self._guarding_indices(arguments):
                output = record.call_model(self._deployed, arguments.as_sample())
            return {name: store.save(tensor) for name, tensor in _tensors_of(output).items()}

    def survey(self, arguments: Arguments) -> Survey:
        """Return what an eager run shows of the module. If that raises, so will `run`, which reports it."""
        watcher = ProductWatcher()
        outputs: list[str] = []
        try:
            with self._as_provider_errors("run the module"), _quiet():
                sample = self._placed(arguments).as_sample()
                with guard.preserved(self._eager, self._placement.seed), watcher:
                    outputs = list(_tensors_of(record.call_model(self._eager, sample)))
        except ProviderError as error:
            if isinstance(error, ProviderCrash):  # a failed device would show later runs only its symptoms
                raise
        return watcher.survey(self._eager, outputs, self._placement.input_dtype)

    def tap(self, arguments: Arguments, ports: Mapping[str, str]) -> Taps | None:
        """Return every tensor of a run; None if they cannot be had. `ports` names the inputs."""
        with (
            self._as_provider_errors("read the module's inner tensors"),
            self._running(),
            self._store() as store,
        ):
            arguments = self._placed(arguments)
            tapper: EagerTapper | InductorTapper
            if self._deployed is self._eager:
                tapper = EagerTapper(self._eager, self._placement.prefix, store)
            else:
                tapper = InductorTapper(store)
            for path, leaf in arguments.leaves:
                if isinstance(leaf, torch.Tensor):
                    tapper.add_input(ports.get(path, path), leaf)

            try:
                with tapper.tapping():
                    output = record.call_model(self._deployed, arguments.as_sample())
            except Exception as error:
                disk.raise_if_full(str(error))
                if isinstance(tapper, InductorTapper) or _is_breakdown(error):
                    raise
                tapper.add_failure(error, _site_of(error))
                return tapper.taps

            if isinstance(tapper, InductorTapper) and not tapper.kernels:
                return None
            for name, tensor in _tensors_of(output).items():
                tapper.add_output(name, tensor)
            return tapper.taps

    def _store(self) -> TensorStore:
        return TensorStore(self._placement.scratch)

    def _placed(self, arguments: Arguments) -> Arguments:
        """Return a copy of the arguments on the device, in the module's dtype."""

        def placed(path: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            dtype = self._placement.input_dtype if leaf.is_floating_point() else None
            return leaf.detach().to(self._device, dtype, copy=True)

        return arguments.map_leaves(placed)

    def _guarding_indices(self, arguments: Arguments) -> contextlib.AbstractContextManager[Any]:
        """On a GPU, an index past a table would spoil every later run. The guard would stop a compiler."""
        if self._deployed is not self._eager:
            return contextlib.nullcontext()
        return bounds.guarded_off_the_cpu(self._eager, trees.tensors(arguments.values))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                guard.preserved(self._eager if self._placement.forgets else None, next(self._seeds) % 2**32)
            )
            stack.enter_context(_quiet())
            if self._setup.tf32:  # `preserved` puts these back
                for owner in (
                    torch.backends.cuda.matmul,
                    torch.backends.cudnn.conv,
                    torch.backends.cudnn.rnn,
                ):
                    owner.fp32_precision = "tf32"
            if self._deployed is not self._eager:
                limits = {"recompile_limit": _MOST_COMPILATIONS, "fail_on_recompile_limit_hit": True}
                stack.enter_context(torch._dynamo.config.patch(limits))
            yield

    @contextlib.contextmanager
    def _as_provider_errors(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            disk.raise_if_full(str(error))
            site = _site_of(error)
            where = f" at {site.source}" if site.file else ""
            cause = f"{self._setup.provider} could not {task}: {first_line(error).rstrip('.')}{where}."
            if _is_breakdown(error):
                advice = (
                    "the device failed or ran out of memory, so nothing is known of the module. Check it."
                )
                raise ProviderCrash(cause, advice) from None
            raise ProviderError(
                cause, "mend that line, or try another --runtime, --device or --precision."
            ) from None


def _working_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.ones(1).to(device).cpu()
    except Exception as error:  # torch raises a different type for each kind of absence
        raise ProviderError(
            f"torch {torch.__version__} has no device {name} here: {first_line(error)}",
            "check its name and its driver, and install the build of torch, or the plugin, that has it.",
        ) from None
    return device


def _quiet() -> contextlib.AbstractContextManager[Any]:
    return warnings.catch_warnings(action="ignore")


def _tensors_of(output: Any) -> dict[str, torch.Tensor]:
    return {name: torch.as_tensor(leaf) for name, leaf in record.results_of(output)}


def _is_breakdown(error: Exception) -> bool:
    """Say whether an error is the device's or the machine's, and so says nothing about the module."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError | torch.AcceleratorError):
        return True
    return messages.is_out_of_memory(str(error)) or messages.is_device_failure(str(error))


def _site_of(error: Exception) -> Site:
    """Return the innermost line of the user's own code that an error passed through."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if sites.is_the_users(frame.filename) and frame.filename != contextlib.__file__:
            return Site("", frame.filename, frame.lineno or 0)
    return Site()
