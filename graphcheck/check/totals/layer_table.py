"""The report's table of layers: one call of each file, with each finding's own row in its place."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from graphcheck.align.blame import Cause, picture_of
from graphcheck.align.report_rows import layer_of
from graphcheck.check.call.examination import Examination
from graphcheck.results import Finding, Layer, Picture


@dataclass(frozen=True, eq=False)
class _Placed:
    """A row, and where it goes: by its file, and then in execution order."""

    place: tuple[int, int]
    layer: Layer


def table(
    shown: list[Examination], causes: Sequence[Cause], *, pictures: bool, provider: str | None
) -> tuple[list[Layer], list[Finding]]:
    """Return the layers, and the findings, each of which points to its row.

    A finding's row is from the call that shows it. `provider` is for the rows that name none.
    """
    file_numbers = {seen.case.file: number for number, seen in enumerate(shown)}
    of_findings = []
    for cause in causes:
        position = cause.row.value.index if cause.row else cause.position
        place = file_numbers.get(cause.finding.file, 0), position
        of_findings.append(_Placed(place, _row_of(cause, pictures=pictures)))

    rows = list(of_findings)
    taken = {(row.place, row.layer.value) for row in of_findings}
    for seen in shown:
        for row in _rows_of(seen, file_numbers[seen.case.file], pictures=pictures):
            if (row.place, row.layer.value) not in taken:
                rows.append(row)
    rows.sort(key=lambda row: row.place)

    findings = []
    for cause, row in zip(causes, of_findings, strict=True):
        findings.append(dataclasses.replace(cause.finding, layer=rows.index(row)))
    return [_completed(row.layer, provider) for row in rows], findings


def _rows_of(seen: Examination, file_number: int, *, pictures: bool) -> list[_Placed]:
    if seen.alignment is None:
        return []
    rows = []
    for row in seen.alignment.rows:
        layer = layer_of(seen.alignment.shadow, row, pictures=pictures)
        layer = dataclasses.replace(layer, sample=seen.case.index, step=seen.case.step, file=seen.case.file)
        rows.append(_Placed((file_number, row.value.index), layer))
    return rows


def _completed(layer: Layer, provider: str | None) -> Layer:
    # The inherited error is estimated from a few elements, which may miss those that make the own one.
    inherited = None if layer.inherited is None else max(layer.inherited, layer.error)
    return dataclasses.replace(layer, inherited=inherited, provider=layer.provider or provider)


def _row_of(cause: Cause, *, pictures: bool) -> Layer:
    """Return the row that shows a finding; one is made up for a finding that lies in no aligned pair."""
    finding = cause.finding
    if cause.shadow and cause.row:
        layer = layer_of(cause.shadow, cause.row, pictures=pictures)
    else:
        name = finding.nodes[0] if finding.nodes else finding.kind
        layer = Layer([], name, finding.error, finding.limit, op=finding.op, source=finding.source)

    if cause.row and cause.row.operand:
        layer = dataclasses.replace(
            layer,
            op=finding.op or layer.op,
            source=finding.source or layer.source,
            picture=_picture_of_operand(cause) if pictures else None,
        )
    if cause.value:  # a row of an output's budget keeps its own error, which is within its limit
        layer = dataclasses.replace(layer, error=finding.error, limit=finding.limit)

    # The other layers that a metric's finding names have rows of their own.
    named = finding.modules[:1] if finding.kind == "budget" else finding.modules
    return dataclasses.replace(
        layer,
        modules=list(dict.fromkeys([*named, *layer.modules])),
        nodes=layer.nodes or finding.nodes,
        sample=finding.sample,
        probe=finding.probe,
        step=finding.step,
        file=finding.file,
    )


def _picture_of_operand(cause: Cause) -> Picture | None:
    """Return the picture of a wrong operand, which the finding's error and hint are about."""
    arrays = cause.arrays()
    if cause.value is None or arrays is None or arrays[0].shape != arrays[1].shape:
        return None
    picture = picture_of(cause.value, *arrays)
    return picture and dataclasses.replace(picture, of_operand=True)
