"""The reference's side of a run of steps: the prompt, and each sample after it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from graphcheck.loading import pictures, prompting, trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.reference import record

CACHES = ("cache", "past_key_values")  # as newer and older versions of transformers call it
ENCODED = "encoder_outputs"
LOGITS_TO_KEEP = "logits_to_keep"
# What transformers' own generation hands to the prompt alone, since the cache then holds its effect.
_OF_THE_PROMPT = ("labels", *prompting.TOKEN_TYPES, "cache_position")
_OF_PICTURES = ("pixel_", "image_", "spatial_shapes")  # how their names start
_PLACES = ("position_ids", "cache_position")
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
    return prompting.context_of(getattr(subject.module, "config", None))


def length_of_text(sample: Sample) -> int:
    """Return the length of a decoder's whole text so far; 0 where its mask does not tell."""
    mask = sample.kwargs.get("attention_mask")
    return 0 if mask is None or ENCODED in sample.kwargs else mask.shape[-1]


def prompts(subject: Subject, sample: Sample, *, cached: bool, positioned: bool) -> Iterator[Sample]:
    """Yield a sample as generation starts from it; in parts, if it has padding."""
    given: dict[str, Any] = dict(trees.arguments(subject.module, sample), use_cache=cached)
    given.pop("labels", None)
    if "input_ids" in given and _takes(
        subject, "attention_mask"
    ):  # it counts the tokens that a window forgets
        given.setdefault("attention_mask", torch.ones_like(given["input_ids"]))
    yield from unpadded(subject, Sample((), given, sample.name), positioned=positioned)


def with_last_logits_only(subject: Subject, prompt: Sample) -> Sample:
    """Return a prompt that asks for the logits of its last position alone, if the model can be asked so."""
    if not _takes(subject, LOGITS_TO_KEEP):
        return prompt
    return Sample(prompt.args, prompt.kwargs | {LOGITS_TO_KEEP: 1}, prompt.name)


def unpadded(subject: Subject, sample: Sample, *, positioned: bool) -> Iterator[Sample]:
    """Yield a sample in parts that further tokens can follow.

    A graph that is not `positioned` by an input cannot go on after padding, and none can after padding on the
    right, so such a batch runs row by row.
    """
    given: dict[str, Any] = dict(trees.arguments(subject.module, sample))
    is_the_encoders = has_encoder(subject) or "decoder_input_ids" in given
    mask: Any = None if is_the_encoders else given.get("attention_mask")
    if mask is None or mask.dim() != 2 or mask.all():
        yield sample
    elif positioned and mask[:, -1].all() and _takes(subject, "position_ids"):
        if "image_grid_thw" not in given:  # the model places such pictures itself, by rows and columns
            given.setdefault("position_ids", (mask.long().cumsum(-1) - 1).clamp(min=0))
        yield Sample((), given, sample.name)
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


