"""Gives a file the inputs that it has frozen, by exporting the whole model with them as tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call.examination import Examination
from graphcheck.errors import InputError
from graphcheck.loading import trees
from graphcheck.outputs.unrecorded import decides_by_values
from graphcheck.reference.model import Case
from graphcheck.reference.tape import span
from graphcheck.repair import surgery
from graphcheck.repair.bugs import scopes, ways
from graphcheck.repair.bugs.faults import Edited, Fault, Move
from graphcheck.repair.bugs.ways import Way
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.repair.workshop import Workshop
from graphcheck.tensors.convert import to_numpy


def moves(
    fault: Fault, base: Examination[OnnxCandidate], shop: Workshop, others: Sequence[Case]
) -> Iterator[Move]:
    """Yield a move for each way to export. `base` is the same file on a sample that it takes."""
    paths = fault.cause.frozen
    leaves = dict(trees.named_inputs(shop.job.reference.subject, base.case.sample))
    has_number = any(isinstance(leaves.get(path), int | float) for path in paths)

    tried = [(Way("dynamo"), False)]
    if has_number:  # some code takes no tensor in a number's place, and torch.export can follow item()
        tried.append((Way("dynamo"), True))
    if _can_be_traced(base.case, paths, shop):
        tried.append((Way("legacy"), False))
    tried.append((Way("legacy", scripted=True), False))

    for way, as_numbers in tried:
        what = f"made {', '.join(paths)} an input of the file, and exported the whole model {way}"
        if as_numbers:
            what += ", through item()"
        apply = functools.partial(_with_inputs, Fault(fault.cause, base), shop, others, way, as_numbers)
        yield Move("inputs", what, apply)


def _can_be_traced(case: Case, paths: Sequence[str], shop: Workshop) -> bool:
    """Tracing would freeze again whatever Python reads of a tensor, and keep one side of each branch."""
    reference = shop.job.reference
    try:
        tape = reference.run(scopes.with_tensors(reference, case.sample, paths), case.index).tape
    except InputError:  # the model takes no tensor there
        return False
    for step in tape.steps:
        read = [] if step.outputs else step.inputs
        origins = [*read, *span(read, ())[1]]
        if decides_by_values(step) or any(value.name in paths for value in origins):
            return False
    return True


def _with_inputs(
    fault: Fault, shop: Workshop, others: Sequence[Case], way: Way, as_numbers: bool, model: ir.Model
) -> Edited:
    edit = Editor(model)
    added = {path: edit.fresh(path) for path in fault.cause.frozen}
    scope = scopes.of_model(fault.seen, shop.job.reference, others, added, as_numbers=as_numbers)

    types = dict(fault.tensors)
    for path, name in added.items():
        position = scope.inputs.index(name)
        types[name] = example = to_numpy(scope.example[position])
        sizes: list[int | str] = list(example.shape)
        for axis in scope.axes[position]:
            sizes[axis] = _name_of_axis(path, axis, fault.seen, others)
        model.graph.inputs.append(ir.val(name, surgery.dtype_of(example.dtype), ir.Shape(sizes)))

    piece = ways.exported(scope, way, [], surgery.opset_of(model), shop)
    inputs = {f"input{position}": name for position, name in enumerate(scope.inputs)}
    model, nodes = ways.spliced(model, piece, inputs, scope.outputs, scope.module, types)
    for port in model.graph.inputs:
        if port.name in added.values() and not port.uses():
            raise Unfit(f"this export froze {port.name} too")
    surgery.free_sizes(model, scopes.output_shapes(fault.seen, others))

    code = way.code(scope, [])
    if code:
        code = f"# with {', '.join(added)} as {'a tensor' if len(added) == 1 else 'tensors'} in args\n{code}"
    return Edited(model, nodes, None if as_numbers else code)


def _name_of_axis(path: str, axis: int, seen: Examination[OnnxCandidate], others: Sequence[Case]) -> str:
    """Return the file's own name for a size that this axis always has, or else a new one."""
    for port in seen.candidate.source.graph.inputs:
        fed = seen.candidate.feeding.paths.get(port.name)
        for number, size in enumerate(port.shape or ()):
            if not (fed and isinstance(size, str)):
                continue
            if all(case.inputs[fed].shape[number] == case.inputs[path].shape[axis] for case in others):
                return size
    return f"{path}_{axis}"
