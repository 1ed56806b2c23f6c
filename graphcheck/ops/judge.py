"""Gives a call its verdict, from the outputs that any runtime computed for its pack."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from graphcheck.errors import ProviderError
from graphcheck.ops import model
from graphcheck.ops.call import Observed
from graphcheck.ops.model import Result, Target
from graphcheck.ops.pack import Ready
from graphcheck.options import ONNXRUNTIME, Options
from graphcheck.precision import PrecisionPolicy
from graphcheck.results import Comparison, Output
from graphcheck.tensors.convert import to_numpy

_STRUCTURAL = ("shape", "dtype")

# Of one call on one target: all that is wrong with it, or else the one result that says how it ended.
Verdicts = list[Result]
Problem = dict[str, Any]  # the fields of a mismatch's `Result`


class Readable(Protocol):
    """A tensor that a runtime computed, with complex numbers as pairs."""

    def read(self) -> np.ndarray: ...


@dataclass(frozen=True)
class PackOutputs:
    """What a runtime made of a pack, in the order of the reference's outputs."""

    measured: Sequence[Output]
    first: Sequence[Readable]
    again: Callable[[], Sequence[Readable]]  # of a second run, which is made once
    precision: PrecisionPolicy  # that the user accepts


def result_of(member: Ready, target: Target, verdict: str, **facts: Any) -> Result:
    """Return a result that describes its call."""
    return Result(member.index, target, verdict, str(member.call), member.size, **facts)


def options_for(options: Options, member: Ready, target: Target) -> Options:
    """Return the options of `compare` for one call on one target."""
    own: dict[str, Any] = {key: getattr(member.call, key) for key in ("rtol", "atol")}
    given = {key: value for key, value in own.items() if value is not None}
    if options.runtime == ONNXRUNTIME:  # no other has several targets
        given |= {"ep": (target.provider,), "threads": target.threads}
    return dataclasses.replace(options, cache=False, **given)


def all_outputs(comparison: Comparison, members: Sequence[Ready]) -> list[Output]:
    """Return the measurements of a pack's outputs, or raise if one is missing."""
    count = sum(len(member.expected) for member in members)
    if len(comparison.outputs) != count:
        raise ProviderError(f"{len(comparison.outputs)} of {count} outputs were compared.")
    return comparison.outputs


def verdicts_of(member: Ready, target: Target, problems: Sequence[Problem]) -> Verdicts:
    """Return the verdicts of a call that was run and compared."""
    if problems:
        return [result_of(member, target, model.MISMATCH, **problem) for problem in problems]
    if member.random and member.call.rule is None:
        reason = "random: only its shape and dtype could be compared"
        return [result_of(member, target, model.SHAPE_ONLY, reason=reason)]
    return [result_of(member, target, model.PASS)]


def value_problems(member: Ready, pack_outputs: PackOutputs, span: slice) -> Iterator[Problem]:
    """Yield what is wrong with a call's outputs, which lie in a `span` of its pack's."""
    outputs = pack_outputs.measured[span]
    rule, names = member.call.rule, member.call.output_names
    ruled = [i for i in range(len(outputs)) if rule and (rule.outputs is None or i in rule.outputs)]
    for position, output in enumerate(outputs):
        open_values = position in ruled or member.random
        if not output.passed and (output.kind in _STRUCTURAL or not open_values):
            name = names[position] if position < len(names) else f"output {position}"
            yield {
                "kind": output.kind,
                "output": position,
                "error": output.error,
                "limit": output.limit,
                "reason": f"{name}: {_difference(output)}",
            }

    comparable = all(output.passed or output.kind not in _STRUCTURAL for output in outputs)
    if rule and ruled and comparable:
        broken = rule.violation(member.call, _observed(member, pack_outputs, span))
        if broken:
            yield {"kind": rule.kind, "reason": broken}


def _observed(member: Ready, outputs: PackOutputs, span: slice) -> Observed:
    expected = [to_numpy(tensor) for tensor in member.expected]

    def read(tensors: Sequence[Readable]) -> list[np.ndarray]:
        pairs = zip((tensor.read() for tensor in tensors[span]), expected, strict=True)
        return [x[..., 0] + 1j * x[..., 1] if like.dtype.kind == "c" else x for x, like in pairs]

    floats = [x.dtype for x in (*member.inputs, *member.expected) if x.is_floating_point() or x.is_complex()]
    epsilon = max(
        outputs.precision.epsilon if outputs.precision.lossy else 0.0,
        *(torch.finfo(dtype).eps for dtype in floats or [torch.float32]),
    )
    return Observed(expected, read(outputs.first), lambda: read(outputs.again()), epsilon)


def _difference(output: Output) -> str:
    if output.detail:
        return output.detail
    limit = "" if output.limit is None else f" against a limit of {output.limit:.1e}"
    return f"error {output.error:.1e}{limit}"
