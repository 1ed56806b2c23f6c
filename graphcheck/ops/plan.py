"""Turns a request into groups of cases."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from graphcheck.errors import InputError
from graphcheck.ops.model import PLAIN, Group
from graphcheck.ops.request import FLOATS, Request
from graphcheck.ops.suites import diopi, generated, model_calls, opinfo, random_ops, replay
from graphcheck.ops.work import builders_of
from graphcheck.options import Options

_SAMPLES = {"core": 24, "diopi": 24}  # of each OpInfo, unless the user says otherwise


def plan(request: Request, options: Options) -> tuple[list[Group], list[str]]:
    """Return the groups to check, and notices for the report."""
    notices: list[str] = []
    if request.is_recorded:
        groups, notices = (replay if request.replay else model_calls).groups(request, options)
        chosen = set(_select([group.name for group in groups], request.names, "recorded call"))
        groups = [group for group in groups if group.name in chosen]
    elif request.generates:
        groups = _generated(request, options)
    else:
        lister = {"diopi": _diopi, "random": _random}.get(request.suite or "", _opinfo)
        counted = (_counted(group, options.seed) for group in lister(request))
        groups = [group for group in counted if group.count or group.reason]
    if not groups:
        raise InputError(
            "No case has this name, dtype and variant, and is enabled on this provider.",
            "leave --dtype or --variant out, or name other operators.",
        )
    if request.minimum is not None:
        groups = [dataclasses.replace(group, minimum=request.minimum) for group in groups]
    return groups, notices


def _select(available: Iterable[str], patterns: Sequence[str], what: str) -> list[str]:
    """Match full names and globs. Failing that, a name may be some of a full one's dotted parts."""
    names = list(dict.fromkeys(available))
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        found = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        loose = f"*.{pattern.lower().removeprefix('torch.')}.*"
        found = found or [name for name in names if fnmatchcase(f".{name.lower()}.", loose)]
        if not found:
            close = difflib.get_close_matches(pattern, names, n=3)
            guess = f" Did you mean {' or '.join(close)}?" if close else ""
            raise InputError(f"No {what} is called {pattern!r}.{guess}", "--list shows the names.")
        chosen.update(found)
    return [name for name in names if name in chosen]


def _counted(group: Group, seed: int) -> Group:
    return group if group.reason else dataclasses.replace(group, count=len(builders_of(group, seed)))


def _samples(request: Request) -> int | None:
    return _SAMPLES.get(request.suite or "") if request.samples is None else request.samples or None


def _opinfo(request: Request) -> Iterator[Group]:
    available = opinfo.CORE if request.suite == "core" else opinfo.database()
    for name in sorted(
        _select(available, request.names, f"operator of the {request.suite or 'opinfo'} suite")
    ):
        for dtype in request.dtypes or [opinfo.usual_dtype(name)]:
            if dtype in opinfo.dtypes_of(name):
                for variant in request.variants or [PLAIN]:
                    yield Group(name, dtype, variant, recipe=_samples(request))
            elif name in request.names:
                yield Group(name, dtype, reason=f"torch has no {dtype} form of it on the CPU")


def _diopi(request: Request) -> Iterator[Group]:
    for name in _select(diopi.table(), request.names, "DIOPI function"):
        for group in diopi.groups(name, request.dtypes, _samples(request)):
            if not request.variants or group.variant in request.variants:
                yield group


def _random(request: Request) -> Iterator[Group]:
    names = _select(random_ops.DRAWS, request.names, "random operator")
    for name, dtype, variant in itertools.product(
        names, request.dtypes or FLOATS[:1], request.variants or [PLAIN]
    ):
        yield Group(name, dtype, variant, "random_ops")


def _generated(request: Request, options: Options) -> list[Group]:
    files = [name for name in request.names if name.endswith(".py")]
    sources = map(generated.recipes, files) if files else [generated.recipes(None)]
    recipes = {name: recipe for source in sources for name, recipe in source.items()}
    names = _select(recipes, [name for name in request.names if name not in files], "pattern")
    if request.blob and len(names) > 1:
        raise InputError("--blob replays a case of one pattern.", "name that pattern.")
    return [group for name in names for group in generated.groups(recipes[name], request, options)]
