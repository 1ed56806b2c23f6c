"""The steps of any model whose state is among its arguments and results, or inside it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from graphcheck.align.blame import Cause
from graphcheck.check.call.observing import observe
from graphcheck.check.schedules import opening
from graphcheck.check.schedules.schedule import Ending
from graphcheck.check.schedules.step_call import (
    USUAL_STEPS,
    Chosen,
    Chunk,
    Slots,
    StepCall,
    SteppedPart,
    likeliest,
)
from graphcheck.errors import InputError
from graphcheck.interface import assignments, binding, carrying, crossed_state, hidden_state, names
from graphcheck.interface.binding import Bound
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.ports import Interface
from graphcheck.interface.state_links import StateLinks
from graphcheck.loading import trees
from graphcheck.loading.subject import Sample
from graphcheck.options import Options
from graphcheck.reference import generation
from graphcheck.reference.model import Case, Reference

# Chunks in one stream. They are held until it ends, and a model with a state of its own runs them all again
# for each step.
_LONGEST_STREAM = 64


@dataclass(frozen=True)
class Recurrence:
    """The `Script` of such a model."""

    later: SteppedPart
    sources: Mapping[str, str]  # the model's output for each slot
    steps: int
    longest: int  # samples in a row that make one stream; 1 where each is a prompt
    has_state_inside: bool  # the model keeps some of its state itself

    def runs(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        """Yield samples of one shape that follow each other. Too few of them come round again."""
        for _, alike in itertools.groupby(chunks, self._shapes):
            while run := list(itertools.islice(alike, self.longest)):
                yield list(itertools.islice(itertools.cycle(run), max(len(run), self.steps)))

    def _shapes(self, chunk: Chunk) -> list[tuple[str, tuple[int, ...]]]:
        _, sample = chunk
        inputs = self.later.reference.inputs(sample)
        return [
            (path, array.shape) for path, array in inputs.items() if path not in self.later.paths.values()
        ]

    def calls(self, run: list[Chunk], chosen: Chosen = likeliest) -> Iterator[StepCall]:
        part = self.later
        subject = part.reference.subject
        _, sample = run[0]
        their_state: Slots = {}
        our_state: dict[str, Any] = {}  # by the model's paths
        earlier: list[Sample] = []
        for step, (index, chunk) in enumerate(run):
            sample = generation.replaced(subject, chunk if subject.state else sample, our_state)
            call = StepCall(part, step, index, sample, their_state, tuple(earlier))
            yield call
            if not call.deployed:
                return

            their_state = call.next_state()
            for slot, output in self.sources.items():
                if slot in part.paths:
                    our_state[part.paths[slot]] = call.named[output]
            if self.has_state_inside:
                earlier.append(sample)
            if not subject.state:  # the names of a KV cache made it a recurrence, so its sample is a prompt
                sample = generation.advanced(subject, sample, call.named, cached=True, tokens=chosen())


def declared_links(interface: Interface, state: Mapping[str, str]) -> StateLinks:
    """Return the links that a model file's `STATE` declares, from outputs to inputs."""
    unknown = [name for name in state if name not in interface.outputs]
    unknown += [name for name in state.values() if name not in interface.input_names]
    if unknown:
        raise InputError(
            f"STATE names {unknown[0]}, which the {interface.noun} does not have there.{interface.listing()}",
            f'write it as {{"output": "input"}}, with the names of the {interface.noun}.',
        )
    return StateLinks({name: name for name in state.values()}, dict(state))


def script_for(
    reference: Reference, candidate: Runnable, links: StateLinks, options: Options
) -> tuple[Recurrence, Ending]:
    """Return the script, and what making it showed of the candidate's interface."""
    subject = reference.subject
    case = max(reference.cases, key=binding.distinct_inputs)
    bound, paths = _bound(reference, candidate, links, case, options)

    # The model's output for a slot is the one that bears the candidate's name for it, or else its values.
    pairing = observe(case, bound.candidate, options, shallow=True).pairing
    sources = {}
    for position, name in (pairing.names | pairing.misnamed).items():
        if name in links.gives:
            sources[links.gives[name]] = case.tape.outputs[position].name
    paths = {
        slot: path for slot, path in paths.items() if slot in sources or slot not in links.gives.values()
    }

    first = observe(reference.cases[0], bound.candidate, options, shallow=True)
    opened = opening.with_frozen_inputs(reference, bound, first)
    script = Recurrence(
        SteppedPart(reference, opened.first.candidate, links, paths),
        sources,
        steps=options.steps or USUAL_STEPS,
        longest=(options.steps or _LONGEST_STREAM) if subject.state else 1,
        has_state_inside=not paths.keys() >= set(links.takes.values()),
    )

    causes, gaps = list(opened.causes), list(opened.gaps)
    hidden = None if script.has_state_inside else hidden_state.unshared(reference, candidate.interface)
    if isinstance(hidden, Cause):
        causes.append(hidden)
    elif hidden:
        gaps.append(hidden)
    # Wrong names or inputs would look like a crossing too, and are reported by themselves.
    if not opened.causes and not pairing.misnamed:
        crossed = crossed_state.found_in(case.tape, links, paths, sources)
        if crossed:
            causes.append(crossed.but(step=0, file=script.later.file))
    return script, Ending(causes, gaps)


def _bound(
    reference: Reference, candidate: Runnable, links: StateLinks, case: Case, options: Options
) -> tuple[Bound, dict[str, str]]:
    """Return the bound candidate, and the model's input for each slot that has one."""
    subject = reference.subject
    interface = candidate.interface
    samples_hold_the_state = (
        interface.input_paths is not None
        or subject.to_onnx_inputs
        or assignments.possible(interface, case.inputs)
    )
    if samples_hold_the_state:
        bound = binding.bind(candidate, case, subject, options)
    else:
        bound = Bound(carrying.from_zeros(candidate, links.takes, case))

    paths = {}
    for port, slot in links.takes.items():
        if bound.candidate.feeding.paths.get(port) in case.inputs:
            paths[slot] = bound.candidate.feeding.paths[port]
    if not samples_hold_the_state:  # the model may take it through arguments that the samples leave out
        unused = [each.name for each in trees.parameters(subject.module) if each.name not in case.inputs]
        for port, path in names.matching(unused, links.takes).items():
            paths[links.takes[port]] = path
    return bound, paths
