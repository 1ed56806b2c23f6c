"""Calls a module with the model's own arguments, although a port may name its parameters otherwise.

Positional arguments stay in their places. A keyword goes to the parameter of its name, however that is
spelled, and tensors that find none go to the remaining parameters in order. What is left is not passed, and
is then judged as any input that a candidate lacks.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphcheck.errors import InputError
from graphcheck.interface import names
from graphcheck.loading import trees
from graphcheck.loading.subject import Sample, Subject

_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Arguments:
    """One call of the candidate."""

    values: dict[str, Any]  # those that are passed, by the model's names, so that their leaves have its paths
    positional: Sequence[str]
    keywords: Mapping[str, str]  # the model's name for each of the candidate's parameters

    @property
    def leaves(self) -> list[tuple[str, Any]]:
        return trees.leaves(self.values)

    def map_leaves(self, function: Callable[[str, Any], Any]) -> Arguments:
        """Return the call with `function(path, leaf)` in place of each leaf."""
        return dataclasses.replace(self, values=trees.map_named(function, self.values))

    def as_sample(self) -> Sample:
        args = tuple(self.values[name] for name in self.positional)
        return Sample(args, {parameter: self.values[name] for parameter, name in self.keywords.items()})


def arguments_for(candidate: Subject, model: Subject, sample: Sample) -> Arguments:
    """Return the candidate's call for one of the model's samples."""
    given = dict(trees.arguments(model.module, sample))
    positional = list(given)[: len(sample.args)]
    keywords = {name: name for name in list(given)[len(sample.args) :]}
    parameters = trees.parameters(without_compiling(candidate.module))
    if candidate.module is not model.module and parameters:
        places = [
            p for p in parameters if p.kind in (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
        ]
        surplus: list[str] = []
        if not any(parameter.kind is _Parameter.VAR_POSITIONAL for parameter in parameters):
            positional, surplus = positional[: len(places)], positional[len(places) :]
        unfilled = [parameter for parameter in parameters if parameter not in places[: len(positional)]]
        keywords = _keywords(unfilled, {name: given[name] for name in (*surplus, *keywords)})
        _require_all(unfilled, keywords, candidate, given)
    passed = {*positional, *keywords.values()}
    return Arguments({name: value for name, value in given.items() if name in passed}, positional, keywords)


def without_compiling(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module that `torch.compile` has wrapped, or else the module itself."""
    return module._orig_mod if type(module).__name__ == "OptimizedModule" else module


def _keywords(parameters: list[_Parameter], given: dict[str, Any]) -> dict[str, str]:
    """Return the name of the argument for each of the parameters that gets one."""
    named = [p for p in parameters if p.kind in (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)]
    keywords = {parameter.name: parameter.name for parameter in named if parameter.name in given}
    keywords |= names.matching(
        [name for name in given if name not in keywords],
        [parameter.name for parameter in named if parameter.name not in keywords],
    )

    left = [name for name in given if name not in keywords.values()]
    takes_any_keyword = any(parameter.kind is _Parameter.VAR_KEYWORD for parameter in parameters)
    for parameter in named:
        if parameter.name in keywords:
            continue
        # An optional parameter with a default of its own, such as a flag, is not meant for a tensor.
        wants_a_tensor = parameter.default is None and not takes_any_keyword
        tensors = [name for name in left if trees.tensors(given[name])]
        if tensors and (parameter.default is _Parameter.empty or wants_a_tensor):
            keywords[parameter.name] = tensors[0]
            left.remove(tensors[0])
        elif left and parameter.default is _Parameter.empty:
            keywords[parameter.name] = left.pop(0)
    if takes_any_keyword:
        keywords |= {name: name for name in left}
    return keywords


def _require_all(
    parameters: list[_Parameter], keywords: Mapping[str, str], candidate: Subject, given: dict[str, Any]
) -> None:
    for parameter in parameters:
        collects_the_rest = parameter.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
        if parameter.default is _Parameter.empty and not collects_the_rest and parameter.name not in keywords:
            raise InputError(
                f"{candidate.name} needs the argument {parameter.name}, "
                f"and the model gets only {', '.join(given)}.",
                "give that parameter a default, or wrap the module in one that is called as the model is.",
            )
