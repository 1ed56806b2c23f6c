"""Cases that Hypothesis draws.

An export for each example would be slow. So a first search only collects examples, which are then checked in
packs. After a failure the same search runs again, with real checks from that example on, and shrinks it.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import itertools
import math
import re
import sys
import types
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import hypothesis
import torch
from hypothesis import strategies as st

from graphcheck.candidates.onnx.export import patches
from graphcheck.errors import InputError
from graphcheck.loading import failures, guard
from graphcheck.ops import unspecified
from graphcheck.ops.call import Builder, OpCall
from graphcheck.ops.model import PLAIN, ExaminedFailure, Group, Result, Target
from graphcheck.ops.patterns import Case, Configuration, Pattern
from graphcheck.ops.request import FLOATS, PROFILES, Request, providers_of
from graphcheck.ops.runner import Checker
from graphcheck.ops.suites import chains, families, layers
from graphcheck.options import Options
from graphcheck.tensors.convert import to_numpy

MINIMUM = 25
_SHRINK_EXPORTS = 60


def recipes(file: str | None) -> dict[str, dict[str, Any]]:
    """Return by name how to find each pattern of a user's file, or each built-in one, in another process."""
    try:
        text = Path(file).read_text(encoding="utf-8-sig") if file else None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file}: {error}.", "name a Python file of patterns.") from error
    if not (names := _patterns(file, text)):
        raise InputError(f"{file} declares no pattern.", "put @graphcheck.ops.pattern above a function.")
    return {name: {"pattern": name, "file": file, "text": text} for name in names}


@functools.cache
def _patterns(file: str | None, text: str | None) -> dict[str, Pattern]:
    modules = [layers, families, chains] if file is None else [_run_file(file, text or "")]
    return {v.name: v for module in modules for v in vars(module).values() if isinstance(v, Pattern)}


