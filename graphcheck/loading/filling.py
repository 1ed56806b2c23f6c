"""Loads `--weights` into a model, and refuses a file that leaves a weight as it was.

The model's own `load_state_dict` does the loading, so its hooks can upgrade an old checkpoint. Names thus
say little beforehand, and a hook may also hide what is missing. So each weight that the file does not name is
set to NaN first, and counts as filled only if that is gone afterwards.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from graphcheck.errors import InputError
from graphcheck.files import StrPath
from graphcheck.loading import checkpoints, failures, mapping
from graphcheck.loading.checkpoints import Checkpoint, Table, uncompiled
from graphcheck.loading.conversions import Conversions
from graphcheck.tensors.deferred import Deferred

_OPTIONAL = "num_batches_tracked"  # older checkpoints lack it, and eval mode never reads it
_NEXT_STEP = "give this model's checkpoint, or with --arg the arguments that it was built with."


@torch.no_grad()
def fill(module: torch.nn.Module, spec: StrPath, notices: list[str]) -> None:
    """Load a checkpoint into a module, or raise an `InputError`, after which the module is of no use."""
    own = module.state_dict(keep_vars=True)
    conversions = Conversions(module)
    checkpoint = checkpoints.read(spec, own, notices, conversions.renamed)
    if any(isinstance(weight, Deferred) for weight in own.values()):
        checkpoint = dataclasses.replace(checkpoint, tensors=mapping.deferred(checkpoint.tensors))
    names = _Names(module)
    state = _converted(checkpoint, conversions, names, own)

    kept = [name for name in own if name not in state and conversions.is_never_saved(uncompiled(name))]
    state |= {name: own[name].detach() for name in kept}
    _note_untied(state, own, checkpoint.path, notices)
    spoiled = [name for name in _missing(own, state) if _is_float(own[name])]
    for name in spoiled:
        own[name].fill_(math.nan)

    with failures.blamed_on(f"Loading {checkpoint.path}", _NEXT_STEP):
        missing, unknown, misshapen = _load(module, state, own, names.versions(checkpoint))

    now = module.state_dict(keep_vars=True)  # a hook may have built other layers
    lacking = [name for name in missing if name not in now]  # which a hook has asked for
    lacking += _missing(now, now.keys() - set(missing))
    lacking += [name for name in spoiled if name in now and now[name].isnan().any()]
    spare = [name for name in unknown if conversions.is_spare(uncompiled(name))]
    _check_fit(
        checkpoint.path,
        missing=[name for name in dict.fromkeys(lacking) if name not in misshapen],
        unknown=[name for name in unknown if name not in spare],
        misshapen=misshapen,
    )
    if kept:
        notices.append(f"{checkpoint.path} lacks {_counted(kept)}; the model's class computes that itself.")
    if spare:
        notices.append(f"{checkpoint.path} also holds {_counted(spare)}, which the model has no use for.")


@torch.no_grad()
def fill_tensors(own: Table, spec: StrPath, notices: list[str]) -> None:
    """Load a checkpoint into the state dict of an exported program, which has no hooks."""
    checkpoint = checkpoints.read(spec, own, notices)
    names = {uncompiled(name): name for name in own}
    state = {names.get(name, name): value for name, value in checkpoint.tensors.items()}
    unknown = [name for name in state if name not in own]
    _check_fit(checkpoint.path, _missing(own, state), unknown, _misshapen(state, own))
    _note_untied(state, own, checkpoint.path, notices)
    for name, value in state.items():
        own[name].copy_(value)


class _Names:
    """Puts `_orig_mod` back into a name, wherever the model has a compiled part."""

    def __init__(self, module: torch.nn.Module) -> None:
        # A compiled module follows its wrapper, and so replaces it.
        paths = (f"{path}." for path, _ in module.named_modules(remove_duplicate=False) if path)
        self._paths = {uncompiled(path): path for path in paths}

    def in_model(self, name: str) -> str:
        ends = [at + 1 for at, letter in enumerate(name) if letter == "."]
        for end in reversed([0, *ends]):
            if name[:end] in self._paths:
                return self._paths[name[:end]] + name[end:]
        return name

    def versions(self, checkpoint: Checkpoint) -> dict[str, Any] | None:
        if checkpoint.versions is None:
            return None
        return {self.in_model(f"{path}.").strip("."): facts for path, facts in checkpoint.versions.items()}


def _converted(checkpoint: Checkpoint, conversions: Conversions, names: _Names, own: Table) -> dict[str, Any]:
    """Return a state dict under the model's names.

    A weight that had to be computed goes into the model at once, so that only one such is held at a time.
    """
    state = {}
    for short, value, is_computed in conversions.converted(checkpoint.tensors):
        name = names.in_model(short)
        if name in state:
            raise InputError(f"{checkpoint.path} holds {name} twice, under two names.", _NEXT_STEP)
        if is_computed and name in own and value.shape == own[name].shape:
            value = own[name].detach().copy_(value)
        state[name] = value
    return state


def _load(
    module: torch.nn.Module, state: Table, own: Table, versions: Mapping[str, Any] | None
) -> tuple[list[str], list[str], list[str]]:
    """Return the names that the module finds missing, unknown, and of another shape."""
    try:
        return (*_load_with_versions(module, state, own, versions), [])
    except RuntimeError as error:
        misshapen = _misshapen(state, own)
        if not misshapen:  # torch says what is wrong only from its second line on
            raise RuntimeError(" ".join(str(error).split())) from error
    rest = {name: value for name, value in state.items() if name not in misshapen}
    return (*_load_with_versions(module, rest, own, versions), misshapen)


def _load_with_versions(
    module: torch.nn.Module, state: Table, own: Table, versions: Mapping[str, Any] | None
) -> tuple[list[str], list[str]]:
    """Return the missing and the unknown names.

    A file without versions, as safetensors is, counts as old, as it does for torch. A class that insists on a
    version, such as MNASNet, then gets its present one.
    """

    def load(metadata: Any) -> Any:
        given: Any = collections.OrderedDict(state)
        given._metadata = metadata
        return module.load_state_dict(given, strict=False)

    try:
        result = load(versions)
    except Exception:
        if versions is not None:
            raise
        result = load(getattr(own, "_metadata", None))
    if not hasattr(result, "missing_keys"):  # the class has its own method, which does not say
        return [name for name in own if name not in state], [name for name in state if name not in own]
    return list(result.missing_keys), list(result.unexpected_keys)


def _missing(own: Table, given: Collection[str]) -> list[str]:
    """Return the names of the tensors that are not given. safetensors stores a shared one only once."""
    filled = {id(value) for name, value in own.items() if name in given}
    return [name for name, value in own.items() if id(value) not in filled and not name.endswith(_OPTIONAL)]


def _misshapen(state: Table, own: Table) -> list[str]:
    return [name for name in state if name in own and _shape(state[name]) != _shape(own[name])]


def _note_untied(state: Table, own: Table, path: Path, notices: list[str]) -> None:
    """Say so if the model shares a tensor for which the file has two values."""
    first_names: dict[int, str] = {}
    for name, tensor in own.items():
        if name not in state or not (_is_float(tensor) and _is_float(state[name])):
            continue
        first = first_names.setdefault(id(tensor), name)
        if first != name and not torch.equal(state[first], state[name].to(state[first])):
            notices.append(f"The model ties {first} to {name}. They differ in {path}; the latter was taken.")


def _check_fit(path: Path, missing: list[str], unknown: list[str], misshapen: list[str]) -> None:
    faults = {"missing": missing, "unknown": unknown, "of another shape": misshapen}
    if found := [f"{len(names)} {fault}, such as {names[0]}" for fault, names in faults.items() if names]:
        raise InputError(f"The weights in {path} do not fit the model: {'; '.join(found)}.", _NEXT_STEP)


def _counted(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} and {len(others)} more" if others else first


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)
