"""The steps of a transformers model, which makes its own cache: the prompt, and then token after token."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from graphcheck.check.schedules import embedding
from graphcheck.check.schedules.embedding import Embedder
from graphcheck.check.schedules.schedule import Check, Ending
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
from graphcheck.check.schedules.steps import Steps
from graphcheck.errors import InputError
from graphcheck.interface import assignments, decoder, state_links
from graphcheck.interface.assignments import Inputs
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.deployment import Deployment
from graphcheck.interface.feeding import Feeding
from graphcheck.interface.state_links import ENCODED, StateLinks
from graphcheck.loading import pictures
from graphcheck.loading.subject import Sample, Subject
from graphcheck.options import Options
from graphcheck.precision import coarsest
from graphcheck.reference import bounds, generation, pieces, sampling
from graphcheck.reference.model import Reference
from graphcheck.reference.pieces import EMBEDDINGS, HIDDEN
from graphcheck.results import Gap


@dataclass
class Generation:
    """The `Script` of such a model."""

    encoder: SteppedPart | None
    prompt: SteppedPart
    later: SteppedPart
    steps: int
    cached: bool  # otherwise each step reads the whole text again
    embedder: Embedder | None = None  # before a decoder that takes embeddings
    made_up: Sample | None = None  # with a picture, in place of a made-up text that has none
    longest_text: int = 0  # in tokens, of the steps so far that followed the reference
    _restarts_positions: bool | None = None  # None until a step has shown it

    def runs(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        subject = self.prompt.reference.subject
        interface = self.later.candidate.interface
        positioned = interface.takes_any_call or "position_ids" in interface.input_names
        for index, sample in [(0, self.made_up)] if self.made_up else chunks:
            for prompt in generation.prompts(subject, sample, cached=self.cached, positioned=positioned):
                yield [(index, prompt)] * self.steps

    def calls(self, run: list[Chunk], chosen: Chosen = likeliest) -> Iterator[StepCall]:
        reference = self.prompt.reference
        index, sample = run[0]
        if self.prompt.candidate.interface.gives_last_logits:
            sample = generation.with_last_logits_only(reference.subject, sample)
        state: Slots = {}
        if self.encoder:
            call = StepCall(self.encoder, 0, index, generation.for_encoder(sample), state)
            yield call
            sample = generation.for_decoder(sample, call.output)
            state = call.next_state()
        elif generation.has_encoder(reference.subject):
            sample = _with_own_encoding(reference, sample)

        for step in range(len(run)):
            given = sample
            if self.embedder:
                if step and not self.cached:
                    raise InputError("a decoder of embeddings needs a cache to go on", "leave --steps out.")
                embedded = yield from self.embedder.calls(step, index, sample)
                if embedded is None:
                    return
                given, sample, state = embedded.sample, embedded.text, {**state, **embedded.slots}
            if step == 0 and self._lacks_a_prompt_part(state):  # so it starts from the model's own cache
                output, named = run_plainly(reference, given)
            else:
                call = self._call(step, index, given, state)
                yield call
                if not call.deployed:
                    return
                output, named = call.output, call.named
                state = call.next_state()
                if chosen is likeliest:
                    self.longest_text = max(self.longest_text, generation.length_of_text(sample))
            sample = generation.advanced(
                reference.subject, sample, named, cached=self.cached, tokens=chosen()
            )
            if self.cached:
                sample = generation.with_cache(sample, output)
            if self.cached and self._needs_positions(sample):
                sample = generation.with_positions(reference.subject, sample)

    def _needs_positions(self, later_step: Sample) -> bool:
        """Say whether the model must be told where its tokens stand: as the file is, or for not counting."""
        interface = self.later.candidate.interface
        if "position_ids" in interface.input_names:
            return True
        if interface.takes_any_call:  # it gets the model's own call, and counts as the model does
            return False
        if self._restarts_positions is None:
            reference = self.later.reference
            self._restarts_positions = generation.restarts_positions(
                reference.subject, later_step, reference.seed
            )
        return self._restarts_positions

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


class GenerationSteps(Steps):
    """The schedule of a `Generation`, which learns some things only as its samples come."""

    script: Generation

    def finish(self) -> Ending:
        ending = super().finish()
        self.check.log.longest_text = self.script.longest_text
        embedder = self.script.embedder
        if embedder is None:
            return ending
        return dataclasses.replace(ending, causes=embedder.side_inputs.causes, gaps=embedder.gaps)


def script_for(check: Check, deployment: Deployment[Runnable]) -> Generation:
    """Return the script, with each part of the deployment bound to its share of the model."""
    reference, options = check.reference, check.options
    subject = reference.subject
    made_up = None
    if deployment.vision and subject.with_a_picture:
        made_up = embedding.first_that_fits(check, deployment.vision, subject.with_a_picture())
        check.log.notices.append("The picture was made up; give your own with --inputs.")
    cached = bool(deployment.step.interface.state.takes)
    prompt = next(generation.prompts(subject, made_up or subject.samples[0], cached=cached, positioned=True))
    encoder = _encoder_part(reference, deployment.encoder, prompt) if deployment.encoder else None
    if generation.has_encoder(subject):
        prompt = _with_own_encoding(reference, prompt)

    embedder = _embedder_for(check, deployment, prompt)
    made_before = [ENCODED] if encoder else []
    if embedder:
        prompt = embedder.as_the_model_does(0, prompt).sample
        made_before = embedder.slots
    else:
        for part in filter(None, (deployment.vision, deployment.embedding)):
            check.log.ledger.lack(
                Gap(part.interface.part or part.label, "the samples have no tokens to embed")
            )
    if _gives_hidden_states(deployment.step, subject):
        reference = reference.of(pieces.with_hidden_states(subject))

    inputs = reference.inputs(prompt)
    _, named = run_plainly(reference, prompt)
    cache = {name: sampling.plain(named[name]) for name in state_links.slots(named)}

    def bound(candidate: Runnable) -> SteppedPart:
        part = _decoder_part(reference, candidate, inputs, cache, made_before)
        if _gives_hidden_states(candidate, subject) and "logits" not in candidate.interface.outputs:
            check.log.notices.append(f"{part.file} ends before the model's head, which was not checked.")
            part = dataclasses.replace(part, optional_outputs=(*part.optional_outputs, "logits"))
        return dataclasses.replace(part, inherits=_coarser_before(candidate, deployment, options))

    first = bound(deployment.prompt)
    later = first if deployment.step is deployment.prompt else bound(deployment.step)
    steps = options.steps or (USUAL_STEPS if cached else 1)
    return Generation(encoder, first, later, steps, cached, embedder, made_up)


def _gives_hidden_states(candidate: Runnable, subject: Subject) -> bool:
    """Say whether a file returns what the model's head reads, which the model itself does not return."""
    interface, model = candidate.interface, subject.module
    has_a_head = hasattr(model, "get_decoder") and model.get_output_embeddings() is not None
    is_a_file = not interface.takes_any_call
    return HIDDEN in interface.outputs and is_a_file and has_a_head and not generation.has_encoder(subject)


