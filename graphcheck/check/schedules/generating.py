"""The steps of a transformers model, which makes its own cache: the prompt, and then token after token."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from graphcheck.check.schedules.step_call import (
    USUAL_STEPS,
    Chosen,
    Chunk,
    Slots,
    StepCall,
    SteppedPart,
    likeliest,
    run_plainly,
)
from graphcheck.errors import InputError
from graphcheck.interface import assignments, decoder, state_links
from graphcheck.interface.assignments import Inputs
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.deployment import Deployment
from graphcheck.interface.feeding import Feeding
from graphcheck.interface.state_links import ENCODED, StateLinks
from graphcheck.loading.subject import Sample
from graphcheck.options import Options
from graphcheck.reference import bounds, generation, sampling
from graphcheck.reference.model import Reference


@dataclass(frozen=True)
class Generation:
    """The `Script` of such a model."""

    encoder: SteppedPart | None
    prompt: SteppedPart
    later: SteppedPart
    steps: int
    cached: bool  # otherwise each step reads the whole text again

    def runs(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        subject = self.prompt.reference.subject
        interface = self.later.candidate.interface
        positioned = interface.takes_any_call or "position_ids" in interface.input_names
        for index, sample in chunks:
            for prompt in generation.prompts(subject, sample, cached=self.cached, positioned=positioned):
                yield [(index, prompt)] * self.steps

    def calls(self, run: list[Chunk], chosen: Chosen = likeliest) -> Iterator[StepCall]:
        reference = self.prompt.reference
        index, sample = run[0]
        state: Slots = {}
        if self.encoder:
            call = StepCall(self.encoder, 0, index, generation.for_encoder(sample), state)
            yield call
            sample = generation.for_decoder(sample, call.output)
            state = call.next_state()
        elif generation.has_encoder(reference.subject):
            sample = _with_own_encoding(reference, sample)

        for step in range(len(run)):
            if step == 0 and self._lacks_a_prompt_part(state):  # so it starts from the model's own cache
                output, named = run_plainly(reference, sample)
            else:
                call = self._call(step, index, sample, state)
                yield call
                if not call.deployed:
                    return
                output, named = call.output, call.named
                state = call.next_state()
            sample = generation.advanced(
                reference.subject, sample, named, cached=self.cached, tokens=chosen()
            )
            if self.cached:
                sample = generation.with_cache(sample, output)

    def _lacks_a_prompt_part(self, state: Slots) -> bool:
        """Say whether it reads a part of the cache that no file makes, as a decoder with past does."""
        links = self.prompt.links
        return not set(links.takes.values()) <= {*state, *links.gives.values()}

    def _call(self, step: int, index: int, sample: Sample, state: Slots) -> StepCall:
        longest = generation.context_length(self.prompt.reference.subject)
        is_past_context = longest is not None and generation.length_of_text(sample) > longest
        with bounds.guarded() if is_past_context else contextlib.nullcontext():
            call = StepCall(self.later if step else self.prompt, step, index, sample, state)
        # torch computes rotary positions for any length, where a graph has a table of them.
        if is_past_context and not call.deployed:
            raise InputError(f"the model's context ends after {longest} tokens", "give a shorter prompt.")
        return call


def script_for(reference: Reference, deployment: Deployment[Runnable], options: Options) -> Generation:
    """Return the script, with each part of the deployment bound to its share of the model."""
    subject = reference.subject
    cached = bool(deployment.step.interface.state.takes)
    prompt = next(generation.prompts(subject, subject.samples[0], cached=cached, positioned=True))
    encoder = _encoder_part(reference, deployment.encoder, prompt) if deployment.encoder else None
    if generation.has_encoder(subject):
        prompt = _with_own_encoding(reference, prompt)

    inputs = reference.inputs(prompt)
    _, named = run_plainly(reference, prompt)
    cache = {name: sampling.plain(named[name]) for name in state_links.slots(named)}
    first = _decoder_part(reference, deployment.prompt, inputs, cache, after_encoder=encoder is not None)
    later = first
    if deployment.step is not deployment.prompt:
        later = _decoder_part(reference, deployment.step, inputs, cache, after_encoder=encoder is not None)
    return Generation(encoder, first, later, options.steps or (USUAL_STEPS if cached else 1), cached)


def _with_own_encoding(reference: Reference, prompt: Sample) -> Sample:
    """Return an encoder-decoder's prompt for its decoder, with the model's own encoding."""
    encoder = reference.of(generation.encoder_of(reference.subject))
    encoding, _ = run_plainly(encoder, generation.for_encoder(prompt))
    return generation.for_decoder(prompt, encoding)


def _encoder_part(reference: Reference, candidate: Runnable, prompt: Sample) -> SteppedPart:
    subject = reference.subject
    if not generation.has_encoder(subject):
        raise InputError(
            f"{candidate.label} is an encoder, and {subject.name} has none.", "check the model's name."
        )
    encoder = reference.of(generation.encoder_of(subject))
    interface = candidate.interface
    paths = assignments.required(interface, encoder.inputs(generation.for_encoder(prompt)))[0]

    encodings = [name for name in interface.outputs if name.endswith(("hidden_state", "hidden_states"))]
    gives = {(encodings or interface.outputs)[0]: ENCODED, **interface.state.gives}
    return SteppedPart(encoder, candidate.fed(Feeding(paths)), StateLinks(gives=gives))


def _decoder_part(
    reference: Reference, candidate: Runnable, prompt: Inputs, cache: Inputs, *, after_encoder: bool
) -> SteppedPart:
    """Return a decoder's part, given the model's inputs for the prompt and the cache that it returns."""
    interface = candidate.interface
    path_in_slot = state_links.by_slot(cache)
    cache_outputs = {name: path_in_slot.get(slot) for name, slot in interface.state.gives.items()}
    encodings = [path for path in prompt if path.startswith(generation.ENCODED)]
    if encodings:
        path_in_slot[ENCODED] = encodings[0]

    if interface.takes_any_call:
        feeding = Feeding({path: path for path in prompt})
    else:
        feeding = decoder.feeding_of(interface, prompt, cache)
    takes = dict(interface.state.takes)
    if after_encoder and ENCODED in interface.input_names:
        takes[ENCODED] = ENCODED

    mask = "decoder_attention_mask" if generation.has_encoder(reference.subject) else "attention_mask"
    return SteppedPart(
        reference,
        dataclasses.replace(candidate, feeding=feeding, cache=cache_outputs),
        StateLinks(takes, interface.state.gives),
        paths=path_in_slot,
        optional_outputs=(*generation.CACHES, "encoder_last_hidden_state"),
        made_inputs=(mask, "position_ids", "cache_position"),
    )
