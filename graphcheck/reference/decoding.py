"""Greedy decoding, by the rules of the model's generation config."""

from __future__ import annotations

import math
from typing import Any

import torch

from graphcheck.loading.subject import Subject


def ends_of(subject: Subject, tokenizer: Any) -> set[int]:
    """Return the tokens that end a text; none if neither the model nor its tokenizer names any."""
    module = subject.module
    for owner in (getattr(module, "generation_config", None), getattr(module, "config", None), tokenizer):
        ends = getattr(owner, "eos_token_id", None)
        if ends is not None:
            return {ends} if isinstance(ends, int) else set(ends)
    return set()


class Greedy:
    """Chooses the tokens of one batch of texts, one after another."""

    def __init__(self, subject: Subject, prompt: torch.Tensor, ends: set[int]) -> None:
        self._so_far = prompt.cpu().long()
        self._ends = ends
        self._rules = _rules(getattr(subject.module, "generation_config", None), prompt.shape[-1], ends)
        self.texts: list[list[int]] = [[] for _ in prompt]  # each up to the token that ends it

    def has_ended(self, text: list[int]) -> bool:
        return bool(text) and text[-1] in self._ends

    @property
    def is_done(self) -> bool:
        return all(map(self.has_ended, self.texts))

    @property
    def last(self) -> torch.Tensor:
        """The latest token of each row, as a column."""
        return self._so_far[:, -1:]

    def take(self, logits: torch.Tensor) -> None:
        """Add the next token to each text, given a row of logits for each."""
        scores = logits.detach().cpu().float().clone()
        scores[scores.isnan()] = -math.inf
        for rule in self._rules:
            scores = rule(self._so_far, scores)
        self._so_far = torch.cat([self._so_far, scores.argmax(-1, keepdim=True)], -1)
        for text, token in zip(self.texts, self.last.flatten().tolist(), strict=True):
            if not self.has_ended(text):
                text.append(token)


def _rules(config: Any, prompt_length: int, ends: set[int]) -> list[Any]:
    """Return transformers' own processors for the settings that change which token is the likeliest."""
    if config is None:
        return []
    import transformers

    def setting(name: str) -> Any:
        return getattr(config, name, None)

    rules = []
    if setting("repetition_penalty") not in (None, 1.0):
        rules.append(transformers.RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty)))
    if setting("no_repeat_ngram_size"):
        rules.append(transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    if setting("bad_words_ids"):
        rules.append(transformers.NoBadWordsLogitsProcessor(config.bad_words_ids, sorted(ends) or None))
    shortest = prompt_length + config.min_new_tokens if setting("min_new_tokens") else setting("min_length")
    if shortest and ends:
        rules.append(transformers.MinLengthLogitsProcessor(shortest, sorted(ends)))
    if setting("forced_bos_token_id") is not None:
        rules.append(transformers.ForcedBOSTokenLogitsProcessor(config.forced_bos_token_id))
    if setting("suppress_tokens"):
        rules.append(transformers.SuppressTokensLogitsProcessor(config.suppress_tokens))
    if setting("begin_suppress_tokens"):
        rules.append(
            transformers.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, prompt_length)
        )
    return rules
