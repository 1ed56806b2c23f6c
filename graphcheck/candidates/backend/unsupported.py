"""Finds the module and the line of each op that a converter or a runtime says it lacks."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from graphcheck.loading import guard, trees
from graphcheck.loading.quiet import quiet
from graphcheck.reference.model import Reference
from graphcheck.reference.sites import Sites
from graphcheck.reference.tape import Site

# Such as aten::cummax, torch.ops.aten.cummax.default, torch.cummax, F.grid_sample and torchvision::nms.
_OP = re.compile(r"\b(?:aten|prims?|torch|torchvision|Tensor|F|nn)(?:::|\.)(?:\w+(?:::|\.))*\w+")


def place_of(message: str, reference: Reference) -> str:
    """Return a further line for each of the model's ops that an error's message names."""
    mentioned = []
    for spelling in _OP.findall(message):
        mentioned += [_plain(part) for part in re.split(r"::|\.", spelling)[1:]]
    if not mentioned:
        return ""

    # A converter may speak of the op that the user wrote, or of one that torch made of it.
    sites = _sites_of_calls(reference)
    for step in reference.cases[0].tape.steps:
        sites.setdefault(_plain(step.name), step.site)
    lines = []
    for name in dict.fromkeys(mentioned):
        if name in sites:
            site = sites[name]
            where = f"module '{site.module}'" if site.module else "the model's own forward"
            at = f", at {site.source}" if site.source else ""
            lines.append(f"\n  The first {name} is in {where}{at}.")
    return "".join(lines)


def _plain(name: str) -> str:
    return name.strip("_").lower().removesuffix("_copy")


class _Calls(torch.overrides.TorchFunctionMode):
    """Notes where each of torch's functions is first called."""

    def __init__(self, sites: Sites) -> None:
        super().__init__()
        self._sites = sites
        self.first: dict[str, Site] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = _plain(getattr(func, "__name__", "").partition(".")[0])
        if name not in self.first:
            self.first[name] = self._sites.current()
        return func(*args, **(kwargs or {}))


def _sites_of_calls(reference: Reference) -> dict[str, Site]:
    """Run the model once more, and return where it first calls each function."""
    subject = reference.subject
    if subject.module is None:
        return {}
    sites = Sites(subject.module, subject.prefix)
    sample = trees.copy_sample(subject.samples[0])
    with (
        quiet(),
        guard.preserved(subject.module, reference.seed),
        sites.following(mark=lambda: 0, left=lambda *_: None),
        _Calls(sites) as calls,
    ):
        subject.module(*sample.args, **sample.kwargs)
    return calls.first
