"""Decides whether a model runs in steps, and what of it each file holds."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from graphcheck.align.blame import Cause
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.candidates.onnx.folder import Deployment
from graphcheck.check.call.observing import observe
from graphcheck.check.schedules import frozen_inputs, step_call
from graphcheck.check.schedules.step_call import Generation, Part, Recurrence, Script
from graphcheck.errors import InputError
from graphcheck.graph import names
from graphcheck.interface import carrying, crossed_state, hidden_state, matching, settling, state_links
from graphcheck.interface.state_links import Carried
from graphcheck.loading import trees
from graphcheck.options import Options
from graphcheck.reference import generation, sampling
from graphcheck.reference.model import Case, Reference
from graphcheck.results import Gap

# A fault of the cache shows at the second or third call, and further calls cost little beside the layers.
USUAL_STEPS = 8
# Chunks in one stream. They are held until it ends, and a model with a state of its own runs them all again
# for each step.
_LONGEST_STREAM = 64
_ENCODED = "encoder_hidden_states"


class Planned(NamedTuple):
    """A script, and what making it showed of the model's interface."""

    script: Script
    causes: tuple[Cause, ...] = ()
    gaps: tuple[Gap, ...] = ()


def plan(reference: Reference, files: Deployment, options: Options) -> Planned | None:
    """Return how the model runs in steps; None for one call of one file."""
    subject, graph = reference.subject, files.step.source.graph
    carried = Carried.by_convention(graph)
    decodes = files.encoder or carried.loops or any(port.name == _ENCODED for port in graph.inputs)
    if decodes and files.step.source.foreign and not subject.state and generation.makes_its_cache(subject):
        return _generation(reference, files, options)
    if len(files.parts) > 1:
        held = "".join(
            f"\n  {p.source.graph.path.name} takes: {', '.join(map(str, p.source.graph.inputs[:4]))}"
            for p in files.parts
        )
        raise InputError(
            f"The folder holds a transformers model in parts, and {subject.name} is none.{held}"
            f"\n  The model gets: {', '.join(reference.inputs(subject.samples[0]))}",
            "name one file with --onnx, and with --module the submodule that it holds.",
        )
    if files.step.source.foreign and generation.has_encoder(subject):
        _refuse_an_encoder(reference, files.step)
    if subject.state:
        return _recurrence(reference, files.step, _declared(files.step, subject.state), options)
    if carried.loops and options.steps != 1:
        return _recurrence(reference, files.step, carried, options)
    if (options.steps or 1) > 1:
        raise InputError(
            "--steps needs a cache or state, and nothing says which outputs feed which inputs."
            + _ports(files.step),
            'name them in the model file, as STATE = {"output": "input"}.',
        )
    return None


def _refuse_an_encoder(reference: Reference, candidate: OnnxCandidate) -> None:
    """A file that takes nothing for the decoder would be blamed for all that the decoder does."""
    encoder, sample = generation.encoder_of(reference.subject), reference.subject.samples[0]
    given, graph = reference.inputs(sample), candidate.source.graph
    own = {path: array for path, array in given.items() if not path.startswith("decoder_")}
    decodes = any("decoder" in port.name for port in graph.inputs) or "logits" in graph.outputs
    if (
        len(own) < len(given)
        and not decodes
        and matching.possible_ways(graph, own, matching.by_name(graph, own))
    ):
        raise InputError(
            f"{graph.path.name} has no input for the decoder.{_ports(candidate)}"
            f"\n  The model gets: {', '.join(given)}",
            f"if it holds the encoder alone, add --module {encoder.prefix}; or give its folder to --onnx.",
        )


def _ports(candidate: OnnxCandidate) -> str:
    graph = candidate.source.graph
    return f"\n  It takes: {', '.join(map(str, graph.inputs))}\n  It gives: {', '.join(graph.outputs)}"


def _declared(candidate: OnnxCandidate, links: dict[str, str]) -> Carried:
    graph = candidate.source.graph
    inputs = {port.name for port in graph.inputs}
    if wrong := [
        *(n for n in links if n not in graph.outputs),
        *(n for n in links.values() if n not in inputs),
    ]:
        raise InputError(
            f"STATE names {wrong[0]}, which the graph does not have there.{_ports(candidate)}",
            'write it as {"output": "input"}, with the names of the graph.',
        )
    return Carried({name: name for name in links.values()}, dict(links))


