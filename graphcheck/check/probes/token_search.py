"""Finds an input that makes a lookup read a given row, whatever the model does to its tokens on the way.

Only the steps between the input and the lookup are replayed. The search first fills a whole input with one
number to find the token, and then looks for the places in the sample at which that token has its effect.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from graphcheck.check.probes.allowance import STEP_WORK, Allowance, work_of
from graphcheck.check.probes.probe import Probe, replacing_on_tape
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value, span

_MOST_WORK = 1 << 32  # for the token, and again for its places: some thousand replays of a few small steps
_MOST_PLACES = 3  # as some places are padding, or hold a needed marker
_MOST_OFFSETS = 8  # fields that share a table have one each, and the nearest below the row is the likeliest


def probes(tokens: Value, indices: Value, row: int) -> Iterator[Probe]:
    """Yield the sample with one of the input `tokens` changed, so that the row is among the `indices`."""
    token = _Search(tokens, indices, row).token()
    if token is None:
        return
    for changed in itertools.islice(_Search(tokens, indices, row).placed(token), _MOST_PLACES):
        yield Probe(f"{token} among {tokens.name}", replacing_on_tape({tokens: changed}))


class _Search:
    """Replays the indices of one lookup on other tokens, while its allowance lasts."""

    def __init__(self, tokens: Value, indices: Value, row: int) -> None:
        self._tokens = tokens
        self._indices = indices
        self._row = row
        steps, _ = span([indices], ())
        self._work = STEP_WORK + work_of(steps)  # one more for making the input
        self._allowance = Allowance(work=_MOST_WORK, probes=0)
        dtype = tokens.dtype
        # A float type holds every whole number up to the inverse of its step.
        self._largest = int(1 / torch.finfo(dtype).eps) if dtype.is_floating_point else torch.iinfo(dtype).max

    def token(self) -> int | None:
        """Return a token that leads to the row; None if none was found."""
        for token in itertools.chain([self._row], self._less_each_offset(), self._swept()):
            if 0 <= token <= self._largest and self._reaches(torch.full_like(self._tokens.data, token)):
                return token
        return None

    def placed(self, token: int) -> Iterator[torch.Tensor]:
        """Yield the sample with the token at each place from which it leads to the row."""
        size = self._tokens.size
        likeliest = dict.fromkeys((size // 2, 0, size - 1))
        others = (place for place in range(size) if place not in likeliest)
        for place in itertools.chain(likeliest, others):
            changed = self._tokens.data.flatten().clone()
            changed[place] = token
            changed = changed.view(self._tokens.shape)
            if self._reaches(changed):
                yield changed
            if not self._allowance.pay_for_search(self._tokens.size):
                return

    def _less_each_offset(self) -> Iterator[int]:
        """Yield the tokens that lead to the row if the model only adds something to them."""
        known = int(self._tokens.data.max())  # and not 0, which a clamp or a padding may treat otherwise
        rows = self._read(torch.full_like(self._tokens.data, known))
        if rows is None:
            return
        offsets = [row - known for row in rows.unique().tolist() if row - known <= self._row]
        for offset in reversed(offsets[-_MOST_OFFSETS:]):
            yield self._row - offset

    def _swept(self) -> Iterator[int]:
        """Yield the tokens of each run of them that leads to the row, as through a hash or another table."""
        size = self._tokens.size
        for start in range(0, self._largest + 1, size):
            run = torch.arange(start, start + size).clamp(max=self._largest)
            rows = self._read(run.view(self._tokens.shape).to(self._tokens.data))
            if rows is None or (rows == self._row).any():
                yield from run.tolist()
            if rows is None:  # the vocabulary ends within this run, or the allowance is spent
                return

    def _reaches(self, tokens: torch.Tensor) -> bool:
        rows = self._read(tokens)
        return rows is not None and bool((rows == self._row).any())

    def _read(self, tokens: torch.Tensor) -> torch.Tensor | None:
        """Return the rows that these tokens lead to; None if a step refuses them, or nothing is left."""
        if not self._allowance.pay_for_search(self._work):
            return None
        rows = Replay({self._tokens: tokens.clone}).get(self._indices)
        return None if rows is None else rows.long()
