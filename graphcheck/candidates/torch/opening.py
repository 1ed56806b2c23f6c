"""Opens a module as a candidate. One run of it shows its outputs and its arithmetic."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from graphcheck import progress
from graphcheck.align.blame import Cause
from graphcheck.candidates.kind import Setting
from graphcheck.candidates.torch import interface
from graphcheck.candidates.torch.arguments import Arguments, arguments_for, without_compiling
from graphcheck.candidates.torch.candidate import TorchCandidate
from graphcheck.candidates.torch.executor import Placement
from graphcheck.candidates.torch.process import ExecutorProcess
from graphcheck.candidates.torch.setup import Setup, first_float_weight
from graphcheck.candidates.torch.survey import Survey
from graphcheck.errors import InputError
from graphcheck.interface import hidden_state, model_ports, state_links
from graphcheck.interface.state_links import StateLinks
from graphcheck.loading import mapping, models
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.reference import generation


class Opener:
    """Opens one module in any setup, and ends all the processes that this takes."""

    def __init__(self, setting: Setting) -> None:
        self._options = setting.options
        self._scratch = setting.scratch
        self._reference = setting.reference
        self._model = setting.reference.subject
        self._processes: list[ExecutorProcess] = []
        self.is_port = setting.options.against is not None
        self._subject = self._port() if self.is_port else self._model
        if self._subject.module is None:
            raise InputError(f"{self._subject.name} is no torch model.", "name one with --against.")
        mapping.widen(self._subject.module)  # it is cast, moved or compiled as the user would

    def _port(self) -> Subject:
        if isinstance(self._options.against, str):
            progress.step(f"loading {self._options.against}")
        return models.without_inputs(self._options.against, self._options.seed)

    def as_asked(self, options: Options) -> TorchCandidate:
        """Return the candidate in the setup that the options ask for."""
        module = self._subject.module
        setup = Setup.of(options, module)
        if without_compiling(module) is not module:
            setup = dataclasses.replace(setup, compiled=True)
        if self.is_port and setup.dtype:
            # A port that has a low precision of its own, as under autocast, is checked as it is.
            as_it_is = self.opened(dataclasses.replace(setup, dtype=None))
            if as_it_is.survey.is_lossy:
                return as_it_is
            as_it_is.process.close()
        return self.opened(setup)

    def opened(self, setup: Setup) -> TorchCandidate:
        """Return the candidate in a setup."""
        case = self._reference.cases[0]
        arguments = arguments_for(self._subject, self._model, case.sample)
        process = self._process(setup)
        self._processes.append(process)
        progress.step(f"placing {self._subject.name} on {setup.provider}")
        survey = process.call("survey", arguments)

        port_names, output_names = model_ports.exported_names(self._model, case)
        declared = interface.interface_of(
            self._subject.name if self.is_port else "itself",
            case,
            arguments,
            [output_names.get(name, name) for name in survey.outputs],
            is_port=self.is_port,
            port_names=port_names,
            state=self._cache_links(process, arguments, survey) if not port_names else None,
        )
        return TorchCandidate(
            reference=self._reference,
            subject=self._subject,
            process=process,
            survey=survey,
            declared=declared,
            output_names=output_names,
            steady_sizes=model_ports.steady_sizes(self._reference) if self.is_port else {},
            notices=list(self._notices(setup, arguments)),
        )

    def _process(self, setup: Setup) -> ExecutorProcess:
        return ExecutorProcess(self._placement(setup))

    def _placement(self, setup: Setup) -> Placement:
        module = self._subject.module
        input_dtype = setup.dtype
        ours, theirs = first_float_weight(self._model.module), first_float_weight(module)
        if input_dtype is None and ours is not None and theirs is not None and ours.dtype != theirs.dtype:
            input_dtype = theirs.dtype
        return Placement(
            module if setup.compiled else without_compiling(module),
            setup,
            input_dtype,
            forgets=not self.is_port or self._model_keeps_state,
            prefix=self._subject.prefix,
            seed=self._options.seed,
            scratch=self._scratch,
        )

    @functools.cached_property
    def _model_keeps_state(self) -> bool:
        if self._model.module is None:
            return False
        return isinstance(hidden_state.found_in(self._reference, self._reference.cases[0]), Cause)

    def _cache_links(
        self, process: ExecutorProcess, arguments: Arguments, survey: Survey
    ) -> StateLinks | None:
        """Return the links of a KV cache that the candidate takes and returns, if steps are due."""
        model, steps = self._model, self._options.steps
        returns_its_cache = state_links.slots(value.name for value in self._reference.cases[0].tape.outputs)
        is_due_by_default = returns_its_cache and not process.placement.setup.compiled  # each step compiles
        if model.state or steps == 1 or not (steps or is_due_by_default):
            return None

        if not generation.makes_its_cache(model):  # so the samples hold it
            takes = state_links.slots(path for path, _ in arguments.leaves)
            links = StateLinks(takes, state_links.slots(survey.outputs))
            return links if links.loops else None

        candidate = dataclasses.replace(model, module=without_compiling(self._subject.module))
        if not generation.takes_a_cache(candidate):
            return None
        prompt = next(generation.prompts(model, model.samples[0], cached=True, positioned=True))
        slots = state_links.slots(process.call("survey", arguments_for(self._subject, model, prompt)).outputs)
        return StateLinks(slots, slots) if slots else None

    def _notices(self, setup: Setup, arguments: Arguments) -> Iterator[str]:
        if setup.device.startswith("cuda") and not setup.tf32:
            yield "TF32 was off, so that a small fault would show; --precision tf32 turns it on."
        if not self.is_port:
            return
        name = self._subject.name
        yield from self._subject.notices
        if any(module.training for module in without_compiling(self._subject.module).modules()):
            yield f"{name} was in training mode; it was checked in eval mode."
        if self._options.weights is not None or self._options.arg:
            yield f"--weights and --arg are for the model; {name} builds itself."
        for parameter, argument in arguments.keywords.items():
            if parameter != argument:
                yield f"The port's {parameter} got the model's {argument}."

    def close(self) -> None:
        for process in self._processes:
            process.close()
