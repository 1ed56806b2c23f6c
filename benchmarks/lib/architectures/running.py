"""Calls an eager model on a sample, and words what goes wrong."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from plain import Sample


class Unusable(Exception):
    """A model or a file could not be made, which says nothing of graphcheck."""


def call(model: torch.nn.Module, sample: Sample) -> Any:
    """Return what the model makes of the sample, without gradients."""
    with torch.no_grad():
        if isinstance(sample, dict):
            return model(**sample)
        return model(*sample)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors in a nest of dicts, sequences and dataclasses, in order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        parts = value.values()
    elif dataclasses.is_dataclass(value):
        parts = vars(value).values()
    elif isinstance(value, list | tuple):
        parts = value
    else:
        return []
    return [tensor for part in parts for tensor in tensors_in(part)]


def in_brief(error: BaseException) -> str:
    """Return an error's first cause, on one short line."""
    while error.__cause__:
        error = error.__cause__
    message = " ".join(str(error).split())[:240]
    if isinstance(error, Unusable):
        return message
    return f"{type(error).__name__}: {message}"
