"""What each side generates when it follows its own tokens, for the metrics `text` and `wer`.

The steps of a check give both sides the reference's tokens, so that their outputs can be compared. These runs
are apart from those, and nothing of them is judged but the texts.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from graphcheck.check.schedules.schedule import Check
from graphcheck.check.schedules.step_call import (
    Chosen,
    Chunk,
    Script,
    StepCall,
    SteppedPart,
    likeliest,
    run_plainly,
)
from graphcheck.errors import GraphcheckError, InputError
from graphcheck.loading import tokenizing
from graphcheck.outputs.tallies import Obstacle, Text
from graphcheck.reference import decoding, generation
from graphcheck.reference.decoding import Greedy
from graphcheck.reference.model import label_of
from graphcheck.reference.pieces import EMBEDDINGS, FEATURES
from graphcheck.results import Gap
from graphcheck.tensors.convert import to_torch
from graphcheck.verdict import State

# The longest texts, where --steps does not say. A continuation seldom ends by itself, and this is a sentence
# or two. A translation or a transcript does end, and Whisper's 30 seconds take about a hundred tokens.
_TOKENS_OF_A_CONTINUATION = 32
_TOKENS_AFTER_AN_ENCODER = 128
_FOR_LONGER_TEXTS = "check a whole model whose tokens have a dynamic axis, on prompts within its context"
_ENCODING = "last_hidden_state"  # what transformers calls an encoder's output


@dataclass(frozen=True)
class Rereading:
    """The `Script` of a model in one piece and without a cache: each call reads the whole text again."""

    later: SteppedPart

    def runs(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        for index, sample in chunks:
            for prompt in generation.unpadded(self.later.reference.subject, sample, positioned=False):
                yield [(index, prompt)]

    def calls(self, run: list[Chunk], chosen: Chosen = likeliest) -> Iterator[StepCall]:
        subject = self.later.reference.subject
        index, sample = run[0]
        for step in range(len(run)):
            call = StepCall(self.later, step, index, sample, {})
            yield call
            if not call.deployed:
                return
            call.discard()
            sample = generation.advanced(subject, sample, call.named, cached=False, tokens=chosen())


@dataclass(frozen=True)
class _Written:
    """One side's texts for a batch of prompts."""

    texts: list[list[int]]
    cut: int  # how many of them had not ended
    is_shared: bool  # the reference chose the same tokens all along
    obstacle: GraphcheckError | None = None  # that stopped it early
    is_a_fault: bool = False  # that is the candidate's own failure, and no end of a context