def _generation(reference: Reference, files: Deployment, options: Options) -> Planned:
    subject, carried = reference.subject, Carried.by_convention(files.step.source.graph)
    sample = next(
        generation.prompts(subject, subject.samples[0], cached=bool(carried.takes), positioned=True)
    )
    encoder = None
    if files.encoder and not generation.has_encoder(subject):
        raise InputError(
            f"{files.encoder.label} is an encoder, and {subject.name} has none.", "check the model's name."
        )
    if files.encoder:
        part, graph = reference.of(generation.encoder_of(subject)), files.encoder.source.graph
        given = part.inputs(generation.for_encoder(sample))
        way = matching.ways(graph, given, matching.by_name(graph, given))[0]
        hidden = next(
            (name for name in graph.outputs if name.endswith(("hidden_state", "hidden_states"))),
            graph.outputs[0],
        )
        gives = {hidden: _ENCODED} | Carried.by_convention(graph).gives
        encoder = Part(part, files.encoder.fed(way), Carried({}, gives))
    if generation.has_encoder(subject):
        sample = step_call.encoded(reference, sample)
    first, named = reference.inputs(sample), step_call.run_plainly(reference, sample)[1]
    cache = {name: sampling.plain(named[name]) for name in state_links.slots(named)}
    paths = {slot: name for name, slot in state_links.slots(cache).items()}
    paths.update((_ENCODED, path) for path in reversed(first) if path.startswith(generation.ENCODED))

    def decoder(candidate: OnnxCandidate) -> Part:
        own = Carried.by_convention(candidate.source.graph)
        own.takes.update(
            {_ENCODED: _ENCODED}
            if encoder and any(p.name == _ENCODED for p in candidate.source.graph.inputs)
            else {}
        )
        candidate = carrying.naming_cache(carrying.as_decoder(candidate, first, cache), cache)
        aside = (*generation.CACHES, "encoder_last_hidden_state")
        mask = "decoder_attention_mask" if generation.has_encoder(subject) else "attention_mask"
        return Part(reference, candidate, own, paths, aside, (mask, "position_ids", "cache_position"))

    prompt, steps = decoder(files.prompt), options.steps or (USUAL_STEPS if carried.takes else 1)
    later = prompt if files.step is files.prompt else decoder(files.step)
    return Planned(Generation(encoder, prompt, later, steps, cached=bool(carried.takes)))


def _recurrence(
    reference: Reference, candidate: OnnxCandidate, carried: Carried, options: Options
) -> Planned:
    subject, graph = reference.subject, candidate.source.graph
    case = max(reference.cases, key=settling.distinct_inputs)
    whole = (
        candidate.source.exported
        or subject.to_onnx_inputs
        or matching.possible_ways(graph, case.inputs, matching.by_name(graph, case.inputs))
    )
    if whole:
        fed = settling.settle(candidate, case, candidate.tolerance(options, case), subject)
    else:
        fed = settling.Fed(carrying.from_zeros(candidate, carried.takes, case))
    paths = {
        slot: fed.candidate.way[name]
        for name, slot in carried.takes.items()
        if fed.candidate.way.get(name) in case.inputs
    }
    optional = [p.name for p in trees.parameters(subject.module) if p.name not in case.inputs]
    paths |= {
        carried.takes[name]: path
        for name, path in names.matching(optional, carried.takes).items()
        if not whole
    }
    sources, misnamed = _sources(case, fed.candidate, carried, options)
    lacking = frozen_inputs.inputs_of(
        reference, observe(reference.cases[0], fed.candidate, options, shallow=True)
    )
    candidate = dataclasses.replace(fed.candidate, frozen=lacking.numbers)
    fed = settling.Fed(candidate, (*fed.causes, *lacking.causes), (*fed.gaps, *lacking.gaps))
    paths = {
        slot: path for slot, path in paths.items() if slot in sources or slot not in carried.gives.values()
    }
    inside = not paths.keys() >= set(carried.takes.values())
    steps = options.steps or USUAL_STEPS
    longest = (options.steps or _LONGEST_STREAM) if subject.state else 1
    script = Recurrence(Part(reference, fed.candidate, carried, paths), sources, steps, longest, inside)
    found = None if inside or reference.graph else hidden_state.carried(reference, reference.cases[0])
    causes = (*fed.causes, found) if isinstance(found, Cause) else fed.causes
    if not (fed.causes or misnamed) and (
        crossed := crossed_state.crossed(case.tape, carried, paths, sources)
    ):
        causes += (crossed.but(step=0, file=script.later.file),)
    return Planned(script, causes, (*fed.gaps, found) if isinstance(found, Gap) else fed.gaps)


def _sources(
    case: Case, candidate: OnnxCandidate, carried: Carried, options: Options
) -> tuple[dict[str, str], bool]:
    """Return the model's output for each slot: the one that bears the graph's name, or else its values.

    Also say whether those two contradict each other, which the first step then reports.
    """
    seen = observe(case, candidate, options, shallow=True)
    pairs = seen.pairs | seen.pairing.misnamed
    return {
        carried.gives[name]: case.tape.outputs[p].name for p, name in pairs.items() if name in carried.gives
    }, bool(seen.pairing.misnamed)
