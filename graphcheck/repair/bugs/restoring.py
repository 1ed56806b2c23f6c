"""Moves that export nothing: constants, connections and names are put back as the reference has them."""

from __future__ import annotations

import fractions
import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from graphcheck.interface import assignments
from graphcheck.precision import FP32
from graphcheck.reference import sampling
from graphcheck.reference.calls import RecordedCall, map_leaves
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step
from graphcheck.repair.bugs.faults import Edited, Fault, Move
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.tensors.metrics import difference, is_exact

_EQUAL = 4 * FP32.epsilon  # an exporter folds constants with other roundings than torch's
_LARGEST_DENOMINATOR = 1024  # a factor that a translation drops is a ratio of counts, such as a window's size


def constants(fault: Fault) -> Iterator[Move]:
    """Give each constant of the span that the reference lacks the values of one that the graph lacks."""
    for target in fault.targets[:1]:
        nodes = [*filter(None, map(fault.graph.node, fault.nodes(fault.shadow.rows[target].partner)))]
        theirs = {name: fault.graph.constant(name) for node in nodes for name in node.input if name}
        held = {
            name: array for name, array in theirs.items() if array is not None and not is_exact(array.dtype)
        }
        ours = _constants_of(fault.cut(target)[0])
        lacking = [own for own in ours if not any(_are_equal(own, array) for array in held.values())]
        choices = {
            name: sorted((f for own in lacking for f in _forms(own, array)), key=lambda f: _gap(f, array))
            for name, array in held.items()
            if not any(_are_equal(own, array) for own in ours)
        }
        choices = {name: forms for name, forms in choices.items() if forms}
        turned = {
            name: [np.ascontiguousarray(a.T)]
            for name, a in held.items()
            if a.size > 1 and a.shape == a.shape[:1] * 2
        }
        choices = choices or turned
        # A square matrix that is wrong all over does not show which way round it goes.
        for rank in range(min(2, max(map(len, choices.values()), default=0))):
            arrays = {name: forms[min(rank, len(forms) - 1)] for name, forms in choices.items()}
            apply = functools.partial(_put_back, arrays, [node.name for node in nodes])
            yield Move("constants", f"put the model's own values back in {', '.join(arrays)}", apply)


def _constants_of(steps: list[Step]) -> list[np.ndarray]:
    busy = [step for step in steps if step.outputs and step.outputs[0].dynamic]
    values = [*{v: None for step in busy for v in step.inputs if not (v.dynamic or v.opaque)}]
    found = [sampling.plain(tensor) for tensor in Replay().get_all(values) if tensor is not None]
    leaves: list[object] = []
    for call in (step.call for step in busy if isinstance(step.call, RecordedCall) and not step.moves):
        map_leaves(leaves.append, (call.args, call.kwargs))
    return [*found, *(np.asarray(leaf) for leaf in leaves if type(leaf) in (int, float))]


def _forms(own: np.ndarray, like: np.ndarray) -> Iterator[np.ndarray]:
    for form in (own, own.T)[: 1 + (own.ndim == 2)]:
        if np.squeeze(form).shape == np.squeeze(like).shape:
            yield np.ascontiguousarray(form).reshape(like.shape).astype(like.dtype)


def _gap(one: np.ndarray, other: np.ndarray) -> float:
    return difference(one, other).error


def _are_equal(own: np.ndarray, theirs: np.ndarray) -> bool:
    return any(_gap(form, theirs) <= _EQUAL for form in _forms(own, theirs))


def _put_back(arrays: dict[str, np.ndarray], nodes: list[str], model: ir.Model) -> Edited:
    edit, changed = Editor(model), []
    for name, array in arrays.items():
        old = edit[name]
        own = [use for use in old.uses() if use.node.name in nodes]
        changed += [str(use.node.name) for use in own]
        if old.is_initializer() and len(own) == len(old.uses()):
            old.const_value = ir.tensor(array, name=name)
            continue
        new = edit.constant(array, name)  # exporters share equal constants among unrelated nodes
        for node, position in own:
            node.replace_input_with(position, new)
    return Edited(model, [*dict.fromkeys(changed)])


