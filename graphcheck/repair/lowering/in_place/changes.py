"""Lists the forms that the matrices got, and why."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

import onnx_ir as ir

from graphcheck.graph.names import module_of
from graphcheck.precision import INT8
from graphcheck.repair.lowering.changes import of_mended_faults
from graphcheck.repair.lowering.in_place.grids import AS_GIVEN, FLOAT, Form
from graphcheck.repair.lowering.in_place.matrices import Matrix
from graphcheck.repair.lowering.in_place.workpiece import Forms, Workpiece
from graphcheck.repair.lowering.int8 import outliers
from graphcheck.repair.lowering.int8.weights import WHY_PER_CHANNEL, WeightFormat, per_channel_call
from graphcheck.repair.lowering.recipes import as_python_list
from graphcheck.repair.workshop import Workshop
from graphcheck.report.wording import counted
from graphcheck.results import Change

_FUNCTION = "quantize_dynamic"  # no tool of onnxruntime's has the like of the forms with blocks
_COST_MOST = "their rounding adds the most error for the bytes that it saves"


def list_changes(shop: Workshop, workpiece: Workpiece, forms: Forms) -> list[Change]:
    """Return what was done to all matrices, then to some, and last the faults that left with the old ones."""
    has_code = any(matrix.first_form.rounds_operand for matrix in forms) and workpiece.is_whole
    changes = _of_rows([matrix for matrix, form in forms.items() if form != FLOAT], has_code=has_code)
    changes += _of_blocks([matrix for matrix, form in forms.items() if form.block])

    smoothed = [matrix for matrix, form in forms.items() if matrix.factors_in(form) is not None]
    if smoothed:
        step = outliers.step_for(_nodes_of(smoothed))
        changes.append(_change(smoothed, step.what, step.why))

    upgraded = collections.defaultdict(list)
    for matrix, form in forms.items():
        if form != matrix.first_form:
            upgraded[_upgrade_to(form, matrix)].append(matrix)
    for what, matrices in sorted(upgraded.items(), key=lambda pair: forms[pair[1][0]].bits):
        excluded = nodes_in_code({matrix: forms[matrix] for matrix in matrices})
        code = f"{_FUNCTION}(..., nodes_to_exclude={as_python_list(excluded)})" if has_code else None
        changes.append(_change(matrices, what.format(counted(len(matrices), "weight")), _COST_MOST, code))
    return changes + of_mended_faults(shop)


def _of_rows(matrices: Sequence[Matrix], *, has_code: bool) -> list[Change]:
    matrices = [
        matrix for matrix in matrices if not matrix.first_form.block and matrix.first_form != AS_GIVEN
    ]
    if not matrices:
        return []
    what = f"rounded {counted(len(matrices), 'weight')} again from the model's, with a scale for each channel"
    changes = [_change(matrices, what, WHY_PER_CHANNEL, per_channel_call(_FUNCTION) if has_code else None)]
    for step in matrices[0].format.steps(_FUNCTION, takes_activation_type=False):
        changes.append(_change(matrices, step.what, step.why, step.code if has_code else None))
    return changes


def _of_blocks(matrices: Sequence[Matrix]) -> list[Change]:
    if not matrices:
        return []
    what = (
        f"rounded {counted(len(matrices), 'weight')} again from the model's, with a search for each scale,"
        " and with each rounding error made up for by the weights beside it"
    )
    return [
        _change(matrices, what, "rounding each weight to its nearest value does not give the nearest result")
    ]


def _upgrade_to(form: Form, matrix: Matrix) -> str:
    """Return what a form gives some matrices beyond their first, with `{}` for their number."""
    first = matrix.first_form
    if form == FLOAT:
        return "left {} in float"
    if first == AS_GIVEN:
        return "gave {} a scale for each row, and left the small weights of its operator in float"
    if not form.block:
        return "kept {} in int8, and left their operands in float"
    if form.bits != first.bits:
        return f"gave {{}} {form.bits} bits"
    if form.block != first.block:
        return f"gave {{}} blocks of {form.block}, with a zero point each"
    return "gave {} a zero point for each block"


def _change(matrices: Sequence[Matrix], what: str, why: str, code: str | None = None) -> Change:
    modules = [module for matrix in matrices for module in _modules_of(matrix)]
    return Change(list(dict.fromkeys(modules)), _nodes_of(matrices), what, why, code)


def _nodes_of(matrices: Sequence[Matrix]) -> list[str]:
    return list(dict.fromkeys(use.node.name for matrix in matrices for use in matrix.uses))


def _modules_of(matrix: Matrix) -> list[str]:
    """Name a matrix's owners in the model, or else as far as the exporter noted them."""
    return matrix.original.modules or [module_of(ir.to_proto(use.node)) or use.name for use in matrix.uses]


def is_among(matrix: Matrix, nodes: Collection[str]) -> bool:
    """Say whether some nodes of an edited file include one of a matrix's. Each is named after its use."""
    return any(node.startswith((use.name, use.weight.name)) for use in matrix.uses for node in nodes)


def nodes_in_code(forms: Forms) -> list[str]:
    """Return the nodes that the user's script is to leave in float, as it has no form between."""
    upgraded = [matrix for matrix, form in forms.items() if form != matrix.first_form]
    return list(dict.fromkeys(use.name for matrix in upgraded for use in matrix.uses))


def format_of(matrices: Sequence[Matrix]) -> WeightFormat:
    """Return the format that the user's script has with the lines of those changes."""
    products = [matrix for matrix in matrices if matrix.first_form.rounds_operand]
    weights = products[0].format
    has_seven_bits = all(matrix.first_form.bits < INT8.bits for matrix in products)
    return WeightFormat(weights.quant_type, weights.is_made_unsigned, has_seven_bits)
