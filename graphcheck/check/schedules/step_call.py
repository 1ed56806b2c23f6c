"""The calls of a model that carries a cache or state, one after another on both sides.

Both sides get the reference's tokens. The reference feeds its own cache, and so does the graph.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from graphcheck.candidates import Outputs
from graphcheck.candidates.onnx import taps
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call.observing import is_refusal
from graphcheck.errors import InputError, ProviderError
from graphcheck.interface import carrying, state_links
from graphcheck.interface.matching import Misfit
from graphcheck.interface.state_links import Carried
from graphcheck.loading import failures, trees
from graphcheck.loading.subject import Sample
from graphcheck.reference import bounds, generation, record, sampling
from graphcheck.reference.model import Case, Reference, label_of
from graphcheck.tensors.convert import to_torch

Chunk = tuple[int, Sample]  # with its number among the samples


@dataclass(frozen=True, eq=False)
class Part:
    """One file, and the module that it holds."""

    reference: Reference
    candidate: OnnxCandidate  # its way is settled
    carried: Carried
    paths: Mapping[str, str] = field(default_factory=dict)  # the model's input for a slot
    aside: tuple[str, ...] = ()  # patterns of the model's outputs that the file need not have
    conventional: tuple[str, ...] = ()  # inputs that generation itself makes, and that no probe may change

    @property
    def file(self) -> str | None:
        source = self.candidate.source
        return None if source.exported else source.graph.path.name


@dataclass(eq=False)
class StepCall:
    """One step, which runs plainly on both sides when it is made."""

    part: Part
    step: int
    index: int
    sample: Sample  # with the reference's own state
    own: Mapping[str, np.ndarray]  # the graph's state, by slot
    after: Sequence[Sample] = ()  # the earlier calls, where the model keeps its state inside

    def __post_init__(self) -> None:
        reference, takes = self.part.reference, self.part.carried.takes
        own = {name: self.own[slot] for name, slot in takes.items() if slot in self.own}
        self.candidate, self.inputs = (
            carrying.with_own(self.part.candidate, own),
            reference.inputs(self.sample),
        )
        self.output, self.named = run_plainly(reference, self.sample, self.after)
        self.results = [sampling.plain(torch.as_tensor(leaf)) for leaf in self.named.values()]
        self.deployed: Outputs = {}  # none if the graph refuses the step, which its examination then shows
        try:
            self.deployed = self.candidate.outputs(self)
        except Misfit:
            if self.step or not self.index:  # the end of a cache of fixed length, or the wrong file
                raise
        except ProviderError as error:
            if not is_refusal(error, self.candidate, has_run=bool(self.step or self.index)):
                raise

    @property
    def label(self) -> str:
        return label_of(self.sample, self.index, self.step)

    def carried_on(self) -> dict[str, np.ndarray]:
        """Return the graph's state for the next step. A merged decoder leaves empty what has not changed."""
        gives, windows = self.part.carried.gives, state_links.windows(self.candidate.source.graph)
        written = np.s_[
            :, :, : _tokens(self.sample) or None
        ]  # the rest of a window's buffer is not specified
        new = {
            slot: np.array(self.deployed[name].read()[written if name in windows else ...])
            for name, slot in gives.items()
            if name in self.deployed
        }
        taps.discard(self.deployed)
        return {**self.own, **{slot: a for slot, a in new.items() if a.size or slot not in self.own}}

    @property
    def adoptable(self) -> bool:
        """Whether the reference can take all of the graph's state for its own."""
        return not self.after and all(own.shape == ours.shape for _, own, ours in self._states())

    def _states(self) -> Iterator[tuple[str, np.ndarray, torch.Tensor]]:
        """A windowed layer of the model keeps only the last positions."""
        leaves = dict(trees.named_inputs(self.part.reference.subject, self.sample))
        for slot, path in self.part.paths.items():
            if slot in self.own and path in leaves:
                own, ours = self.own[slot], leaves[path]
                if own.ndim == ours.dim() > 2 and own.shape[-2] > ours.shape[-2]:
                    own = own[..., own.shape[-2] - ours.shape[-2] :, :]
                yield path, own, ours

    def case(self, *, adopting: bool) -> Case:
        """Record the step. `adopting` the graph's state leaves it no error of earlier steps."""
        reference, sample = self.part.reference, self.sample
        if adopting:
            theirs = {
                path: to_torch(own).to(ours) for path, own, ours in self._states() if own.shape == ours.shape
            }
            sample = generation.replaced(reference.subject, sample, theirs)
        case = reference.run(sample, self.index, after=self.after)
        return dataclasses.replace(case, step=self.step, file=self.part.file)


