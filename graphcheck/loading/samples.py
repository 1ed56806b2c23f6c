"""Makes samples of what `get_inputs()` returns, and of the tensors in an input file."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from graphcheck.dumps.checks import natural
from graphcheck.errors import InputError
from graphcheck.loading import data_files, trees
from graphcheck.loading.data_files import Named
from graphcheck.loading.subject import Sample, Subject
from graphcheck.tensors.convert import dtype_name, to_torch

_NUMBERED = re.compile(r"(arr|args?|inputs?)?[_.]?\d*")


def as_samples(inputs: Any, module: Any, origin: str) -> list[Sample]:
    """Read one sample, or a list of samples; where it could be either, `forward` decides."""
    if inputs is None:
        raise InputError(f"{origin} gave None.", "return a tensor, a tuple, a dict, or a list of them.")
    readings = [[_as_sample(inputs)]]
    if isinstance(inputs, list) and inputs and not all(isinstance(i, torch.Tensor) for i in inputs):
        several = all(isinstance(item, tuple | list | Mapping) for item in inputs)
        readings.insert(0 if several else 1, [_as_sample(item) for item in inputs])
    if hasattr(inputs, "_fields"):
        readings.append([Sample((inputs,))])
    chosen = next((r for r in readings if all(binds(module, sample) for sample in r)), readings[0])
    return list(map(with_tensors, chosen))


def _as_sample(item: Any) -> Sample:
    if isinstance(item, Mapping):
        return Sample((), dict(item))
    return Sample(tuple(item) if isinstance(item, tuple | list) else (item,))


def binds(module: Any, sample: Sample) -> bool:
    """Say whether the signature of `forward` admits a sample."""
    try:
        inspect.Signature(trees.parameters(module)).bind(*sample.args, **sample.kwargs)
    except TypeError:
        return False
    return True


def with_tensors(sample: Sample) -> Sample:
    """Return a sample with tensors in place of its arrays."""
    has_arrays = any(isinstance(leaf, np.ndarray) for _, leaf in trees.leaves(sample))
    return trees.map_leaves(_as_tensor, sample) if has_arrays else sample


def _as_tensor(leaf: Any) -> Any:
    return to_torch(leaf.copy()) if isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU" else leaf


def fit_all(subject: Subject, found: Any, origin: str) -> list[Sample]:
    """Make samples of what `read_inputs` found. The subject's own first one, if any, shows how they nest."""
    several = isinstance(found, list) and found and all(isinstance(item, Named) for item in found)
    items = found if several else map(_flat, as_samples(found, subject.module, origin))
    return [fit(subject, item, origin) if isinstance(item, Named) else item for item in items]


def _flat(sample: Sample) -> Sample | Named:
    values = [*sample.args, *sample.kwargs.values()]
    if not all(isinstance(value, torch.Tensor) for value in values):
        return sample
    return data_files.named(sample.kwargs.items() or enumerate(sample.args))


