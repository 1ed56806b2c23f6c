"""Gives a file the inputs that it has frozen, by exporting the whole model with them as tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call.examination import Examination
from graphcheck.errors import InputError
from graphcheck.loading import trees
from graphcheck.outputs.unrecorded import decides_by_values
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.tape import Step, span
from graphcheck.repair import surgery
from graphcheck.repair.bugs import scopes, ways
from graphcheck.repair.bugs.fault import Fault
from graphcheck.repair.bugs.moves.move import Edited, Move
from graphcheck.repair.bugs.ways import Way
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.repair.workshop import Workshop
from graphcheck.tensors.convert import to_numpy


def moves(fault: Fault, shop: Workshop, others: Sequence[Case]) -> Iterator[Move]:
    """Yield a move for each way to export that may keep the frozen inputs."""
    paths = fault.cause.frozen
    reference = shop.reference_of(fault.seen.case)
    fault = Fault(fault.cause, fault.sound or fault.seen)  # on a sample that the file takes
    inputs = dict(trees.named_inputs(reference.subject, fault.seen.case.sample))
    has_a_number = any(isinstance(inputs.get(path), int | float) for path in paths)
    can_be_traced = _can_be_traced(fault.seen.case, paths, reference)

    def move(way: Way, *, as_numbers: bool = False) -> Move:
        what = f"made {', '.join(paths)} an input of the file, and exported the whole model {way}"
        if as_numbers:
            what += ", through item()"
        apply = functools.partial(_export_with_inputs, fault, shop, others, way, as_numbers=as_numbers)
        return Move("inputs", what, apply)

    yield move(Way("dynamo"))
    if has_a_number:  # some code takes no tensor in a number's place, and torch.export can follow item()
        yield move(Way("dynamo"), as_numbers=True)
    if can_be_traced:
        yield move(Way("legacy"))
    yield move(Way("legacy", scripted=True))


def _can_be_traced(case: Case, paths: Sequence[str], reference: Reference) -> bool:
    """Say whether tracing would keep these inputs.

    It freezes again whatever Python reads of a tensor, and keeps one side of each branch.
    """
    try:
        tape = reference.run(scopes.with_tensors(reference, case.sample, paths), case.index).tape
    except InputError:  # the model takes no tensor there
        return False
    return not any(decides_by_values(step) or _hands_to_python(step, paths) for step in tape.steps)


def _hands_to_python(step: Step, paths: Sequence[str]) -> bool:
    """Say whether Python reads one of these inputs at a step, or something that is computed from one."""
    if step.outputs:
        return False
    _, roots = span(step.inputs, ())
    return any(value.name in paths for value in (*step.inputs, *roots))


def _export_with_inputs(
    fault: Fault, shop: Workshop, others: Sequence[Case], way: Way, model: ir.Model, *, as_numbers: bool
) -> Edited:
    """Return the graph with the frozen inputs added, and a new export in place of all its nodes."""
    editor = Editor(model)
    new_names = {path: editor.fresh_name(path) for path in fault.cause.frozen}
    scope = scopes.of_model(
        fault.seen, shop.reference_of(fault.seen.case), others, new_names, as_numbers=as_numbers
    )

    tensors = dict(fault.tensors)
    for path, name in new_names.items():
        position = scope.inputs.index(name)
        example = to_numpy(scope.example[position])
        tensors[name] = example
        shape = _declared_shape(path, example, scope.axes[position], fault.seen, others)
        model.graph.inputs.append(ir.val(name, surgery.dtype_of(example.dtype), shape))

    piece = ways.exported(scope, way, [], surgery.opset_of(model), shop)
    model, replaced = ways.spliced(
        model, piece, inputs=scope.inputs_by_port, outputs=scope.outputs, module=scope.module, tensors=tensors
    )
    for port in model.graph.inputs:
        if port.name in new_names.values() and not port.uses():
            raise Unfit(f"this export froze {port.name} too")
    surgery.free_sizes(model, scopes.output_shapes(fault.seen, others))

    if as_numbers:  # no setting of the user's own export does the like
        return Edited(model, replaced)
    tensors_in_words = "a tensor" if len(new_names) == 1 else "tensors"
    remark = f"# with {', '.join(new_names)} as {tensors_in_words} in args"
    return Edited(model, replaced, code=f"{remark}\n{way.code(scope.module, [])}")


def _declared_shape(
    path: str,
    example: np.ndarray,
    dynamic_axes: set[int],
    seen: Examination[OnnxCandidate],
    others: Sequence[Case],
) -> ir.Shape:
    """Return the shape of a new input: its example's, with a name for each size that varies."""
    sizes: list[int | str] = list(example.shape)
    for axis in dynamic_axes:
        sizes[axis] = _name_of_axis(path, axis, seen, others)
    return ir.Shape(sizes)


def _name_of_axis(path: str, axis: int, seen: Examination[OnnxCandidate], others: Sequence[Case]) -> str:
    """Return the file's own name for a size that this axis always has, or else a new one."""
    for port in seen.candidate.source.graph.inputs:
        port_path = seen.candidate.feeding.paths.get(port.name)
        if not port_path:
            continue
        for port_axis, size in enumerate(port.shape or ()):
            if not isinstance(size, str):
                continue
            if all(
                case.inputs[port_path].shape[port_axis] == case.inputs[path].shape[axis] for case in others
            ):
                return size
    return f"{path}_{axis}"