class OwnTexts:
    """Has both sides generate from each prompt, and hands the texts to the metrics.

    It does nothing unless a metric wants texts and the model generates; the metric is then refused.
    """

    def __init__(self, check: Check, script: Script) -> None:
        self._check = check
        self._script = script
        self._subject = check.reference.subject
        self._is_prepared = False
        self._logits: str | None = None  # the model's output
        self._longest = 0
        self._texts = 0
        self._cut = 0

    def prepare(self, prompt: Chunk) -> None:
        """Find the logits. It must precede the first call's check, since a bound replaces their budget."""
        if self._is_prepared or not self._check.metrics.wants_texts:
            return
        self._is_prepared = True
        _, sample = prompt
        subject = self._subject
        can_generate = getattr(subject.module, "can_generate", lambda: True)()
        ids = generation.tokens_of(subject, sample)
        if subject.state or not can_generate or ids is None:
            return
        _, results = run_plainly(self._check.reference, sample)
        self._logits = generation.name_of_logits(ids, results)
        if self._logits is None:
            return
        has_encoder = generation.has_encoder(subject)
        usual = _TOKENS_AFTER_AN_ENCODER if has_encoder else _TOKENS_OF_A_CONTINUATION
        self._longest = self._check.options.steps or usual
        self._check.metrics.expect_texts(self._logits, [_ENCODING] if has_encoder else [FEATURES, EMBEDDINGS])

    def compare(self, prompt: Chunk) -> None:
        """Measure the two sides' texts for a prompt, or enter a gap for what could not be generated."""
        if self._logits is None:
            return
        index, sample = prompt
        theirs = ours = self._written(prompt, by_candidate=True)
        if not theirs.is_shared:
            ours = self._written(prompt, by_candidate=False)

        stopped = [side for side in (theirs, ours) if side.obstacle]
        length = min((max(map(len, side.texts), default=0) for side in stopped), default=self._longest)
        if stopped:
            self._enter_gap(label_of(sample, index), length, stopped)
            if length <= 1 or any(side.is_a_fault for side in stopped):  # one token followed no other
                return
        for own, other in zip(ours.texts, theirs.texts, strict=True):
            self._check.metrics.add_texts(
                index, sample.name, self._text(own[:length]), self._text(other[:length])
            )
        self._texts += len(ours.texts)
        self._cut += 0 if stopped else max(ours.cut, theirs.cut)

    def finish(self) -> None:
        """Enter the notices on how the texts were made."""
        if not self._texts:
            return
        said = "For the texts, each side followed its own likeliest tokens."
        if self._cut:
            said += f" {self._cut} of {self._texts} were cut at {self._longest} tokens; --steps sets that."
        if isinstance(self._tokenizer, GraphcheckError):
            said += f" Each token counts as a word, and is shown as its number. {self._tokenizer.cause}"
        self._check.log.notices.append(said)

    def _enter_gap(self, label: str, length: int, stopped: list[_Written]) -> None:
        error = stopped[0].obstacle
        assert error
        why = error.cause.splitlines()[0].rstrip(".")
        ledger, metrics = self._check.log.ledger, self._check.metrics
        ledger.lack(Gap(f"the text of {label} from token {length + 1} on", why))
        metrics.hinder_texts(Obstacle(f"no text gets past token {length}. {why}", _FOR_LONGER_TEXTS))
        if any(side.is_a_fault for side in stopped):
            ledger.add((), [State.UNPROVED])

    def _written(self, prompt: Chunk, *, by_candidate: bool) -> _Written:
        """Return the texts of one side. The other is fed the same tokens, as each call runs both."""
        ids = generation.tokens_of(self._subject, prompt[1])
        assert ids is not None and self._logits
        ends = decoding.ends_of(self._subject, self._tokenizer)
        leader, reference = Greedy(self._subject, ids, ends), Greedy(self._subject, ids, ends)

        def written() -> _Written:
            cut = sum(not leader.has_ended(text) for text in leader.texts)
            return _Written(leader.texts, cut, is_shared=leader.texts == reference.texts)

        try:
            for call in self._script.calls([prompt] * self._longest, lambda: leader.last):
                if call.refusal:
                    return dataclasses.replace(written(), obstacle=call.refusal.error, is_a_fault=True)
                if call.part.precedes:
                    continue
                if call.step and not any(leader.texts):
                    raise InputError("the file needs the cache of a prompt, which another file makes")
                expected = generation.last_logits(call.named[self._logits])
                leader.take(self._their_logits(call, expected) if by_candidate else expected)
                reference.take(expected)
                if leader.is_done:
                    call.discard()
                    break
        except InputError as error:
            return dataclasses.replace(written(), obstacle=error)
        return written()

    def _their_logits(self, call: StepCall, expected: torch.Tensor) -> torch.Tensor:
        """Return the candidate's logits for the next token: by the model's name, or else by their shape."""
        rows, vocabulary = expected.shape
        for name in sorted(call.deployed, key=lambda name: name != self._logits):
            shape = call.deployed[name].shape
            if len(shape) in (2, 3) and (shape[0], shape[-1]) == (rows, vocabulary):
                return generation.last_logits(to_torch(call.deployed[name].read()))
        raise InputError(f"the {call.candidate.interface.noun} gives no logits of {vocabulary} tokens")

    @functools.cached_property
    def _tokenizer(self) -> Any:
        """The model's tokenizer, or the error that says why there is none."""
        try:
            return tokenizing.tokenizer_of(self._subject)
        except GraphcheckError as error:
            return error

    def _text(self, tokens: list[int]) -> Text:
        if isinstance(self._tokenizer, GraphcheckError):
            ends = decoding.ends_of(self._subject, None)
            return Text(tokens, " ".join(str(token) for token in tokens if token not in ends))
        decoded = self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return Text(tokens, decoded.strip())
