"""Nested inputs and outputs: tuples, dicts, dataclasses and KV caches, as named leaves."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.utils import _pytree

from graphcheck.errors import InputError
from graphcheck.loading.subject import Sample, Subject

MAX_DEPTH = 64

Children = list[tuple[str, Any]]
Rebuild = Callable[[list[Any]], Any]


def leaves(tree: Any, path: str = "") -> Children:
    """Return `(path, leaf)` in the exporters' order, without the leaves that are None."""
    found: Children = []
    _walk(tree, path, lambda name, leaf: found.append((name, leaf)), rebuild=False)
    return [(name, leaf) for name, leaf in found if leaf is not None]


def tensors(tree: Any) -> list[torch.Tensor]:
    """Return the leaves that are tensors."""
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def named_inputs(subject: Subject, sample: Sample) -> Children:
    """Return a sample's leaves in the order of `forward`, under its parameters' names."""
    return [pair for name, value in arguments(subject.module, sample) for pair in leaves(value, name)]


def arguments(module: Any, sample: Sample) -> Children:
    """Name each argument of a sample, and put them in the order of `forward`."""
    declared = parameters(module)
    names = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in declared if p.kind is p.VAR_POSITIONAL), "args")
    names += [f"{rest}.{index}" for index in range(len(sample.args) - len(names))]
    order = {p.name: index for index, p in enumerate(declared)}
    keywords = sorted(sample.kwargs.items(), key=lambda item: order.get(item[0], len(order)))
    return [*zip(names, sample.args, strict=False), *keywords]


def parameters(module: Any) -> list[inspect.Parameter]:
    """Return the parameters of `forward`, or none where it has no signature."""
    if isinstance(module, torch.jit.ScriptModule) and hasattr(module.forward, "schema"):
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        return [
            inspect.Parameter(
                a.name.replace(".", "_"), kind, default=a.default_value if a.has_default_value() else empty
            )
            for a in module.forward.schema.arguments[1:]
        ]
    try:
        return list(inspect.signature(module.forward).parameters.values())
    except (AttributeError, TypeError, ValueError):
        return []


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a new tree or sample of the same structure, with `function` applied to each leaf."""
    return _walk(tree, "", lambda _, leaf: function(leaf), rebuild=True)


def map_named(function: Callable[[str, Any], Any], tree: Any) -> Any:
    """Return a new tree, with `function(path, leaf)` applied to each leaf."""
    return _walk(tree, "", function, rebuild=True)


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Return a new tree or sample, with `function` applied to each tensor."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def map_inputs(function: Callable[[str, Any], Any], subject: Subject, sample: Sample) -> Sample:
    """Return a new sample, with `function(path, leaf)` applied to each of its `named_inputs`."""

    def visit(path: str, leaf: Any) -> Any:
        return None if leaf is None else function(path, leaf)

    named = [(k, _walk(v, k, visit, rebuild=True)) for k, v in arguments(subject.module, sample)]
    keywords = dict(named[len(sample.args) :])
    return Sample(tuple(v for _, v in named[: len(sample.args)]), {k: keywords[k] for k in sample.kwargs})


def copy_sample(sample: Sample) -> Sample:
    """Return a sample that a model may write to."""
    return map_tensors(lambda tensor: tensor.detach().clone(), sample)


def is_plain(tree: Any, *, registered: bool) -> bool:
    """Say whether an exporter takes this tree as it is; `registered` admits all of torch's pytrees."""
    node = split(tree)
    if node is None:
        return True
    known = not _pytree.tree_is_leaf(tree) if registered else isinstance(tree, tuple | list | dict)
    return known and all(is_plain(child, registered=registered) for _, child in node[0])


