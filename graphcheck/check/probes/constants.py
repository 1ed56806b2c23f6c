"""The numbers that an op, a module's code or a graph holds: where behaviour may change."""

from __future__ import annotations

import inspect
import math
import types
from collections.abc import Iterator
from typing import Any

import torch

from graphcheck.interface.candidate import Runnable
from graphcheck.interface.capabilities import ShowsConstants, Use
from graphcheck.reference.tape import Step

_CALL_DEPTH = 3  # forward, a method of it, and a helper of that
_LONGEST_LIST = 8  # of sizes or bounds; a longer one is data


def of_call(step: Step) -> list[float]:
    """Return the numbers among an op's arguments."""
    return list(_numbers([*step.call.args, *step.call.kwargs.values()])) if step.call else []


def of_module(model: Any, name: str) -> list[float]:
    """Return the numbers that a module's own code spells or looks up, which a Python branch may test."""
    module = dict(model.named_modules()).get(name) if model is not None else None
    if module is None or isinstance(module, torch.jit.ScriptModule):
        return []
    owners = [vars(module), *(vars(kind) for kind in type(module).__mro__)]
    # Settings are often kept together in one object.
    owners += [vars(v) for v in vars(module).values() if hasattr(v, "__dict__") and not callable(v)]
    found, functions = list[float](), [module.forward]
    for _ in range(_CALL_DEPTH):
        named = [value for function in functions for value in _named_by(function, owners)]
        found += _numbers(named)
        functions = [value for value in named if inspect.isfunction(value) or inspect.ismethod(value)]
    return list(dict.fromkeys(found))


def _named_by(function: Any, owners: list[Any]) -> Iterator[Any]:
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function) or (function.__module__ or "").partition(".")[0] == "torch":
        return
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield from (cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType())
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        yield from code.co_consts
        yield from (o[name] for o in (*owners, function.__globals__) for name in code.co_names if name in o)


def of_candidate(candidate: Runnable, use: Use) -> list[float]:
    """Return the candidate's own numbers for such a use, if it shows them."""
    return candidate.constants(use) if isinstance(candidate, ShowsConstants) else []


def _numbers(items: list[Any]) -> Iterator[float]:
    for item in items:
        if isinstance(item, dict):
            item = list(item.values())
        for leaf in item if isinstance(item, list | tuple) and len(item) <= _LONGEST_LIST else [item]:
            if type(leaf) is int or (type(leaf) is float and math.isfinite(leaf)):
                yield leaf