def connections(fault: Fault) -> Iterator[Move]:
    """Where a step gets another tensor than its operand, let it read the operand."""
    row, shadow = fault.cause.row, fault.shadow
    if row and row.operand and fault.cause.shadow is shadow and row.operand[0] in shadow.rows:
        right, wrong = (
            shadow.catalog.items[p.index] for p in (shadow.rows[row.operand[0]].partner, row.operand[1])
        )
        readers = fault.nodes(row.partner)

        def apply(model: ir.Model) -> Edited:
            edit = Editor(model)
            uses = [use for use in edit[wrong.name].uses() if use.node.name in readers]
            for node, position in uses:
                node.replace_input_with(position, edit[right.name])
            return Edited(model, [*filter(None, [wrong.node]), *(str(use.node.name) for use in uses)])

        if right.shape == wrong.shape:
            yield Move("connections", f"let {fault.place} read {right.name} in place of {wrong.name}", apply)


def factors(fault: Fault) -> Iterator[Move]:
    """Where every element is off by one simple ratio, multiply by it."""
    cause, arrays = fault.cause, fault.cause.arrays()
    if not (arrays and cause.partner and cause.shadow is fault.shadow) or arrays[0].shape != arrays[1].shape:
        return
    item = fault.shadow.catalog.items[cause.partner.index]
    expected, actual = (array.astype(np.float64).ravel() for array in arrays)
    with np.errstate(all="ignore"):
        gain = float(expected @ actual / (actual @ actual))
    if is_exact(item.dtype) or not np.isfinite(gain):
        return
    ratio = fractions.Fraction(gain).limit_denominator(_LARGEST_DENOMINATOR)

    def apply(model: ir.Model) -> Edited:
        edit = Editor(model)
        old = edit[item.name]
        readers, factor = tuple(old.uses()), edit.constant(np.asarray(float(ratio), item.dtype), "factor")
        edit.replace(old, edit.add("Mul", [old, factor], item.node), readers)
        return Edited(model, [item.node])

    if ratio != 1 and _gap(expected, actual * float(ratio)) <= cause.finding.limit:
        yield Move("factors", f"multiplied the result of {item.node} by {ratio}", apply)


def names(fault: Fault) -> Iterator[Move]:
    """Give inputs and outputs the names that their values have in the model."""
    seen = fault.seen
    owner = {
        path: name for name, path in assignments.by_name(seen.candidate.interface, seen.case.inputs).items()
    }
    inputs = {
        name: owner[path]
        for name, path in seen.candidate.feeding.paths.items()
        if owner.get(path, name) != name
    }
    outputs = {seen.pairs[p]: name for p, name in seen.pairing.misnamed.items() if p in seen.pairs}
    only_reordered = seen.pairing.reordered and not outputs
    if only_reordered:
        holders = [seen.pairs[position] for position in sorted(seen.pairs)]
        outputs = {
            a: b
            for a, b in zip(holders, sorted(holders, key=fault.graph.outputs.index), strict=True)
            if a != b
        }
    for role, renamed in (("input", inputs), ("output", outputs)):
        if renamed:
            what = f"exchanged the names of the {role}s {', '.join(renamed)}"
            apply = (
                _put_in_order if role == "output" and only_reordered else functools.partial(_renamed, role)
            )
            yield Move("names", what, functools.partial(apply, renamed))


def _put_in_order(renamed: dict[str, str], model: ir.Model) -> Edited:
    """No `output_names` does the like in the user's export, where the order of the results is wrong."""
    moved = ", ".join(f"{new} now holds what {old} held" for old, new in renamed.items())
    advice = f"The outputs are in the model's order: {moved}. Check any code that reads them by name."
    return Edited(_renamed("output", renamed, model).model, [], advice=advice)


def _renamed(role: str, renamed: dict[str, str], model: ir.Model) -> Edited:
    if renamed.keys() != set(renamed.values()):
        raise Unfit("no exchange of the file's own names gives each value its name")
    ports = model.graph.inputs if role == "input" else model.graph.outputs
    order = [value.name for value in ports]
    for value in ports:
        value.name = renamed.get(value.name, value.name)
    ordered = sorted(ports, key=lambda value: order.index(value.name))
    ports.clear()
    ports.extend(ordered)
    meant = [renamed.get(name, name) for name in order]
    return Edited(model, [], f"torch.onnx.export(..., {role}_names={meant!r})")