def run_plainly(
    reference: Reference, sample: Sample, after: Sequence[Sample] = ()
) -> tuple[Any, dict[str, Any]]:
    """Return the reference's output as it is, and its leaves by the names that a tape gives them."""
    if reference.graph:
        return None, dict(zip(reference.graph.outputs, map(to_torch, reference.plain(sample)), strict=False))
    try:
        return record.call(reference.subject, sample, reference.seed, after)
    except Exception as error:
        raise failures.forward_failed(reference.subject, sample, error) from error


@dataclass(frozen=True)
class Generation:
    """A transformers model, which makes its own cache."""

    encoder: Part | None
    prompt: Part
    later: Part
    steps: int
    cached: bool  # otherwise each step reads the whole text again

    def runs(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        positioned = any(port.name == "position_ids" for port in self.later.candidate.source.graph.inputs)
        subject, cached = self.prompt.reference.subject, self.cached
        for index, sample in chunks:
            for prompt in generation.prompts(subject, sample, cached=cached, positioned=positioned):
                yield [(index, prompt)] * self.steps

    def calls(self, run: list[Chunk]) -> Iterator[StepCall]:
        (index, sample), own, reference = run[0], dict[str, np.ndarray](), self.prompt.reference
        cached = self.cached
        if self.encoder:
            yield (call := StepCall(self.encoder, 0, index, generation.for_encoder(sample), {}))
            sample, own = generation.for_decoder(sample, call.output), call.carried_on()
        elif generation.has_encoder(reference.subject):
            sample = encoded(reference, sample)
        for step in range(len(run)):
            # A file for the later steps alone starts from the model's own cache.
            if step or not _needs_past(self.prompt, own):
                longest = generation.context_length(reference.subject)
                is_past_context = longest is not None and _tokens(sample) > longest
                with bounds.guarded() if is_past_context else contextlib.nullcontext():
                    call = StepCall(self.later if step else self.prompt, step, index, sample, own)
                # torch computes rotary positions for any length, where a graph has a table of them.
                if is_past_context and not call.deployed:
                    raise InputError(
                        f"the model's context ends after {longest} tokens", "give a shorter prompt."
                    )
                yield call
                if not call.deployed:
                    return
                output, named, own = call.output, call.named, call.carried_on()
            else:
                output, named = run_plainly(reference, sample)
            sample = generation.advanced(reference.subject, sample, named, cached=cached)
            sample = generation.with_cache(sample, output) if cached else sample


def _tokens(sample: Sample) -> int:
    """Return the length of a decoder's whole text so far; 0 where its mask does not tell."""
    mask = sample.kwargs.get("attention_mask")
    return 0 if mask is None or generation.ENCODED in sample.kwargs else mask.shape[-1]


def _needs_past(part: Part, own: Iterable[str]) -> bool:
    """It reads a part of the cache that no file makes, as a decoder with past does the encoder's."""
    return not set(part.carried.takes.values()) <= {*own, *part.carried.gives.values()}


def encoded(reference: Reference, prompt: Sample) -> Sample:
    """Return an encoder-decoder's prompt with the model's own encoding."""
    encoder = reference.of(generation.encoder_of(reference.subject))
    return generation.for_decoder(prompt, run_plainly(encoder, generation.for_encoder(prompt))[0])


@dataclass(frozen=True)
class Recurrence:
    """Any model whose state is among its arguments and results, or inside it."""

    later: Part
    sources: Mapping[str, str]  # the model's output for a slot
    steps: int
    longest: int  # samples in a row that make one stream; 1 where each is a prompt
    inside: bool  # the model keeps some of its state itself

    def runs(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        """Samples of one shape follow each other. Too few of them come round again."""
        reference, state = self.later.reference, set(self.later.paths.values())

        def shapes(chunk: Chunk) -> list[Any]:
            return [(path, a.shape) for path, a in reference.inputs(chunk[1]).items() if path not in state]

        for _, alike in itertools.groupby(chunks, shapes):
            while run := list(itertools.islice(alike, self.longest)):
                yield list(itertools.islice(itertools.cycle(run), max(len(run), self.steps)))

    def calls(self, run: list[Chunk]) -> Iterator[StepCall]:
        part, own, state, after = self.later, dict[str, np.ndarray](), dict[str, Any](), list[Sample]()
        subject, sample = part.reference.subject, run[0][1]
        for step, (index, chunk) in enumerate(run):
            sample = generation.replaced(subject, chunk if subject.state else sample, state)
            yield (call := StepCall(part, step, index, sample, own, [*after]))
            if not call.deployed:
                return
            own, after = call.carried_on(), [*after, sample] if self.inside else []
            state = {
                part.paths[slot]: call.named[name]
                for slot, name in self.sources.items()
                if slot in part.paths
            }
            if not subject.state:
                sample = generation.advanced(subject, sample, call.named, cached=True)


Script = Generation | Recurrence
