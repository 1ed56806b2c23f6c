"""Recognizes a file that holds the model and more: pre-processing before it, or post-processing after it.

The idea: if the file has an output of the model right and then goes on computing, no layer is wrong, and
neither is one if it changes an input before any layer reads it. All the rows that show this become one cause,
which names the added ops. It is still a fault, as nothing has checked those ops.

The invariant: only the wording and the place of causes change. Each of them stays, as the cause or a twin, so
the same outputs are reached. Nodes that belong to one of the model's own modules are left to that module.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphcheck.align.blame import counterparts
from graphcheck.align.blame.cause import Cause
from graphcheck.align.blame.span_steps import is_claimed_earlier
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value, descendants
from graphcheck.results import WRAP_THE_MODEL
from graphcheck.tensors import boxes
from graphcheck.tensors.trace import Op

# Ops that turn a model's scores into an answer, the most telling first. No converter adds one by a slip.
_SUPPRESSION = re.compile(r"(?i)non_?max|nms")
_ANSWERING = (_SUPPRESSION, re.compile(r"(?i)top_?k|arg_?(max|min)"), re.compile(r"(?i)softmax|sigmoid"))
_CHANGES_A_TYPE = re.compile(r"(?i)^(cast|convert)$|to_copy")
_JOINS = ("cat", "concat", "stack")
_MOST_OPS_NAMED = 3

_AFTER = "it goes on from the model's {name} with {ops}"
_AFTER_PARTS = "it goes on from the parts of the model's {name} with {ops}"
_BEFORE = "it changes '{name}' with {ops} before the first layer"
_BOX_FORM = "for that it keeps its boxes in another form"


class _Addition(NamedTuple):
    """What a candidate computes before or after the model."""

    cause: Cause  # that of the row which shows it
    tensors: list[int]  # the results of the added ops
    wording: str
    name: str  # of the model's input or output
    is_a_stage: bool  # plainly no part of a layer; otherwise the nearest layer stays a suspect


def recognized(causes: Sequence[Cause]) -> tuple[Cause, ...]:
    """Return the causes of a file that was made elsewhere, with one for all that it adds to the model."""
    additions: list[_Addition] = []
    for cause in causes:
        additions += filter(None, map(_addition_shown_by, cause.occurrences))
    stages = [addition for addition in additions if addition.is_a_stage]
    slips = {addition.cause: addition for addition in additions if not addition.is_a_stage}

    others = []
    for cause in causes:
        others.append(cause.but(detail=_detail([slips[cause]])) if cause in slips else cause)
    if not stages:
        return tuple(others)

    absorbed = [addition.cause for addition in stages]
    absorbed += [cause for cause in causes if cause not in absorbed and _is_a_dropped_join(cause)]
    detail = _detail(stages)
    if any(_SUPPRESSION.search(op) for addition in stages for op in _ops(addition)):
        in_another_form = [cause for cause in causes if cause not in absorbed and _only_changes_boxes(cause)]
        if in_another_form:
            absorbed += in_another_form
            detail += f"; {_BOX_FORM}"

    kept = [_without(worded, cause, absorbed) for cause, worded in zip(causes, others, strict=True)]
    joined = functools.reduce(Cause.with_twin, [_alone(cause) for cause in absorbed])
    joined = joined.but(modules=[""], op=None, source=None, code=None, worst=None)
    joined = joined.but(nodes=_nodes(stages), detail=detail, hint=WRAP_THE_MODEL)
    return tuple(sorted([*filter(None, kept), joined], key=lambda cause: cause.position))


def _alone(cause: Cause) -> Cause:
    """Return a cause without the twins that have rows of their own. The others only mark what it spoils."""
    return replace(cause, twins=tuple(twin for twin in cause.twins if twin.row is None))


def _without(worded: Cause, cause: Cause, absorbed: list[Cause]) -> Cause | None:
    """Return what is left of a cause, in its new wording, once the `absorbed` occurrences are gone."""
    twins = [twin for twin in cause.twins if twin not in absorbed]
    if cause not in absorbed:
        return replace(worded, twins=tuple(twins))
    with_rows = [twin for twin in twins if twin.row is not None]
    return functools.reduce(Cause.with_twin, with_rows) if with_rows else None


def _addition_shown_by(cause: Cause) -> _Addition | None:
    """Return what the candidate adds to the model, if that is why a cause's row fails."""
    shadow, value = cause.shadow, cause.value
    if shadow is None or value is None or cause.row is None or cause.partner is None:
        return None
    has_another_reason = cause.meant or cause.training or cause.supplied or cause.maybe_supplied
    if has_another_reason or cause.row.verdict.passed or not shadow.catalog.has_graph:
        return None

    if cause.row.value in shadow.outputs:
        value = cause.row.value
        tensors, wording = _added_after(shadow, value)
    elif value in shadow.tape.inputs and value in shadow.rows:
        tensors, wording = _computed_in_span(shadow, cause.partner.index), _BEFORE
    else:
        return None
    if not tensors:
        return None

    noted = _noted_modules(shadow, tensors)
    if any(_is_of_the_model(shadow, module) for module in noted):
        return None
    if _answering(shadow, tensors):
        return _Addition(cause, tensors, wording, value.name, is_a_stage=True)
    if wording == _AFTER_PARTS or _may_have_branched(shadow) or _ends_idly(shadow, value):
        return None
    # One op, or some that keep the shape and that no exporter placed, may be a fault of the nearest layer.
    is_resized = cause.finding.kind == "shape"
    is_a_stage = is_resized or (bool(noted) and len(tensors) > 1)
    return _Addition(cause, tensors, wording, value.name, is_a_stage)