def without_pictures(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's keywords but for its pictures, and for what describes them."""
    return {name: value for name, value in given.items() if not name.startswith(_OF_PICTURES)}


def with_cache(sample: Sample, output: Any) -> Sample:
    """Hand a transformers model the cache that it has just returned."""
    given = {
        name: value for name, value in without_pictures(sample.kwargs).items() if name not in _OF_THE_PROMPT
    }
    return Sample((), given | {name: value for name, value in output.items() if name in CACHES}, sample.name)


class _PositionsSeen(Exception):
    """Ends a run at the first module that is handed positions, which it carries."""


def restarts_positions(subject: Subject, later_step: Sample, seed: int) -> bool:
    """Say whether a model that is given a cache and no positions counts from 0 again, as Bamba does."""
    if "position_ids" in later_step.kwargs or not _takes(subject, "position_ids"):
        return False

    def stop_at_positions(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if isinstance(kwargs.get("position_ids"), torch.Tensor):
            raise _PositionsSeen(kwargs["position_ids"])

    with contextlib.ExitStack() as hooks:
        for module in subject.module.modules():
            if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                continue
            hooks.enter_context(module.register_forward_pre_hook(stop_at_positions, with_kwargs=True))
        try:
            record.call(subject, later_step, seed)
        except _PositionsSeen as seen:
            return not seen.args[0][..., 0].any()
        except Exception:  # the step itself then reports the model's refusal
            return False
    return False


def with_positions(subject: Subject, sample: Sample) -> Sample:
    """Give a step its tokens' positions, as transformers' own loop does."""
    length, tokens = length_of_text(sample), tokens_of(subject, sample)
    if "position_ids" in sample.kwargs or not _takes(subject, "position_ids") or not length or tokens is None:
        return sample
    positions = torch.arange(length - tokens.shape[1], length, device=tokens.device).repeat(len(tokens), 1)
    return Sample(sample.args, sample.kwargs | {"position_ids": positions}, sample.name)


def advanced(
    subject: Subject,
    sample: Sample,
    results: Mapping[str, Any],
    *,
    cached: bool,
    tokens: torch.Tensor | None = None,
) -> Sample:
    """Return the sample for the next `tokens`, or else the likeliest; without a cache, the whole text too.

    A model that takes no tokens gets the same input again, at the positions that follow.
    """
    inputs = _tensors_of(subject, sample)
    side = _side_of(inputs)
    roles = {path: path.rpartition(".")[2] for path in inputs}
    masks = [path for path in inputs if roles[path] == f"{side}attention_mask" and inputs[path].dim() == 2]
    places = [path for path in inputs if roles[path] in _PLACES]
    data = [path for path in inputs if path not in (*masks, *places) and inputs[path].dim() > 1]
    whole = [path for path in data if _may_be_tokens(inputs[path])]
    ids = _path_of_tokens(inputs)
    new, count = {}, inputs[data[0]].shape[1] if data else 1
    if ids:
        new[ids] = _next_token(subject, inputs[ids], results) if tokens is None else tokens.to(inputs[ids])
        count = 1
    for path in places:
        last = inputs[path][..., -1:]
        if last.dim() == 3:  # by time, row and column: the text goes on after the furthest of them
            last = inputs[path].amax((0, -1), keepdim=True).expand_as(last)
        new[path] = last + torch.arange(1, count + 1).to(inputs[path])
    new |= {path: inputs[path][:, -1:] for path in whole if ids and roles[path] in prompting.TOKEN_TYPES}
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


def tokens_of(subject: Subject, sample: Sample) -> torch.Tensor | None:
    """Return the tokens that a decoder reads in this call; None if it takes none."""
    inputs = _tensors_of(subject, sample)
    path = _path_of_tokens(inputs)
    return None if path is None else inputs[path]


def name_of_logits(ids: torch.Tensor, results: Mapping[str, Any]) -> str | None:
    """Return the output that names the token after `ids`, if there is one."""
    floats = {name: t for name, t in results.items() if isinstance(t, torch.Tensor) and t.is_floating_point()}
    name = next((name for name in floats if name.endswith("logits")), "output 0")
    logits = floats.get(name)
    if logits is None or logits.dim() not in (2, 3) or len(logits) != len(ids):
        return None
    return name if logits.shape[-1] > ids.max() else None


def last_logits(logits: torch.Tensor) -> torch.Tensor:
    """Return each row's logits for its next token."""
    return logits.reshape(len(logits), -1, logits.shape[-1])[:, -1]


def _tensors_of(subject: Subject, sample: Sample) -> dict[str, torch.Tensor]:
    named = trees.named_inputs(subject, sample)
    return {path: leaf for path, leaf in named if isinstance(leaf, torch.Tensor)}


def _side_of(inputs: Mapping[str, torch.Tensor]) -> str:
    """Return the prefix of the decoder's inputs."""
    return "decoder_" if any("decoder_input_ids" in path for path in inputs) else ""


def _may_be_tokens(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and not tensor.is_floating_point()


def _path_of_tokens(inputs: Mapping[str, torch.Tensor]) -> str | None:
    side = _side_of(inputs)
    roles = {path: path.rpartition(".")[2] for path in inputs if _may_be_tokens(inputs[path])}
    named = [path for path, role in roles.items() if role == f"{side}input_ids"]
    others = [path for path, role in roles.items() if role not in (f"{side}attention_mask", *_PLACES)]
    return next(iter(named or others), None)


def _next_token(subject: Subject, ids: torch.Tensor, results: Mapping[str, Any]) -> torch.Tensor:
    """Only logits name a token. A model that gives none reads its last one again."""
    name = name_of_logits(ids, results)
    if name is None:
        return ids[:, -1:]
    logits = last_logits(results[name]).clone()
    of_pictures = pictures.token_of(subject.module)
    if of_pictures is not None and of_pictures < logits.shape[-1]:  # no features would come with it
        logits[:, of_pictures] = -math.inf
    return logits.argmax(-1, keepdim=True).to(ids)