def _run_file(file: str, text: str) -> types.ModuleType:
    module = sys.modules[f"_patterns_{Path(file).stem}"] = types.ModuleType(f"_patterns_{Path(file).stem}")
    module.__file__ = str(Path(file).absolute())
    sys.path.insert(0, str(Path(file).absolute().parent))
    with failures.blamed_on(file, "fix the file, and run again."), guard.seeded(0):
        exec(compile(text, module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def _pattern(recipe: dict[str, Any]) -> Pattern:
    found = recipe["pattern"]
    return found if isinstance(found, Pattern) else _patterns(recipe["file"], recipe["text"])[found]


def groups(recipe: dict[str, Any], request: Request, options: Options) -> Iterator[Group]:
    """Yield a pattern's groups, for the configurations that it is enabled on."""
    pattern = _pattern(recipe)
    if wrong := [dtype for dtype in request.dtypes if dtype not in FLOATS]:
        raise InputError(f"Patterns do not come as {wrong[0]}.", f"choose from {', '.join(FLOATS)}.")
    count = request.samples or (request.profile == "dev" and pattern.examples) or PROFILES[request.profile]
    minimum = min(MINIMUM, math.ceil(count / 4)) if pattern.minimum is None else pattern.minimum
    # The built-in chains expect the fusions of the default export, as deployed.
    usual = options.opt_level == "all" and options.exporter != "legacy" and options.opset is None
    built_in = isinstance(recipe["pattern"], str) and not recipe["file"]
    recipe = {**recipe, "blob": request.blob, "fusions": usual or not built_in}
    if request.blob or not _draws(pattern):
        count, minimum = len(_examples(recipe, 1, options.seed)), pattern.minimum or 1
    elif not built_in:
        _examples(
            recipe, min(count, 5), options.seed
        )  # a mistake in the file is the user's, and said at once
    for dtype, variant in itertools.product(request.dtypes or FLOATS[:1], request.variants or [PLAIN]):
        enabled = [
            name
            for name in providers_of(options)
            if any(_fits(x, name, dtype, variant) for x in pattern.only or ["*"])
        ]
        if enabled:
            yield Group(pattern.name, dtype, variant, "generated", recipe, count, minimum, enabled)


def _fits(spelling: str, *configuration: str) -> bool:
    return all(map(fnmatchcase, configuration, spelling.lower().split("/")))


def _draws(pattern: Pattern) -> bool:
    return bool(inspect.signature(pattern.function).parameters)


def calls(group: Group, seed: int) -> list[Builder]:
    """List the examples that this seed draws."""
    return [functools.partial(_call, group, case) for case in _examples(group.recipe, group.count, seed)]


def _examples(recipe: dict[str, Any], count: int, seed: int) -> list[Case]:
    pattern = _pattern(recipe)
    found: list[Any] = []
    with failures.blamed_on(f"The pattern {pattern.name}", "fix the pattern, and run again."):
        if not _draws(pattern):
            with guard.seeded(seed):
                made = pattern.function()
            found = list(made) if isinstance(made, list | tuple) else [made]
        elif recipe["blob"]:
            _replay(pattern, recipe["blob"], seed, found.append)
        else:
            _search(pattern, count, seed, found.append)()
    if wrong := [case for case in found if not isinstance(case, Case)]:
        raise InputError(
            f"The pattern {pattern.name} returned a {type(wrong[0]).__name__}.",
            "return a graphcheck.ops.Case.",
        )
    return found


def _call(group: Group, case: Case) -> OpCall:
    pattern = _pattern(group.recipe)
    fused = case.fused if isinstance(case.fused, dict) else {} if case.fused is None else {"*": case.fused}

    def fused_on(target: Target) -> Any:
        fitting = (
            ops for key, ops in fused.items() if _fits(key, target.provider, group.dtype, group.variant)
        )
        return next(fitting, None) if group.recipe["fusions"] else None

    def valid_on(target: Target) -> bool:
        configuration = Configuration(target.provider, group.dtype, group.variant, target.threads)
        return pattern.where is None or pattern.where(case, configuration)

    is_module = isinstance(case.function, torch.nn.Module)
    name = " ".join(repr(case.function).split()) if is_module else getattr(case.function, "__name__", "<")
    call = OpCall(
        pattern.name if "<" in name else name,
        case.function,
        tuple(case.args) if isinstance(case.args, list | tuple) else (case.args,),
        case.kwargs,
        rule=unspecified.rule_for(name) if inspect.isbuiltin(case.function) else None,
        fused_on=fused_on,
        kernel=case.kernel,
        valid_on=valid_on,
        rtol=pattern.rtol,
        atol=pattern.atol,
    ).cast(torch.float32, getattr(torch, group.dtype))
    return call if group.variant == PLAIN else call.channels_last()


def _search(
    pattern: Pattern, count: int, seed: int, test: Callable[[Case], None], *extra: Any
) -> Callable[[], None]:
    """Return a Hypothesis test that tries the same examples every time."""

    @st.composite
    def cases(draw: st.DrawFn) -> Any:
        with guard.seeded(seed):  # a module that the pattern makes gets the same weights every time
            return pattern.function(draw)

    def run(case: Case) -> None:
        test(case)

    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        database=None,
        deadline=None,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
        print_blob=True,
    )
    search: Any = run
    decorators: list[Any] = [hypothesis.given(cases()), settings, hypothesis.seed(seed), *extra]
    for decorate in decorators:
        search = decorate(search)
    return patches.hypothesis_without_local_constants()(search)


class _Found(Exception):
    """Stops a search at an example."""


def _replay(pattern: Pattern, blob: str, seed: int, keep: Callable[[Case], None]) -> None:
    def test(case: Case) -> None:
        keep(case)
        raise _Found

    try:
        _search(pattern, 1, seed, test, hypothesis.reproduce_failure(hypothesis.__version__, blob.encode()))()
    except _Found:
        pass
    except hypothesis.errors.HypothesisException as error:
        raise InputError(
            f"The blob is no case of {pattern.name}.", "copy it from a run with this version of Hypothesis."
        ) from error


def shrink(group: Group, seed: int, failure: Result, checker: Checker) -> tuple[OpCall, ExaminedFailure]:
    """Return the simplest case that Hypothesis finds to fail in the same way."""
    pattern = _pattern(group.recipe)
    best = calls(group, seed)[failure.index](), failure
    if group.recipe["blob"] or not _draws(pattern):
        return best[0], ExaminedFailure(failure, blob=group.recipe["blob"])
    tried = {_key(best[0]): failure}
    position = itertools.count()

    def test(case: Case) -> None:
        nonlocal best
        if next(position) < failure.index:
            return
        call = _call(group, case)
        if (key := _key(call)) not in tried and len(tried) <= _SHRINK_EXPORTS:
            (tried[key],) = checker.check({failure.index: lambda: call}, [failure.target])
        result = tried.get(key)
        if result and (result.verdict, result.kind, result.known) == (failure.verdict, failure.kind, None):
            best = call, result  # Hypothesis ends by running the simplest one again
            raise _Found

    blob = None
    try:
        _search(pattern, group.count, seed, test)()
    except _Found as found:
        noted = re.search(
            r"reproduce_failure\('[^']*', b'([^']*)'\)", "".join(getattr(found, "__notes__", ()))
        )
        blob = noted and noted[1]
    return best[0], dataclasses.replace(ExaminedFailure(best[1]), blob=blob)


def _key(call: OpCall) -> str:
    digest = hashlib.sha256(str(call).encode())
    weights = list(call.function.state_dict().values()) if isinstance(call.function, torch.nn.Module) else []
    for tensor in call.tensors() + weights:
        digest.update(to_numpy(tensor).tobytes())
    captured = [cell.cell_contents for cell in getattr(call.function, "__closure__", None) or ()]
    digest.update(repr([value for value in captured if not callable(value)]).encode())
    return digest.hexdigest()
