"""What a model makes of a picture beside its embeddings, where the decoder's file has no input for that.

Qwen3-VL adds features to several layers. Gemma 3 and PaliGemma let tokens see later ones, by their types.
A deployment that drops such an input is not the model. That is one finding, and the decoder is then compared
with the model that lacks the input too, so that any other fault still shows by itself.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphcheck.align.blame import Cause
from graphcheck.check.schedules.schedule import Check
from graphcheck.check.schedules.step_call import run_plainly
from graphcheck.errors import InputError
from graphcheck.interface import binding, decoder, state_links
from graphcheck.interface.assignments import Inputs
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.pairing import CLEARLY
from graphcheck.loading import trees
from graphcheck.loading.prompting import TOKEN_TYPES
from graphcheck.loading.subject import Sample
from graphcheck.options import is_skipped
from graphcheck.reference import sampling
from graphcheck.tensors.metrics import difference
from graphcheck.verdict.excuses import TIGHT


@dataclass(frozen=True)
class _Call:
    label: str
    sample: Sample
    inputs: Inputs


class SideInputs:
    """Settles on the first prompt with a picture, and the first without, which inputs the decoder drops."""

    def __init__(self, check: Check, candidate: Runnable) -> None:
        self._check = check
        self._candidate = candidate
        self._settled: set[bool] = set()  # whether the prompt had a picture
        self._dropped: set[str] = set()
        self.causes: list[Cause] = []

    def kept(self, sample: Sample) -> Sample:
        """Return a sample without what the decoder drops."""
        return _without(sample, self._dropped)

    def settle(self, prompt: Sample, embedded: Sample, arrived: Mapping[str, Any]) -> None:
        """Look at a prompt, the same with embeddings for its tokens, and what its language model got."""
        has_a_picture = "pixel_values" in prompt.kwargs
        if has_a_picture in self._settled:
            return
        self._settled.add(has_a_picture)
        logits = self._logits(embedded)
        change = difference(self._logits(prompt), logits).error
        if change > TIGHT:
            self._enter(self._lost(embedded, arrived), "the model's language model also gets", change)
        for name in TOKEN_TYPES:
            if name in embedded.kwargs and name not in self._candidate.interface.input_names:
                self._settle_token_types(name, embedded, logits)

    def _lost(self, embedded: Sample, arrived: Mapping[str, Any]) -> list[str]:
        """Return the numbers that the language model gets in the whole, and not from embeddings."""
        lost = []
        for name in sorted(arrived.keys() - embedded.kwargs.keys()):
            if any(tensor.is_floating_point() for tensor in trees.tensors(arrived[name])):
                lost.append(name)
        if not lost:
            raise InputError(
                f"{self._check.reference.subject.name} gives other logits for its embeddings than for its "
                "tokens, so it cannot stand for a decoder of embeddings.",
                "name one file with --onnx, and with --module the submodule that it holds.",
            )
        return lost

    def _settle_token_types(self, name: str, embedded: Sample, typed: np.ndarray) -> None:
        """A file may have their effect built in, as PaliGemma's has. Its logits tell."""
        untyped = self._logits(_without(embedded, {name}))
        change = difference(typed, untyped).error
        if change <= TIGHT:
            return
        from_typed, from_untyped = self._distances_of_the_file(embedded, typed, untyped)
        role = "the model lets some tokens of the prompt see later ones, by"
        if self._is_meant(name) or CLEARLY * from_untyped < from_typed:
            self._dropped.add(name)
            self._enter([name], role, change)
        elif not CLEARLY * from_typed < from_untyped:
            self._check.log.notices.append(
                f"{role.capitalize()} {name}. If the decoder is meant to be causal, add --skip-input {name}."
            )

    def _distances_of_the_file(self, embedded: Sample, *expected: np.ndarray) -> list[float]:
        """Return how far the decoder's logits are from each of these; NaN if it gives none."""
        reference = self._check.reference
        inputs = reference.inputs(embedded)
        _, named = run_plainly(reference, embedded)
        cache = {name: sampling.plain(named[name]) for name in state_links.slots(named)}
        fed = self._candidate.fed(decoder.feeding_of(self._candidate.interface, inputs, cache))
        observation = fed.observe(_Call("the prompt", embedded, inputs))
        distances = [np.nan] * len(expected)
        if "logits" in observation.outputs:  # a refusal is for the prompt's own call to report
            theirs = observation.outputs["logits"].read()
            for number, ours in enumerate(expected):
                latest = ours[:, -theirs.shape[1] :]  # a file may give those of the last token alone
                if latest.shape == theirs.shape:
                    distances[number] = difference(latest, theirs).error
        observation.discard()
        return distances

    def _enter(self, names: list[str], role: str, change: float) -> None:
        log = self._check.log
        said = (
            f"{role} {' and '.join(names)}, for which {self._candidate.interface.part} has no input; "
            f"that changes the logits by {change:.2g}"
        )
        if all(map(self._is_meant, names)):
            log.left_out.update(names)
            log.notices.append(f"Left out by --skip-input: {said}.")
        else:
            flags = " ".join(f"--skip-input {name}" for name in names)
            cause = binding.interface_fault(f"{said}. If that is meant, add {flags}")
            self.causes.append(cause.but(file=self._candidate.interface.part, step=0))

    def _is_meant(self, name: str) -> bool:
        return is_skipped(name, self._check.options.skip_input)

    def _logits(self, sample: Sample) -> np.ndarray:
        _, named = run_plainly(self._check.reference, sample)
        return sampling.plain(torch.as_tensor(named.get("logits", next(iter(named.values())))))


def _without(sample: Sample, names: set[str]) -> Sample:
    return Sample(
        (), {name: value for name, value in sample.kwargs.items() if name not in names}, sample.name
    )