def split(tree: Any) -> tuple[Children, Rebuild] | None:
    """Return a container's children, and a function that makes its like of others; None for a leaf."""
    if tree is None or isinstance(tree, torch.Tensor | str | int | float | type):
        return None
    if isinstance(tree, tuple | list):
        names = getattr(tree, "_fields", None)
        children = [(str(k), v) for k, v in zip(names or range(len(tree)), tree, strict=True)]
        return children, (lambda new: type(tree)(*new)) if names else type(tree)
    if isinstance(tree, Mapping):
        return [(str(k), v) for k, v in tree.items()], lambda new: _with_items(tree, new)
    if not _pytree.tree_is_leaf(tree):  # whoever registered it also chose the exporter's order
        values, spec = _pytree.tree_flatten(tree, is_leaf=lambda node: node is not tree)
        names = [f.name for f in dataclasses.fields(tree)] if dataclasses.is_dataclass(tree) else []
        names = [name for name in names if getattr(tree, name) is not None]
        keys = names if len(names) == len(values) else map(str, range(len(values)))
        return list(zip(keys, values, strict=True)), spec.unflatten
    if dataclasses.is_dataclass(tree):
        return _attributes(tree, {f.name: f.name for f in dataclasses.fields(tree)})
    return _split_cache(tree)


def _walk(tree: Any, path: str, visit: Callable[[str, Any], Any], *, rebuild: bool, depth: int = 0) -> Any:
    node = split(tree)
    if node is None:
        return visit(path, tree)
    if depth > MAX_DEPTH:
        raise InputError(f"{path[:60]} is nested more than {MAX_DEPTH} deep.", "flatten it.")
    new = [
        _walk(
            child, f"{path}.{key}" if path and key else path or key, visit, rebuild=rebuild, depth=depth + 1
        )
        for key, child in node[0]
    ]
    return node[1](new) if rebuild else None


def _with_items(mapping: Mapping[Any, Any], values: list[Any]) -> Any:
    items = dict(zip(mapping, values, strict=True))
    if type(mapping) is dict or not isinstance(mapping, MutableMapping):
        return items
    new = copy.copy(mapping)
    for key, value in items.items():
        new[key] = value
    return new


def _attributes(owner: Any, names: dict[str, str]) -> tuple[Children, Rebuild]:
    def rebuild(values: list[Any]) -> Any:
        new = copy.copy(owner)
        for name, value in getattr(new, "__dict__", {}).items():
            if type(value) in (list, dict):  # bookkeeping that the model writes to
                new.__dict__[name] = copy.copy(value)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(new, name, value)
        return new

    return [(label, getattr(owner, name, None)) for name, label in names.items()], rebuild


def _split_cache(tree: Any) -> tuple[Children, Rebuild] | None:
    """A transformers cache counts as its tensors, named as optimum names them: `0.key`, `0.value`."""
    caches = sys.modules.get("transformers.cache_utils")
    if caches is None:
        return None
    if isinstance(tree, caches.EncoderDecoderCache):
        return _attributes(tree, {"self_attention_cache": "decoder", "cross_attention_cache": "encoder"})
    if isinstance(tree, caches.Cache):
        lists = {"layers": "", "key_cache": "key", "value_cache": "value"}
        return _attributes(tree, {k: v for k, v in lists.items() if k in vars(tree)})
    if any(base.__name__.endswith("CacheLayerMixin") for base in type(tree).__mro__):
        return _split_cache_layer(tree)
    return None


def _split_cache_layer(layer: Any) -> tuple[Children, Rebuild]:
    labels = {"keys": "key", "values": "value"}
    state = [k for k, v in vars(layer).items() if k != "_sliding_window_tensor" and tensors(v)]
    if "keys" in state and layer.keys.ndim > 1 and hasattr(layer, "_sliding_window_tensor"):
        state = [name for name in state if name != "cumulative_length"]  # the tracer makes a size a tensor
    children, rebuild = _attributes(layer, {name: labels.get(name, name) for name in state})

    def rebuild_and_count(values: list[Any]) -> Any:
        new = rebuild(values)
        # A sliding window counts its tokens in a Python number, which an export would freeze.
        count, keys = getattr(layer, "cumulative_length", None), getattr(new, "keys", None)
        counted = type(count) is int and isinstance(keys, torch.Tensor) and keys.ndim > 1
        if counted and count == layer.keys.shape[-2]:
            new.cumulative_length = new.keys.shape[-2]
        return new

    return children, rebuild_and_count
