"""Takes data apart for a `Fingerprint`: each function returns the parts that stand for one kind of object."""

from __future__ import annotations

import contextvars
import copyreg
import hashlib
import logging
import threading
import types
from typing import Any

import numpy as np
import torch

_WITHOUT_EFFECT = (type(threading.Lock()), type(threading.RLock()), logging.Handler)  # on any graph
_PICKLE_PROTOCOL = 4  # the one that `copy` asks for


class Opaque(Exception):
    """Something could change without changing the digest."""


def bulk_digest(content: Any) -> bytes:
    """Return a digest of many bytes.

    SHA-1 is twice as fast as SHA-256 where the processor has no instructions for either.
    """
    return hashlib.sha1(content, usedforsecurity=False).digest()


def of_tensor(tensor: torch.Tensor) -> list[Any]:
    """Return a digest of a tensor's elements, and all else that an exporter can see of it."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_dense or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        raise Opaque("it holds an unusual kind of tensor")
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    content = bulk_digest(flat.view(torch.uint8).numpy())
    return [content, tensor.dtype, tensor.device, tensor.shape, str(tensor.stride()), tensor.requires_grad]


def of_array(array: np.ndarray) -> list[Any]:
    """Return a digest of an array's elements, its dtype and its shape."""
    content = bulk_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return [content, str(array.dtype), str(array.shape)]


def of_layer(layer: torch.nn.Module) -> list[Any]:
    """Return the name and the value of each attribute of a torch module."""
    parts = []
    for name, value in vars(layer).items():
        if "hook" in name and isinstance(value, dict):
            # Hooks are filed under a counter of the process, so their keys are left out.
            value = list(value.values()) or None
        parts += [name, value]
    return parts


def of_other(value: Any) -> list[Any]:
    """Return what `copy` would copy of an object of any other kind."""
    if isinstance(value, _WITHOUT_EFFECT):
        return []
    if isinstance(value, contextvars.ContextVar):
        try:
            return [value.name, value.get()]
        except LookupError:  # it has no value
            return [value.name]
    if isinstance(value, threading.local):
        return [value.__dict__]
    if isinstance(value, types.MappingProxyType):
        return [dict(value)]
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception as error:
        raise Opaque(f"a {type(value).__name__} hides its state") from error
    if isinstance(reduced, str):  # the name of a global
        return [reduced]
    # Pickle's tuple has a constructor, its arguments and a state; then a list's and a dict's items, lazily.
    items = [list(iterator or ()) for iterator in reduced[3:5]]
    return [*reduced[:3], *items]
