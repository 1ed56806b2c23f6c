"""Chooses the schedules for a model and a candidate: samples, steps, or both."""

from __future__ import annotations

import dataclasses

from graphcheck.check.schedules import generating, recurrence
from graphcheck.check.schedules.samples import Samples
from graphcheck.check.schedules.schedule import Check, Schedule
from graphcheck.check.schedules.steps import Steps
from graphcheck.check.totals.metrics import Excusing, Metrics
from graphcheck.errors import InputError
from graphcheck.interface import assignments
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.deployment import Deployment
from graphcheck.interface.ports import Interface, Origin
from graphcheck.interface.state_links import ENCODED
from graphcheck.reference import generation
from graphcheck.reference.model import Reference
from graphcheck.reference.pieces import FEATURES

_LISTED_PORTS = 4  # of each file; the rest are its cache


def schedules_for(check: Check, deployment: Deployment[Runnable]) -> list[Schedule]:
    """Return the schedules, in the order in which they run."""
    reference, options = check.reference, check.options
    subject = reference.subject
    candidate = deployment.step
    interface = candidate.interface

    if _generates(reference, deployment):
        return _for_generation(check, deployment)
    if len(deployment.parts) > 1:
        raise _no_model_in_parts(reference, deployment)
    if interface.origin is Origin.FOREIGN and generation.has_encoder(subject):
        _refuse_a_lone_encoder(reference, interface)
    if interface.origin is Origin.FOREIGN and subject.with_a_picture and FEATURES in interface.outputs:
        raise InputError(
            f"{interface.name} is a vision encoder, which is checked with its decoder.",
            "give their folder to --onnx.",
        )

    if subject.state:
        links = recurrence.declared_links(interface, subject.state)
    elif interface.state.loops and options.steps != 1:
        links = interface.state
    elif (options.steps or 1) > 1 and not check.metrics.wants_texts:  # there it is the length of a text
        raise InputError(
            "--steps needs a cache or state, and nothing says which outputs feed which inputs."
            + interface.listing(),
            'name them in the model file, as STATE = {"output": "input"}.',
        )
    else:
        return [Samples(check, candidate)]
    script, ending = recurrence.script_for(reference, candidate, links, options)
    return [Steps(check, script, ending)]


def _generates(reference: Reference, deployment: Deployment[Runnable]) -> bool:
    """Say whether the candidate is the decoder of a transformers model, whose cache no sample holds."""
    interface = deployment.step.interface
    decodes = bool(deployment.front) or interface.state.loops or ENCODED in interface.input_names
    # A conversion of the first sample has just that sample's inputs.
    may_take_a_cache = interface.origin is Origin.FOREIGN or interface.takes_any_call
    subject = reference.subject
    return decodes and may_take_a_cache and not subject.state and generation.makes_its_cache(subject)


def _for_generation(check: Check, deployment: Deployment[Runnable]) -> list[Schedule]:
    script = generating.script_for(check, deployment)
    if not deployment.step.interface.takes_any_call:
        return [generating.GenerationSteps(check, script)]

    # Generation takes the padding and the labels out of a sample. Such a candidate can run it as it is too.
    if check.metrics.wants_texts:  # the steps go first, so that a fault in a sample does not cost the texts
        excusing = dataclasses.replace(check, metrics=Excusing(check.metrics))
        return [generating.GenerationSteps(check, script, probes=False), Samples(excusing, deployment.step)]
    # The metrics count each sample once: by its steps, if those were asked for.
    unmeasured = dataclasses.replace(check, metrics=Metrics(()))
    for_samples, for_steps = (unmeasured, check) if check.options.steps else (check, unmeasured)
    return [
        Samples(for_samples, deployment.step),
        generating.GenerationSteps(for_steps, script, probes=False),
    ]


def _no_model_in_parts(reference: Reference, deployment: Deployment[Runnable]) -> InputError:
    subject = reference.subject
    lines = [f"The folder holds a transformers model in parts, and {subject.name} is none."]
    for part in deployment.parts:
        ports = ", ".join(map(str, part.interface.inputs[:_LISTED_PORTS]))
        lines.append(f"{part.interface.part} takes: {ports}")
    lines.append(f"The model gets: {', '.join(reference.inputs(subject.samples[0]))}")
    return InputError(
        "\n  ".join(lines), "name one file with --onnx, and with --module the submodule that it holds."
    )


def _refuse_a_lone_encoder(reference: Reference, interface: Interface) -> None:
    """Raise for a file that takes nothing for the decoder, and would be blamed for all that it does."""
    inputs = reference.inputs(reference.subject.samples[0])
    for_encoder = {path: array for path, array in inputs.items() if not path.startswith("decoder_")}
    decodes = any("decoder" in name for name in interface.input_names) or "logits" in interface.outputs
    if decodes or len(for_encoder) == len(inputs) or not assignments.possible(interface, for_encoder):
        return
    encoder = generation.encoder_of(reference.subject)
    raise InputError(
        f"{interface.part or interface.name} has no input for the decoder.{interface.listing()}"
        f"\n  The model gets: {', '.join(inputs)}",
        f"if it holds the encoder alone, add --module {encoder.prefix}; or give its folder to --onnx.",
    )
