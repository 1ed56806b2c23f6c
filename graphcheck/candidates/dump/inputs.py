"""Finds the model's inputs among a dump's tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from graphcheck import layouts
from graphcheck.dumps.dump import Dump
from graphcheck.dumps.qnn import names, shapes
from graphcheck.loading import trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.tensors.convert import to_numpy, to_torch
from graphcheck.tensors.metrics import is_exact
from graphcheck.tensors.trace import Traced

_OPERANDS_TRIED = 64  # a model reads its inputs in its first few ops
_OPTIONS = 3  # for each input: token ids, mask and segments look alike
MOST_VARIANTS = 8  # each costs a run of the model


def variants(subject: Subject, dump: Dump) -> Iterator[tuple[Sample, list[str]]]:
    """Yield the first sample with the dump's tensors in it, likeliest first, and the inputs that it keeps.

    Only marked inputs are certain. An operand that no dumped op made may as well be a weight, a mask,
    or the result of a layer that the dump lacks, so the caller keeps the variant that aligns best.
    """
    sample, offered = subject.samples[0], dump.inputs()
    if not any(item.role == "input" for item in offered):
        offered = [item for item in offered if item.shape][:_OPERANDS_TRIED]
    leaves = {
        path: leaf for path, leaf in trees.named_inputs(subject, sample) if isinstance(leaf, torch.Tensor)
    }
    options = {path: _options(path, leaf, offered, dump.arranged) for path, leaf in leaves.items()}
    for chosen in itertools.islice(_assignments(options, list(leaves), set()), MOST_VARIANTS):
        if not chosen:
            continue

        def replace(path: str, leaf: Any, chosen: dict[str, np.ndarray] = chosen) -> Any:
            return to_torch(chosen[path]).to(leaf.device, leaf.dtype).contiguous() if path in chosen else leaf

        yield trees.map_inputs(replace, subject, sample), [path for path in leaves if path not in chosen]


def _assignments(
    options: dict[str, list[tuple[Traced, np.ndarray]]], paths: list[str], used: set[Traced]
) -> Iterator[dict[str, np.ndarray]]:
    """Each tensor feeds one input at most. An input may keep its value, unless it has a certain partner."""
    if not paths:
        yield {}
        return
    free = [(item, array) for item, array in options[paths[0]] if item not in used]
    for item, array in free:
        for rest in _assignments(options, paths[1:], used | {item}):
            yield {paths[0]: array, **rest}
    if not any(item.name == paths[0] for item, _ in free):
        yield from _assignments(options, paths[1:], used)


def _options(
    path: str, leaf: torch.Tensor, offered: list[Traced], shaped: bool
) -> list[tuple[Traced, np.ndarray]]:
    if not shaped:
        return _bare_options(path, leaf, offered)
    ranked = sorted(offered, key=lambda item: (item.name != path, item.shape != tuple(leaf.shape)))
    arrays = ((item, _as_input(item, leaf)) for item in ranked)
    found = list(itertools.islice(((item, array) for item, array in arrays if array is not None), _OPTIONS))
    own = to_numpy(leaf)
    with np.errstate(over="ignore"):
        certain = [(i, a) for i, a in found if i.name == path or np.array_equal(a, own.astype(a.dtype))]
    return certain[:1] or found


def _bare_options(path: str, leaf: torch.Tensor, offered: list[Traced]) -> list[tuple[Traced, np.ndarray]]:
    """A file of bare values may be of another batch size, have its channels last, and hold ids as floats."""
    found = []
    for item in [item for item in offered if names.key(item.name) == names.key(path)] or offered:
        values, shape = item.read(), tuple(leaf.shape)
        shape = (values.size // max(math.prod(shape[1:]), 1), *shape[1:]) if shape else shape
        if math.prod(shape) != values.size or not (leaf.is_floating_point() or (values % 1 == 0).all()):
            continue
        for layout in reversed(shapes.layouts_of(shape)):
            device = values.reshape(layouts.device_shape(shape, layout or "ND"))
            found.append((item, layouts.to_logical(device, layout or "ND", shape)))
    return sorted(found, key=lambda option: option[1].shape != tuple(leaf.shape))


def _as_input(item: Traced, leaf: torch.Tensor) -> np.ndarray | None:
    shape = tuple(leaf.shape)
    if is_exact(item.dtype) == (leaf.is_floating_point() or leaf.is_complex()):
        return None
    if item.layout:
        padded = layouts.padded_shape(item.shape, item.layout) or shape
        resized = (*padded[:1], *shape[1:2], *padded[2:])  # another batch or image size, with these channels
        fitting = (wanted for wanted in (shape, resized) if layouts.fits(item.shape, item.layout, wanted))
        return next((layouts.to_logical(item.read(), item.layout, wanted) for wanted in fitting), None)
    if item.shape == shape:
        return item.read()
    if unlabelled := layouts.fitting(item.shape, shape):
        return layouts.to_logical(item.read(), unlabelled[0], shape)
    # The dump may be of another batch size or length; whether the model takes it shows when it runs.
    kept = 1 if leaf.dim() > 3 else -1
    if len(item.shape) == len(shape) > 1 and (
        not leaf.is_floating_point() or item.shape[kept] == shape[kept]
    ):
        return item.read()
    return None
