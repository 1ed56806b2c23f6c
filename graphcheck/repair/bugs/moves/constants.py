"""Gives the constants of a faulty span the values that the model has for them.

Names do not say which of the graph's constants stands for which of the model's. So those that both sides
have are put aside, and each that only the graph has gets the nearest of those that only the model has.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from graphcheck.graph.file import Graph
from graphcheck.precision import FP32
from graphcheck.reference import sampling
from graphcheck.reference.calls import RecordedCall, map_leaves
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value
from graphcheck.repair.bugs.fault import Fault
from graphcheck.repair.bugs.moves.move import Edited, Move
from graphcheck.repair.surgery import Editor
from graphcheck.tensors.metrics import difference, is_exact

_EQUAL = 4 * FP32.epsilon  # an exporter folds constants with other roundings than torch's
_MOST_CHOICES = 2  # a square matrix that is wrong all over does not show which way round it goes


def moves(fault: Fault) -> Iterator[Move]:
    """Yield a move with the likeliest values for each wrong constant, and one with the next likeliest."""
    target = fault.nearest_target
    if target is None:
        return
    nodes = fault.span_nodes(target)
    in_graph = _float_constants_of_nodes(fault.graph, nodes)
    in_model = _constants_of_steps(fault.span_to(target).steps)
    choices = _replacements(in_graph, in_model) or _transposed_squares(in_graph)

    node_names = [node.name for node in nodes]
    longest = max((len(arrays) for arrays in choices.values()), default=0)
    for rank in range(min(_MOST_CHOICES, longest)):
        chosen = {name: arrays[min(rank, len(arrays) - 1)] for name, arrays in choices.items()}
        what = f"put the model's own values back in {', '.join(chosen)}"
        if rank > 0:
            what += ", taking the next likeliest"
        yield Move("constants", what, functools.partial(_put_back, chosen, node_names))


def _float_constants_of_nodes(graph: Graph, nodes: Sequence[onnx.NodeProto]) -> dict[str, np.ndarray]:
    """Return the constants that these nodes read, by name, but for integers and truth values."""
    constants = {}
    for node in nodes:
        for name in node.input:
            array = graph.constant(name) if name else None
            if array is not None and not is_exact(array.dtype):
                constants[name] = array
    return constants


def _constants_of_steps(steps: Sequence[Step]) -> list[np.ndarray]:
    """Return the fixed tensors, and then the Python numbers, that these steps combine with what varies."""
    dynamic_steps = [step for step in steps if step.outputs and step.outputs[0].dynamic]
    fixed_values: list[Value] = []
    for step in dynamic_steps:
        fixed_values += [value for value in step.inputs if not (value.dynamic or value.opaque)]
    tensors = Replay().get_all(list(dict.fromkeys(fixed_values)))
    constants = [sampling.plain(tensor) for tensor in tensors if tensor is not None]

    arguments: list[object] = []
    for step in dynamic_steps:
        if isinstance(step.call, RecordedCall) and not step.moves:
            map_leaves(arguments.append, (step.call.args, step.call.kwargs))
    for argument in arguments:
        if type(argument) in (int, float):  # `isinstance` would take a bool for an int
            constants.append(np.asarray(argument))
    return constants


def _replacements(
    in_graph: Mapping[str, np.ndarray], in_model: Sequence[np.ndarray]
) -> dict[str, list[np.ndarray]]:
    """Return for each constant that only the graph has those that only the model has, the nearest first."""
    only_in_model = []
    for right in in_model:
        if not any(_are_equal(right, stored) for stored in in_graph.values()):
            only_in_model.append(right)

    replacements = {}
    for name, stored in in_graph.items():
        if any(_are_equal(right, stored) for right in in_model):
            continue
        forms: list[np.ndarray] = []
        for right in only_in_model:
            forms += _forms_like(right, stored)
        if forms:
            replacements[name] = _nearest_first(_distinct(forms), stored)
    return replacements


def _transposed_squares(in_graph: Mapping[str, np.ndarray]) -> dict[str, list[np.ndarray]]:
    """Return each square matrix the other way round, since it counts as equal to the model's either way."""
    transposed = {}
    for name, stored in in_graph.items():
        is_square = stored.ndim == 2 and stored.shape[0] == stored.shape[1]
        if is_square and stored.size > 1:
            transposed[name] = [np.ascontiguousarray(stored.T)]
    return transposed


def _forms_like(right: np.ndarray, stored: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a constant of the model in the shape and dtype of one of the graph, in each way that fits."""
    forms = [right]
    if right.ndim == 2:  # exporters store the weight of a linear layer transposed
        forms.append(right.T)
    for form in forms:
        if np.squeeze(form).shape == np.squeeze(stored).shape:
            yield np.ascontiguousarray(form).reshape(stored.shape).astype(stored.dtype)


def _distinct(forms: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return each form once. A single row or a symmetric matrix is the same either way round."""
    distinct: list[np.ndarray] = []
    for form in forms:
        if not any(np.array_equal(form, earlier) for earlier in distinct):
            distinct.append(form)
    return distinct


def _nearest_first(forms: Sequence[np.ndarray], stored: np.ndarray) -> list[np.ndarray]:
    return sorted(forms, key=lambda form: difference(form, stored).error)


def _are_equal(right: np.ndarray, stored: np.ndarray) -> bool:
    """Say whether the graph's constant is the model's, in any form and but for rounding."""
    return any(difference(form, stored).error <= _EQUAL for form in _forms_like(right, stored))


def _put_back(arrays: Mapping[str, np.ndarray], span_nodes: Sequence[str], model: ir.Model) -> Edited:
    """Return the graph in which the span's nodes, and no others, get these values for their constants."""
    editor = Editor(model)
    changed = []
    for name, array in arrays.items():
        old = editor[name]
        uses_in_span = [use for use in old.uses() if use.node.name in span_nodes]
        changed += [str(use.node.name) for use in uses_in_span]
        if old.is_initializer() and len(uses_in_span) == len(old.uses()):
            old.const_value = ir.tensor(array, name=name)
            continue
        new = editor.constant(array, name)  # exporters share equal constants among unrelated nodes
        for node, position in uses_in_span:
            node.replace_input_with(position, new)
    return Edited(model, list(dict.fromkeys(changed)))
