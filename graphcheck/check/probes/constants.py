"""The numbers that an op, a module's code or a candidate holds. Behaviour may change at each of them."""

from __future__ import annotations

import inspect
import math
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from graphcheck.interface.candidate import Runnable
from graphcheck.interface.capabilities import ShowsConstants, Use
from graphcheck.reference.tape import Step

_CALL_DEPTH = 3  # forward, a method of it, and a helper of that
_LONGEST_LIST = 8  # of sizes or bounds; a longer one is data

_Namespace = Mapping[str, Any]


def of_call(step: Step) -> list[float]:
    """Return the numbers among an op's arguments."""
    if not step.call:
        return []
    return _numbers_among([*step.call.args, *step.call.kwargs.values()])


def of_candidate(candidate: Runnable, use: Use) -> list[float]:
    """Return the candidate's own numbers for such a use, if it shows them."""
    return candidate.constants(use) if isinstance(candidate, ShowsConstants) else []


def of_module(model: Any, name: str) -> list[float]:
    """Return the numbers that a module's own code spells or looks up, which a Python branch may test."""
    if model is None:
        return []
    module = dict(model.named_modules()).get(name)
    if module is None or isinstance(module, torch.jit.ScriptModule):
        return []

    namespaces = _namespaces_of(module)
    numbers = []
    functions = [module.forward]
    for _ in range(_CALL_DEPTH):
        mentioned: list[Any] = []
        for function in functions:
            mentioned += _mentioned_by(function, namespaces)
        numbers += _numbers_among(mentioned)
        functions = [item for item in mentioned if inspect.isfunction(item) or inspect.ismethod(item)]
    return list(dict.fromkeys(numbers))


def _namespaces_of(module: Any) -> list[_Namespace]:
    """Return the places in which a module's code may look up an attribute."""
    namespaces = [vars(module)]
    namespaces += [vars(base) for base in type(module).__mro__]
    for attribute in vars(module).values():
        if hasattr(attribute, "__dict__") and not callable(attribute):  # settings, kept in one object
            namespaces.append(vars(attribute))
    return namespaces


def _mentioned_by(function: Any, namespaces: list[_Namespace]) -> Iterator[Any]:
    """Yield a function's defaults, its closure, its literals and whatever its names may stand for.

    torch's own functions yield nothing.
    """
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return
    package = (function.__module__ or "").partition(".")[0]
    if package == "torch":
        return

    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    empty_cell = types.CellType()
    for cell in function.__closure__ or ():
        if cell != empty_cell:
            yield cell.cell_contents
    for code in _with_nested_code(function.__code__):
        yield from code.co_consts
        for namespace in (*namespaces, function.__globals__):
            yield from (namespace[name] for name in code.co_names if name in namespace)


def _with_nested_code(outermost: types.CodeType) -> list[types.CodeType]:
    """Return a function's code, and that of the functions and comprehensions inside it."""
    codes = [outermost]
    for code in codes:  # which grows meanwhile
        codes += filter(inspect.iscode, code.co_consts)
    return codes


def _numbers_among(items: list[Any]) -> list[float]:
    """Return the finite numbers among some objects, and in those that are short lists or dicts."""
    numbers = []
    for item in items:
        for member in _members_of(item):
            # By exact type, since a truth value is an int too.
            if type(member) is int or (type(member) is float and math.isfinite(member)):
                numbers.append(member)
    return numbers


def _members_of(item: Any) -> Sequence[Any]:
    """Return the members of a short list or dict, and any other object as its own only member."""
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, list | tuple) and len(item) <= _LONGEST_LIST:
        return item
    return [item]