def fit(subject: Subject, given: Named, origin: str) -> Sample:
    """Give each of a file's or a dump's tensors its place among the model's inputs."""
    if not given.names:
        raise InputError(f"{origin} holds no tensor.", "save the model's inputs in it.")
    own = trees.named_inputs(subject, subject.samples[0]) if subject.samples else []
    slots = {path: leaf for path, leaf in own if isinstance(leaf, torch.Tensor)}
    declared = trees.parameters(subject.module)
    names = [p.name for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    places = _places(subject, given, list(slots), names, origin)
    values = {
        place: _conformed(subject, tensor, slots.get(place), f"{name or 'The array'} of {origin}")
        for place, name, tensor in zip(places, given.names, given.tensors, strict=True)
    }
    if values.keys() == slots.keys():
        return trees.map_inputs(values.get, subject, subject.samples[0])
    if subject.module is None or subject.program is not None:
        raise _misfit(given, list(slots), origin)
    # Whatever can go by position does, as in the call that a user would write.
    positions = [path for path, _ in trees.arguments(subject.module, Sample((None,) * len(values)))]
    return (
        Sample(tuple(map(values.get, positions))) if set(positions) == values.keys() else Sample((), values)
    )


def _places(subject: Subject, given: Named, slots: list[str], names: list[str], origin: str) -> list[str]:
    by_position = slots
    if len(slots) != len(given.names):
        by_position = [
            path for path, _ in trees.arguments(subject.module, Sample((None,) * len(given.names)))
        ]
    aliases = {path.replace(".", "_"): path for path in slots} | {path: path for path in names + slots}
    aliases |= dict(zip(subject.export_options.get("input_names") or (), by_position, strict=False))
    places = [aliases.get(name) for name in given.names]
    open_ended = any(p.kind is p.VAR_KEYWORD for p in trees.parameters(subject.module))
    if all(places) or (any(places) and open_ended):
        return [place or name for place, name in zip(places, given.names, strict=True)]
    if all(_NUMBERED.fullmatch(name) for name in given.names):
        order = sorted(range(len(places)), key=lambda i: [] if given.ordered else natural(given.names[i]))
        return [by_position[order.index(index)] for index in range(len(order))]
    if (given.ordered or len(places) == 1) and all(
        p in (None, q) for p, q in zip(places, by_position, strict=True)
    ):
        pairs = ", ".join(f"{name} as {place}" for name, place in zip(given.names, by_position, strict=True))
        note(subject, f"The inputs of {origin} were taken by position: {pairs}.")
        return by_position
    raise _misfit(given, slots or names, origin)


def _misfit(given: Named, wanted: list[str], origin: str) -> InputError:
    return InputError(
        f"{origin} holds {', '.join(name or 'one array' for name in given.names[:8])}, "
        f"but the model takes {', '.join(wanted[:8]) or 'no named input'}.",
        "save one tensor for each input, under the input's name.",
    )


def conformed(subject: Subject, sample: Sample, origin: str) -> Sample:
    """Return a sample on the model's device, and in its dtype where numpy's default crept in."""
    label = f"An input from {origin}"
    return trees.map_tensors(lambda tensor: _conformed(subject, tensor, None, label), sample)


def batched_like(subject: Subject, sample: Sample, origin: str) -> Sample:
    """Give a sample the batch axis that the subject's own has, if each of its tensors lacks just that."""
    own = dict(trees.named_inputs(subject, subject.samples[0])) if subject.samples else {}
    tensors = [pair for pair in trees.named_inputs(subject, sample) if isinstance(pair[1], torch.Tensor)]
    if not all(getattr(own.get(path), "ndim", None) == tensor.ndim + 1 for path, tensor in tensors):
        return sample
    note(subject, f"In each item of {origin}, a batch axis was added.")
    return trees.map_tensors(lambda tensor: tensor[None], sample)


def _conformed(subject: Subject, tensor: torch.Tensor, like: torch.Tensor | None, label: str) -> torch.Tensor:
    """Move a tensor to the model's device, and out of numpy's default dtypes where the model has others."""
    weight = None if subject.module is None else next(subject.module.parameters(), None)
    model = like if like is not None else weight
    if model is None:
        return tensor
    narrow = tensor.dtype == torch.float64 and model.is_floating_point()
    integers = like is not None and {tensor.dtype, like.dtype} == {torch.int32, torch.int64}
    if tensor.dtype != model.dtype and (narrow or (integers and tensor.equal(tensor.int().to(tensor.dtype)))):
        note(subject, f"{label} is {dtype_name(tensor.dtype)}; it was cast to {dtype_name(model.dtype)}.")
        tensor = tensor.to(model.dtype)
    return tensor.to(model.device)


def note(subject: Subject, notice: str) -> None:
    """Add a notice once, however many samples give cause for it."""
    if notice not in subject.notices:
        subject.notices.append(notice)