def _added_after(shadow: Shadow, output: Value) -> tuple[list[int], str]:
    """Return what the candidate computes from an output of the model or from its parts, and the wording."""
    catalog = shadow.catalog
    if not _only_joins(shadow, output):
        return [], _AFTER

    # A detector's file may make several outputs of one, of which only one was paired.
    unpaired = [index for index in _output_tensors(shadow) if not catalog.claimed(index)]
    ends = [shadow.outputs[output], *unpaired]
    computed = sorted({index for end in ends for index in _computed_in_span(shadow, end)})
    right = _tensor_with_values_of(shadow, output)
    if right is None:  # an optimizer drops a join that is split again
        return computed, _AFTER_PARTS
    return [index for index in computed if index > right], _AFTER


def _only_joins(shadow: Shadow, value: Value) -> bool:
    """Say whether a value's span does no more than rearrange and join what has been compared."""
    return all(step.moves or step.name in _JOINS for step in shadow.span(value) if step.outputs[0].dynamic)


def _is_a_dropped_join(cause: Cause) -> bool:
    """Say whether a cause is the model's last join, for which the candidate has nothing of its shape."""
    if cause.shadow is None or cause.value is None or cause.meant or cause.finding.kind != "shape":
        return False
    is_last = all(later.step and later.step.moves for later in descendants(cause.value))
    return is_last and _only_joins(cause.shadow, cause.value)


def _output_tensors(shadow: Shadow) -> list[int]:
    position = shadow.catalog.position
    return [position[name] for name in shadow.catalog.trace.outputs if name in position]


def _tensor_with_values_of(shadow: Shadow, output: Value) -> int | None:
    """Return the tensor, on the way to the candidate's output, that agrees with the model's."""
    catalog = shadow.catalog
    tensor = Replay({value: read for value, read in shadow.given.items() if value is not output}).get(output)
    if tensor is None:
        return None
    array = sampling.plain(tensor)
    inside, starts = catalog.span(shadow.outputs[output])
    for index in sorted([*starts, *inside]):
        is_comparable = catalog.from_inputs[index] and catalog.fits(index, array.shape)
        if is_comparable and shadow.judge(output, array, Partner(index, array.shape)).passed:
            return index
    return None


