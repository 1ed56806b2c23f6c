"""Makes one cause of each fault of an alignment.

The idea: one fault can fail many rows. A wrong module fails at each of its calls, a tied weight in each of
its readers, and a NaN in everything after it. So each failing row's cause gets *marks* that say where it
comes from, and causes with a mark in common are one. The faults that fail no row are added after that: wrong
stored weights, overflows that are clamped away, wrong scales, and small gains.

The invariant: a cause that is joined to an earlier one stays with it as a twin, so that it is still known
which outputs the fault reaches.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause, repeats, supplied
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.quantized import aftermath, chance, equalized, gains, overflow, retrial, rightly, scales
from graphcheck.align.search import weights
from graphcheck.reference.tape import Step, Value, descendants
from graphcheck.tensors.metrics import as_real


def causes_of(shadow: Shadow) -> tuple[Cause, ...]:
    """Return one cause for each fault, in execution order."""
    tolerance = shadow.tolerance
    is_on_grids = tolerance.declared.grid and not tolerance.fixed
    drifted = retrial.drifted_rows(shadow) if is_on_grids and not tolerance.uncalibrated else set()
    of_rows = _causes_of_failing_rows(shadow, [row for row in shadow.faults if row not in drifted])
    causes = repeats.once(_joined_by_origin(shadow, of_rows) + _wrong_stored_weights(shadow))

    can_overflow = tolerance.declared.largest < math.inf
    if can_overflow and not any(cause.finding.kind == "nonfinite" for cause in of_rows):
        causes += repeats.once(list(overflow.latent(shadow)))

    if is_on_grids:
        if tolerance.uncalibrated:  # a derived input may rightly leave the calibrated ranges
            causes = aftermath.without_off_range(shadow, causes, list(shadow.grids.values()))
        else:
            causes = scales.with_scales(shadow, causes)
        causes = chance.without_chance(shadow, causes)
        causes = _with_gains(shadow, causes)
    return tuple(sorted(causes, key=lambda cause: cause.position))


def _with_gains(shadow: Shadow, causes: list[Cause]) -> list[Cause]:
    """Return the causes with one more for each weight that is a few percent off, and has none yet."""
    blamed = {module for cause in causes for module in cause.finding.modules[:1]}
    new = [cause for cause in gains.wrong_gains(shadow) if cause.finding.modules[0] not in blamed]

    # The later grids were calibrated with that gain, and so on other values than the plain run has. Whether
    # they are sound can be told only once it is mended.
    after_a_gain: set[Value] = set()
    for cause in new:
        assert cause.value is not None
        after_a_gain |= descendants(cause.value)
    kept = [
        cause for cause in causes if cause.value not in after_a_gain or not rightly.is_only_rounded(cause)
    ]
    return kept + _joined_by_origin(shadow, new)


def _causes_of_failing_rows(shadow: Shadow, rows: list[Row]) -> list[Cause]:
    """Return a cause for each failing row, except for those that only read an earlier fault's NaN."""
    causes = []
    has_met_nonfinite = False
    for row in rows:
        if has_met_nonfinite and _reads_nonfinite(shadow, row):
            continue
        cause = supplied.attributed(blame.cause_of(shadow, row))
        causes.append(cause)
        if cause.finding.kind == "nonfinite":
            has_met_nonfinite = True
    return causes


def _reads_nonfinite(shadow: Shadow, row: Row) -> bool:
    """Say whether the candidate has NaN or infinity in an operand of a row's span."""
    for operand in shadow.operands(row.value):
        if operand in shadow.rows:
            actual = shadow.catalog.read(shadow.rows[operand].partner)
            if not np.isfinite(as_real(actual)).all():
                return True
    return False


def _joined_by_origin(shadow: Shadow, causes: list[Cause]) -> list[Cause]:
    """Return the causes of rows, each joined to the first one that has the same origin."""
    first_paths = shadow.tape.first_paths()
    kept: list[Cause] = []
    owners: dict[Hashable, int] = {}  # for each mark, the position in `kept` of the first cause that had it
    for cause in causes:
        assert cause.row is not None
        marks = _marks_of_origin(shadow, cause, cause.row, first_paths)
        related = [owners[mark] for mark in marks if mark in owners]
        related += _resizing_its_operands(kept, cause)
        if not cause.row.sure:
            # An output that nothing else explains is no news once an earlier break could not be mended.
            related += _sharing_a_module(kept, cause)

        if related:
            owner = min(related)
            kept[owner] = kept[owner].with_twin(cause)
        else:
            owner = len(kept)
            kept.append(cause)
        for mark in marks:
            owners.setdefault(mark, owner)
    return kept


def _marks_of_origin(shadow: Shadow, cause: Cause, row: Row, first_paths: dict[str, str]) -> set[Hashable]:
    """Return what a cause comes from: its line, its value, and its wrong operand or its weights."""
    finding = cause.finding
    module = first_paths.get(finding.modules[0], finding.modules[0])  # a shared module has several paths
    marks: set[Hashable] = {(module, finding.source, finding.op), cause.value}
    if row.operand:
        _, taken = row.operand
        marks.add(shadow.catalog.family[taken.index])
    elif row.sure:
        marks.update(_weights_that_may_be_tied(blame.busy_steps(shadow, row.value)))
    return marks


def _weights_that_may_be_tied(steps: list[Step]) -> list[Value]:
    """Return the embedding tables and the weight matrices of these steps."""
    tables_and_matrices = []
    for step in steps:
        if step.name == "embedding" and step.inputs[0].step is None:
            tables_and_matrices.append(step.inputs[0])
        matrix = weights.matrix_of(step)
        if matrix is not None:
            tables_and_matrices.append(matrix)
    return tables_and_matrices


def _resizing_its_operands(earlier: list[Cause], cause: Cause) -> list[int]:
    """Return the positions of the earlier wrong shapes that alone make a cause's shape seem wrong.

    The tape holds the sizes that Python worked out, such as the padding after a selection. On an operand of
    another shape they give a result that neither side has, while the candidate's is still the plain run's.
    """
    if cause.finding.kind != "shape" or cause.value is None or cause.partner is None:
        return []
    if cause.partner.shape != cause.value.shape:
        return []
    positions = []
    for position, other in enumerate(earlier):
        if other.finding.kind == "shape" and any(cause.value in descendants(each) for each in other.values):
            positions.append(position)
    return positions


def _sharing_a_module(earlier: list[Cause], cause: Cause) -> list[int]:
    """Return the positions of the earlier causes that name one of this cause's modules."""
    modules = set(cause.finding.modules)
    return [position for position, other in enumerate(earlier) if modules.intersection(other.finding.modules)]


def _wrong_stored_weights(shadow: Shadow) -> list[Cause]:
    """Return a cause for each weight in a few bits that differs by more than its rounding."""
    wrong = [weight for weight in shadow.weights if not weight.match.verdict.passed]
    if not wrong or shadow.tolerance.fixed:
        return []

    row_of_step: dict[Step, Row] = {}
    for row in shadow.rows.values():
        for step in shadow.span(row.value):
            row_of_step[step] = row

    causes = []
    for weight in wrong:
        if equalized.is_undone(shadow, weight, row_of_step.get(weight.step)):
            continue
        verdict = weight.match.verdict
        finding = blame.finding_at([weight.step], "value", verdict.error, verdict.limit, weight.match.detail)
        cause = Cause(finding, shadow, weight.step.outputs[0], row=row_of_step.get(weight.step))
        causes.append(cause.but(nodes=[weight.stored.node]))
    return causes