def _embedder_for(check: Check, deployment: Deployment[Runnable], prompt: Sample) -> Embedder | None:
    """Return what goes before a decoder that takes embeddings where the samples have tokens."""
    subject, interface = check.reference.subject, deployment.prompt.interface
    if interface.takes_any_call or EMBEDDINGS in prompt.kwargs or not hasattr(subject.module, "get_decoder"):
        return None
    if EMBEDDINGS not in interface.input_names:
        has_a_picture = "pixel_values" in prompt.kwargs and pictures.token_of(subject.module) is not None
        if has_a_picture and "pixel_values" not in interface.input_names:
            raise InputError(
                f"The sample has a picture, and {interface.name} takes neither that nor embeddings.",
                "give texts alone, or the folder with the vision encoder and a decoder of embeddings.",
            )
        return None
    if generation.has_encoder(subject):
        raise InputError(
            f"{interface.name} takes embeddings, and such files of an encoder-decoder are not run together.",
            "name one file with --onnx, and with --module the submodule that it holds.",
        )
    if deployment.vision and pictures.token_of(subject.module) is None:
        raise InputError(
            f"{deployment.vision.label} is a vision encoder, and {subject.name} has no tokens for pictures.",
            "check the model's name, or name the decoder's file with --onnx.",
        )
    return Embedder(check, deployment, prompt)


def _coarser_before(decoder: Runnable, deployment: Deployment[Runnable], options: Options) -> str | None:
    """Return the precision of the files that feed a decoder, where it is coarser than the decoder's own."""
    own = decoder.arithmetic.tolerance(options).policy
    policy = coarsest(own, *(part.arithmetic.tolerance(options).policy for part in deployment.front))
    return None if policy is own else policy.name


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
    return SteppedPart(encoder, candidate.fed(Feeding(paths)), StateLinks(gives=gives), precedes=True)


def _decoder_part(
    reference: Reference, candidate: Runnable, prompt: Inputs, cache: Inputs, made_before: list[str]
) -> SteppedPart:
    """Return a decoder's part, given the model's inputs for the prompt and the cache that it returns.

    The inputs that are `made_before` come from the deployment's other files.
    """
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
    for name in made_before:
        if name in interface.input_names:
            takes[name] = name
            path_in_slot.setdefault(name, name)

    mask = "decoder_attention_mask" if generation.has_encoder(reference.subject) else "attention_mask"
    return SteppedPart(
        reference,
        dataclasses.replace(candidate, feeding=feeding, cache=cache_outputs),
        StateLinks(takes, interface.state.gives),
        paths=path_in_slot,
        optional_outputs=(*generation.CACHES, "encoder_last_hidden_state"),
        made_inputs=(mask, "position_ids", "cache_position", generation.LOGITS_TO_KEEP),
    )
