"""The reference's side of a run of steps: the prompt, and each sample after it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from graphcheck.loading import trees
from graphcheck.loading.subject import Sample, Subject

CACHES = ("cache", "past_key_values")  # as newer and older versions of transformers call it
ENCODED = "encoder_outputs"
# What transformers' own generation hands to the prompt alone, since the cache then holds its effect.
_OF_THE_PROMPT = ("labels", "pixel_values", "token_type_ids", "cache_position")
_OF_THE_DECODER = ("attention_mask", "use_cache")


def makes_its_cache(subject: Subject) -> bool:
    """Say whether this is a transformers model, and the sample leaves the cache to it."""
    takes = hasattr(subject.module, "config") and takes_a_cache(subject)
    return takes and not any(
        path.split(".")[0] in CACHES for path, _ in trees.named_inputs(subject, subject.samples[0])
    )


def takes_a_cache(subject: Subject) -> bool:
    """Say whether a model has a parameter for a cache, by transformers' names."""
    return any(_takes(subject, name) for name in CACHES)


def has_encoder(subject: Subject) -> bool:
    return hasattr(subject.module, "get_encoder") and _takes(subject, ENCODED)


def _takes(subject: Subject, name: str) -> bool:
    return any(parameter.name == name for parameter in trees.parameters(subject.module))


def encoder_of(subject: Subject) -> Subject:
    """Return the part of an encoder-decoder that runs once."""
    encoder = subject.module.get_encoder()
    name = next(
        name for name, module in subject.module.named_modules(prefix=subject.prefix) if module is encoder
    )
    return dataclasses.replace(subject, module=encoder, prefix=name)


def context_length(subject: Subject) -> int | None:
    """Return the most tokens that a transformers model's configuration allows, if it has such a bound."""
    longest = getattr(getattr(subject.module, "config", None), "max_position_embeddings", None)
    return longest if isinstance(longest, int) and longest > 0 else None


def length_of_text(sample: Sample) -> int:
    """Return the length of a decoder's whole text so far; 0 where its mask does not tell."""
    mask = sample.kwargs.get("attention_mask")
    return 0 if mask is None or ENCODED in sample.kwargs else mask.shape[-1]


def prompts(subject: Subject, sample: Sample, *, cached: bool, positioned: bool) -> Iterator[Sample]:
    """Yield a sample as generation starts from it.

    A graph that is not `positioned` by an input cannot go on after padding, and none can after padding on the
    right, so such a batch runs row by row.
    """
    given: dict[str, Any] = dict(trees.arguments(subject.module, sample), use_cache=cached)
    given.pop("labels", None)
    if "input_ids" in given and _takes(
        subject, "attention_mask"
    ):  # it counts the tokens that a window forgets
        given.setdefault("attention_mask", torch.ones_like(given["input_ids"]))
    mask: Any = None if has_encoder(subject) else given.get("attention_mask")
    if mask is None or mask.dim() != 2 or mask.all():
        yield Sample((), given, sample.name)
    elif positioned and mask[:, -1].all() and _takes(subject, "position_ids"):
        positions = (mask.long().cumsum(-1) - 1).clamp(min=0)
        yield Sample((), {"position_ids": positions} | given, sample.name)
    else:
        for row, kept in enumerate(mask.bool()):

            def cut(tensor: torch.Tensor, row: int = row, kept: torch.Tensor = kept) -> torch.Tensor:
                return (
                    tensor[row : row + 1, kept] if tensor.shape[:2] == mask.shape else tensor[row : row + 1]
                )

            yield Sample((), trees.map_tensors(cut, given), sample.name)


def for_encoder(prompt: Sample) -> Sample:
    given = {k: v for k, v in prompt.kwargs.items() if not k.startswith("decoder_") and k != "use_cache"}
    return Sample((), given, prompt.name)


def for_decoder(prompt: Sample, encoded: Any) -> Sample:
    given = {k: v for k, v in prompt.kwargs.items() if k.startswith("decoder_") or k in _OF_THE_DECODER}
    return Sample((), given | {ENCODED: encoded}, prompt.name)


def with_cache(sample: Sample, output: Any) -> Sample:
    """Hand a transformers model the cache that it has just returned."""
    given = {name: value for name, value in sample.kwargs.items() if name not in _OF_THE_PROMPT}
    return Sample((), given | {name: value for name, value in output.items() if name in CACHES}, sample.name)


def advanced(subject: Subject, sample: Sample, results: Mapping[str, Any], *, cached: bool) -> Sample:
    """Return the sample for the likeliest next token; without a cache, the whole text with it.

    A model that takes no tokens gets the same input again, at the positions that follow.
    """
    inputs = {
        path: leaf for path, leaf in trees.named_inputs(subject, sample) if isinstance(leaf, torch.Tensor)
    }
    side = "decoder_" * any("decoder_input_ids" in path for path in inputs)
    roles = {path: path.rpartition(".")[2] for path in inputs}
    masks = [path for path in inputs if roles[path] == f"{side}attention_mask" and inputs[path].dim() == 2]
    places = [path for path in inputs if roles[path] in ("position_ids", "cache_position")]
    data = [path for path in inputs if path not in (*masks, *places) and inputs[path].dim() > 1]
    whole = [path for path in data if inputs[path].dim() == 2 and not inputs[path].is_floating_point()]
    ids = next((path for path in whole if roles[path] == f"{side}input_ids"), next(iter(whole), None))
    new, count = {}, inputs[data[0]].shape[1] if data else 1
    if ids:
        new[ids], count = _next_token(inputs[ids], results), 1
    for path in places:
        new[path] = inputs[path][..., -1:] + torch.arange(1, count + 1).to(inputs[path])
    new |= {path: inputs[path][:, -1:] for path in whole if ids and roles[path] == "token_type_ids"}
    new |= {path: inputs[path].new_ones(len(inputs[path]), count) for path in masks}
    new = {
        path: t if cached and path not in masks else torch.cat([inputs[path], t], -1)
        for path, t in new.items()
    }
    return replaced(subject, sample, new)


def replaced(subject: Subject, sample: Sample, new: Mapping[str, Any]) -> Sample:
    """Return a sample with other values at these paths. One that it lacks becomes a keyword."""
    known = dict(trees.named_inputs(subject, sample))
    other = trees.map_inputs(new.get, subject, sample)
    return Sample(
        other.args, other.kwargs | {path: new[path] for path in new if path not in known}, sample.name
    )


def _next_token(ids: torch.Tensor, results: Mapping[str, Any]) -> torch.Tensor:
    """Only logits name a token. A model that gives none reads its last one again."""
    floats = {name: t for name, t in results.items() if isinstance(t, torch.Tensor) and t.is_floating_point()}
    logits = next((floats[name] for name in floats if name.endswith("logits")), floats.get("output 0"))
    if (
        logits is None
        or logits.dim() not in (2, 3)
        or len(logits) != len(ids)
        or logits.shape[-1] <= ids.max()
    ):
        return ids[:, -1:]
    return logits.reshape(len(ids), -1, logits.shape[-1])[:, -1:].argmax(-1).to(ids)