def _computed_in_span(shadow: Shadow, end: int) -> list[int]:
    """Return the tensors of a span that are more than another form, type or precision of their operand."""
    catalog = shadow.catalog
    computed = []
    for index in catalog.span(end).inside:
        item = catalog.items[index]
        is_a_form = item.kind & (Op.REARRANGES | Op.QUANTIZES | Op.DEQUANTIZES | Op.SUPPLIED | Op.DRAWS)
        if item.node and catalog.from_inputs[index] and not is_a_form and not _CHANGES_A_TYPE.search(item.op):
            computed.append(index)
    return computed


def _noted_modules(shadow: Shadow, tensors: list[int]) -> set[str]:
    """Return the modules in which the nodes of some tensors were made, as far as that is known."""
    noted = [counterparts.module_of_node(shadow, node) for node in shadow.catalog.nodes(tensors)]
    return {module for module in noted if module is not None}


def _is_of_the_model(shadow: Shadow, noted: str) -> bool:
    """Say whether a noted path is a submodule's. A wrapper's own name may stand before it."""
    return any(module and f".{noted}".endswith(f".{module}") for module in shadow.tape.first_paths())


def _may_have_branched(shadow: Shadow) -> bool:
    """Say whether Python looked at the data, so that further nodes may be a frozen branch of the model."""
    looks = [step for step in shadow.tape.steps if not step.outputs]
    return any(value.dynamic for step in looks for value in step.inputs)


def _ends_idly(shadow: Shadow, value: Value) -> bool:
    """Say whether the model's last step changed nothing, so further nodes may be that step, gone wrong."""
    rows = [shadow.rows[operand] for operand in shadow.operands(value) if operand in shadow.rows]
    return any(is_claimed_earlier(shadow, row.value, row.partner) for row in rows)


def _answering(shadow: Shadow, tensors: Iterable[int]) -> list[int]:
    """Return those of some tensors whose ops turn scores into an answer, the most telling first."""
    items = shadow.catalog.items
    return [index for pattern in _ANSWERING for index in tensors if pattern.search(items[index].op)]


def _only_changes_boxes(cause: Cause) -> bool:
    """Say whether a cause is corners in place of centres and sizes, or the reverse, and nothing else."""
    arrays = None if cause.meant else cause.arrays()
    if arrays is None:
        return False
    expected, actual = arrays
    limit = cause.finding.limit
    return boxes.are_corners_of(actual, expected, limit) or boxes.are_corners_of(expected, actual, limit)


def _telling_first(addition: _Addition) -> list[int]:
    assert addition.cause.shadow
    return [*_answering(addition.cause.shadow, addition.tensors), *addition.tensors]


def _ops(addition: _Addition) -> list[str]:
    """Name the added ops, each once."""
    assert addition.cause.shadow
    items = addition.cause.shadow.catalog.items
    return list(dict.fromkeys(items[index].op for index in _telling_first(addition)))


def _nodes(additions: list[_Addition]) -> list[str]:
    """Name the added nodes, each once."""
    nodes = []
    for addition in additions:
        assert addition.cause.shadow
        nodes += [addition.cause.shadow.catalog.items[index].node for index in _telling_first(addition)]
    return list(dict.fromkeys(nodes))


def _detail(additions: list[_Addition]) -> str:
    """Say what is added before the model and what after it, by the first input or output that shows each."""
    clauses: dict[str, str] = {}
    for addition in additions:
        ops = _ops(addition)
        listed = ", ".join(ops[:_MOST_OPS_NAMED])
        if len(ops) > _MOST_OPS_NAMED:
            listed += " and more"
        clauses.setdefault(addition.wording, addition.wording.format(name=addition.name, ops=listed))

    shadow = additions[0].cause.shadow
    assert shadow
    trace = shadow.catalog.trace
    noun = trace.noun if trace.has_source else "file"
    return f"the {noun} computes more than the model: {'; '.join(clauses.values())}"
