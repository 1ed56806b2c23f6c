"""The shares of a transformers model that a deployment keeps in files of their own, and no submodule holds.

A vision encoder's file has the tower and its projector. That of the embeddings has all that the model does to
its tokens before its language model runs. Each piece calls the model's own code, and has the model's
submodules, so a finding names them as the whole does.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from graphcheck.errors import InputError
from graphcheck.loading import pictures, prompting
from graphcheck.loading.subject import Sample, Subject

EMBEDDINGS = "inputs_embeds"
FEATURES = "image_features"
HIDDEN = "hidden_states"  # the last, which the head reads


class _Piece(torch.nn.Module):
    """A model with another `forward`."""

    def __init__(self, whole: torch.nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self._modules, self._parameters, self._buffers = whole._modules, whole._parameters, whole._buffers
        self.training = False
        self.forward = forward
        self.config = whole.config


class _Arrived(Exception):
    """Ends a run where the language model would start."""


def _piece(subject: Subject, forward: Callable[..., Any], samples: list[Sample]) -> Subject:
    return dataclasses.replace(subject, module=_Piece(subject.module, forward), samples=samples, more=None)


def picture_inputs(subject: Subject, prompt: Sample) -> Sample | None:
    """Return what the vision encoder gets of a prompt; None if that has no picture."""
    if prompt.kwargs.get("pixel_values") is None:
        return None
    function = getattr(subject.module.base_model, "get_image_features", None)
    if function is None or pictures.token_of(subject.module) is None:
        raise InputError(
            f"{subject.name} does not put a picture's features in the place of tokens.",
            "name one file with --onnx, and with --module the submodule that it holds.",
        )
    takes = inspect.signature(function).parameters.keys() - {*prompting.PER_TOKEN, "position_ids"}
    return Sample((), {name: value for name, value in prompt.kwargs.items() if name in takes}, prompt.name)


def vision_of(subject: Subject, sample: Sample) -> Subject:
    """Return the piece that makes a row of features for each token of a picture. `sample` is one for it."""

    def forward(**inputs: Any) -> dict[str, torch.Tensor]:
        return {FEATURES: pictures.features_of(subject.module, inputs)}

    return _piece(subject, forward, [sample])


def embeddings_of(subject: Subject, names: Collection[str], sample: Sample) -> Subject:
    """Return the piece that makes these inputs of the language model from tokens, and from any features."""
    model = subject.module

    def forward(input_ids: torch.Tensor, image_features: torch.Tensor | None = None) -> dict[str, Any]:
        arrived = arriving(model, {"input_ids": input_ids})
        made = {name: arrived[name] for name in names}
        if image_features is not None:
            made[EMBEDDINGS] = merged(model, input_ids, made[EMBEDDINGS], image_features)
        return made

    return _piece(subject, forward, [sample])


def merged(model: Any, ids: torch.Tensor, embeddings: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """Return embeddings with a row of the features at each token of a picture."""
    is_of_a_picture = ids == pictures.token_of(model)
    tokens, width = int(is_of_a_picture.sum()), embeddings.shape[-1]
    if features.numel() != tokens * width:
        raise ValueError(f"{tokens} tokens stand for pictures, whose features are {list(features.shape)}")
    if not tokens:
        return embeddings
    return embeddings.masked_scatter(is_of_a_picture[..., None], features.to(embeddings))


def arriving(model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that a model hands to its language model, with the embeddings among them."""
    arrived: dict[str, Any] = {}

    def stop(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arrived.update((name, value) for name, value in kwargs.items() if value is not None)
        raise _Arrived

    with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True), contextlib.suppress(_Arrived):
        model(**{**given, "use_cache": False})
    if EMBEDDINGS not in arrived:  # a model of text alone leaves them to it
        arrived[EMBEDDINGS] = model.get_input_embeddings()(given["input_ids"])
    return arrived


def arrival_of(subject: Subject) -> Subject:
    """Return the piece whose output is `arriving`."""
    return _piece(subject, lambda **given: arriving(subject.module, given), [])


def with_hidden_states(subject: Subject) -> Subject:
    """Return the whole model, made to return what its head reads too."""
    model = subject.module

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> dict[str, Any]:
        last = []
        with model.get_decoder().register_forward_hook(lambda _, __, output: last.append(output[0])):
            outputs = model(*args, **kwargs)
        return {**outputs, HIDDEN: last[-1]}

    return dataclasses.replace(subject, module=_Piece(model, forward))
