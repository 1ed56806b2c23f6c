"""Makes a candidate of a backend's file, and settles how its ports meet the model's."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path

from graphcheck import progress
from graphcheck.backends.client import BackendWorker, DriverError
from graphcheck.backends.driver import BadFile, Captured, Traits
from graphcheck.candidates.backend import capturing, unsupported
from graphcheck.candidates.backend.candidate import BackendCandidate
from graphcheck.candidates.backend.capturing import FlatModel
from graphcheck.candidates.backend.file import LoadedFile
from graphcheck.candidates.kind import Setting
from graphcheck.errors import ExportError, InputError, ProviderError
from graphcheck.interface import model_ports
from graphcheck.interface.feeding import Feeding
from graphcheck.interface.ports import Interface, Origin
from graphcheck.interface.state_links import StateLinks
from graphcheck.loading import dynamic_shapes


class FileOpener:
    """Opens the given file and the model's conversions. If it `locates`, its errors name a module."""

    def __init__(self, setting: Setting, worker: BackendWorker, *, locates: bool) -> None:
        self.backend = worker.backend
        self._setting = setting
        self._reference = setting.reference
        self._first = setting.reference.cases[0]  # recorded now, while the worker is still importing
        self._worker = worker
        self._locates = locates
        self._model: FlatModel | None = None  # once it is captured
        self._why_fixed: str | None = None  # once its dynamic axes have been refused

    def as_asked(self) -> BackendCandidate:
        """Return the candidate that the options name."""
        self._worker.require_runtime()  # first, as that it is missing is no fault of the model or the file
        against = self._setting.options.against
        if against is None:
            return self.converted(plain=False)
        if not Path(against).is_file():
            raise InputError(f"{against} does not exist.", "check the path.")
        file = LoadedFile(self._worker, Path(against), self._setting.scratch)
        return self._candidate(file, self._loaded(file, Origin.FOREIGN), Origin.FOREIGN, input_paths=None)

    def converted(self, *, plain: bool) -> BackendCandidate:
        """Return the model's conversion, for the default kernels or the `plain` ones."""
        model, written = self._conversion(plain=plain)
        file = LoadedFile(self._worker, written, self._setting.scratch, plain=plain)
        traits = self._loaded(file, Origin.CONVERTED)

        ports = [port.name for port in traits.inputs]
        if len(ports) != len(model.paths):  # so their shapes and values must tell which is which
            return self._candidate(file, traits, Origin.CONVERTED, input_paths=None)
        paths = dict(zip(ports, model.paths, strict=True))

        # `STATE`, and the usual names of a cache, speak of the names that an ONNX export would have.
        input_names, output_names = model_ports.exported_names(self._reference.subject, self._first)
        aliases = {port: input_names[path] for port, path in paths.items() if path in input_names}
        aliases |= dict(zip(traits.outputs, output_names.values(), strict=False))
        file = file.with_aliases(aliases)
        paths = {aliases.get(port, port): path for port, path in paths.items()}
        return self._candidate(file, file.traits, Origin.CONVERTED, paths)

    def on_plain_kernels(self, candidate: BackendCandidate) -> BackendCandidate:
        """Return the same file, fed in the same way, on the kernels that are chosen when it is loaded."""
        file = candidate.file.on_plain_kernels()
        self._loaded(file, candidate.interface.origin)
        return dataclasses.replace(candidate, file=file)

    def _conversion(self, *, plain: bool) -> tuple[FlatModel, Path]:
        """Return the captured model and its file. If dynamic axes are refused, the sizes are fixed."""
        subject = self._reference.subject
        dynamic = self._why_fixed is None
        try:
            if self._model is None:
                scratch = self._setting.scratch
                self._model = capturing.capture(self._reference, self.backend, scratch, dynamic=dynamic)
            return self._model, self._convert(self._model.captured, plain=plain)
        except ExportError as error:
            has_dynamic_axes = dynamic and subject.module is not None and dynamic_shapes.of_model(subject)
            if plain or not has_dynamic_axes:
                raise
            reason = error.cause.splitlines()[0].rstrip(".")
            self._why_fixed = f"the sizes were fixed, since with dynamic axes {reason}"
        self._model = None
        return self._conversion(plain=plain)

    def _loaded(self, file: LoadedFile, origin: Origin) -> Traits:
        """Load a file, and return its traits."""
        title = self.backend.title
        progress.step(f"loading {file.path.name} in {title}")
        try:
            return file.traits
        except DriverError as error:
            if error.kind == BadFile.__name__ and origin is Origin.FOREIGN:
                raise InputError(error.cause, "check that the file is whole, or convert it again.") from None
            raise ProviderError(*self._located(error)) from None

    def _convert(self, captured: Captured, *, plain: bool) -> Path:
        progress.step(f"converting for {self.backend.title}")
        self._worker.require_converter()  # that it is missing is no fault of the model
        folder = tempfile.mkdtemp(dir=self._setting.scratch.absolute())
        task = f"convert {self._reference.subject.name}"
        try:
            path = self._worker.call(task, "convert", model=captured.to_json(), folder=folder, plain=plain)
        except DriverError as error:
            raise ExportError(*self._located(error)) from None
        return Path(path)

    def _located(self, error: DriverError) -> tuple[str, str]:
        """Return an error's cause and next step, with the module of the op that it names."""
        place = unsupported.place_of(error.message, self._reference) if self._locates else ""
        return error.cause + place, "rewrite that step with other ops." if place else error.next_step

    def _candidate(
        self, file: LoadedFile, traits: Traits, origin: Origin, input_paths: Mapping[str, str] | None
    ) -> BackendCandidate:
        is_converted = origin is Origin.CONVERTED
        declares_sizes = not traits.hides_fixed_axes and all(port.shape is not None for port in traits.inputs)
        steady_sizes = {}
        if self._reference.subject.module:  # a file without sizes promises no other batch either
            steady_sizes = model_ports.steady_sizes(self._reference, batch_varies=declares_sizes)
        interface = Interface(
            name=f"its conversion for {self.backend.title}" if is_converted else str(file.path),
            origin=origin,
            inputs=traits.inputs,
            outputs=traits.outputs,
            named_outputs=traits.named_outputs,
            state=StateLinks.by_convention((port.name for port in traits.inputs), traits.outputs),
            input_paths=input_paths,
            part=None if is_converted else file.path.name,
            noun="file",
            why_fixed=self._why_fixed if is_converted else None,
            unpromised_axes=() if declares_sizes else tuple(steady_sizes),
            # A conversion that was made here was asked for no other layout, so there one is a fault.
            channels_last=traits.channels_last and not is_converted,
            lacks_unit_axes=traits.lacks_unit_axes,
        )
        return BackendCandidate(
            file=file,
            declared=interface,
            runtime=self._setting.options.runtime,
            steady_sizes=steady_sizes,
            feeding=Feeding(input_paths or {}),
        )
