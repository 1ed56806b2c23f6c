"""One tape against one trace: its layers, its coverage, and one cause for each fault."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause, repeats, supplied, wholesale
from graphcheck.align.match.shadow import Row, Shadow
from graphcheck.align.quantized import overflow, scales
from graphcheck.align.search import resync, steering, weights
from graphcheck.precision import Tolerance
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay, own_value
from graphcheck.reference.tape import Step, Tape, Value
from graphcheck.results import Coverage, Excuse, Gap, Layer
from graphcheck.tensors.convert import dtype_name
from graphcheck.tensors.metrics import as_real, is_exact
from graphcheck.tensors.trace import Op, Trace
from graphcheck.verdict.excuses import NEAR_TIE

_FUSED = Op.PRODUCT | Op.CACHES | Op.NORM


@dataclass(frozen=True)
class Alignment:
    """The result of a shadow run."""

    shadow: Shadow
    causes: tuple[Cause, ...]
    gaps: tuple[Gap, ...] = ()

    @property
    def coverage(self) -> Coverage:
        shadow = self.shadow
        results = (value for step in shadow.steps if not (step.moves or step.inner) for value in step.outputs)
        fused = {value for row in shadow.rows.values() for value in _inside_one_node(shadow, row)}
        counted = [
            value for value in results if value.dynamic and value in shadow.live and value not in fused
        ]
        return Coverage(sum(value in shadow.rows for value in counted), len(counted))

    @property
    def rows(self) -> list[Row]:
        """The aligned tensors that are worth showing, in execution order."""
        rows = sorted(self.shadow.rows.values(), key=lambda row: row.value.index)
        return [r for r in rows if r.value.step and (not r.verdict.passed or _working(self.shadow, r.value))]


def layer_of(shadow: Shadow, row: Row, *, pictures: bool) -> Layer:
    """Describe a row for the report."""
    value, catalog = row.value, shadow.catalog
    steps = blame.busy_steps(shadow, value)
    item, actual = catalog.items[row.partner.index], catalog.read(row.partner)
    inherited = drawn = None
    if (
        value.glimpse is not None
        and actual.size == value.size * (1 + value.dtype.is_complex)
        and not value.random
    ):
        inherited = float(sampling.distances(sampling.glimpse(actual)[None], value.glimpse)[0])
        inherited = math.inf if sampling.lost_to_nan(value.glimpse, actual) else inherited
    if (
        pictures
        and (expected := own_value(shadow.given, value)) is not None
        and expected.shape == actual.shape
    ):
        drawn = blame.picture_of(value, expected, actual)
    op, source = (steps[-1].op, steps[-1].site.source) if steps else (None, None)
    modules, verdict = blame.modules_of(_working(shadow, value) or steps), row.verdict
    layer = Layer(
        modules, item.name, verdict.error, verdict.limit, inherited, op, source, blame.known_shape(value)
    )
    nodes = blame.nodes_of(shadow, row.partner)
    excuse = Excuse(NEAR_TIE, verdict.flipped, None) if verdict.flipped else None
    return dataclasses.replace(
        layer, dtype=dtype_name(item.dtype), provider=item.provider, picture=drawn, nodes=nodes, excuse=excuse
    )


def align(
    tape: Tape,
    trace: Trace,
    tolerance: Tolerance,
    outputs: Mapping[int, str],
    *,
    lossy: bool = False,
    foreign: bool = False,
    meant: resync.Meant | None = None,
) -> Alignment:
    """Run the shadow run. `outputs` pairs the tape's outputs; `wholesale` explains `lossy` and `foreign`.

    Faults that are `meant` do not count towards the most that are looked for.
    """
    shadow = Shadow(
        tape, trace, tolerance, {tape.outputs[position]: name for position, name in outputs.items()}
    )
    resync.align(shadow, patient=False, meant=meant)
    if found := wholesale.explained(shadow, lossy=lossy, foreign=foreign):
        relaxed, cause = found
        return Alignment(relaxed, (cause, *(() if relaxed is shadow else _causes(relaxed))))
    if followed := steering.follow(shadow, meant):
        return _past_sizes(followed)
    if not (shadow.searched or resync.align(shadow, meant=meant)):
        return Alignment(shadow, _causes(shadow), (resync.STOPPED,))
    return Alignment(shadow, _causes(shadow), _unreplayed(shadow))


def _unreplayed(shadow: Shadow) -> tuple[Gap, ...]:
    """Return a gap for each step that refused the candidate's values. After a fault, a step may well."""
    refused = {} if shadow.faults else shadow.unreplayed
    return tuple(
        Gap(f"{step.op} in {step.site.module or 'the model'}", f"on the candidate's values it raised {why}")
        for step, why in refused.items()
    )


def _past_sizes(followed: steering.Followed) -> Alignment:
    """Return the alignment in which a fault that changed a size is the cause of all that the size spoiled."""
    causes = []
    for cause in _causes(followed.shadow):
        if followed.deciding.intersection(cause.values):
            twins = [Cause(cause.finding, followed.shadow, value) for value in followed.spoiled]
            cause = functools.reduce(Cause.with_twin, twins, cause)
        causes.append(cause)
    return Alignment(followed.shadow, tuple(causes), (*followed.gaps, *_unreplayed(followed.shadow)))


def adopted_outputs(tape: Tape, trace: Trace, tolerance: Tolerance) -> list[np.ndarray]:
    """Return the reference's outputs with every fault adopted, which are then the candidate's own."""
    shadow = Shadow(tape, trace, tolerance, {})
    resync.align(shadow, patient=False)
    tensors = Replay(shadow.given).get_all(tape.outputs)
    return [own if t is None else sampling.plain(t) for own, t in zip(tape.results, tensors, strict=True)]


def _inside_one_node(shadow: Shadow, row: Row) -> list[Value]:
    """What one module computes on the way to a fused norm or attention has no tensor to be paired with."""
    catalog, last = shadow.catalog, row.value.step
    if last is None or not catalog.items[catalog.family[row.partner.index]].kind & _FUSED:
        return []
    items = (catalog.items[index] for index in catalog.span(row.partner.index)[0])
    busy = [item for item in items if not (is_exact(item.dtype) or item.kind & (Op.REARRANGES | Op.CONSTANT))]
    nodes = {item.node for item in busy if item.node}  # an input, such as an empty cache, has none
    steps = shadow.span(row.value) if len(nodes) == 1 else []
    own = (value for step in steps if step.site.module == last.site.module for value in step.outputs)
    return [value for value in own if value not in shadow.rows]


def _working(shadow: Shadow, value: Value) -> list[Step]:
    """A constant that needs no weight, such as a mask, is part of no layer."""
    return [s for s in shadow.span(value) if not s.moves and (s.outputs[0].dynamic or weights.leaves_of(s))]


def _causes(shadow: Shadow) -> tuple[Cause, ...]:
    """One cause for each fault: not one for each call of a module, nor for what a NaN does downstream."""
    causes: list[Cause] = []
    seen: dict[object, int] = {}  # each mark's cause
    spoiled = False
    first_paths = shadow.tape.first_paths()
    for row in shadow.faults:
        if spoiled and _reads_nonfinite(shadow, row):
            continue
        cause = supplied.attributed(blame.cause_of(shadow, row))
        finding = cause.finding
        spoiled = spoiled or finding.kind == "nonfinite"
        module = first_paths.get(finding.modules[0], finding.modules[0])
        marks: set[object] = {(module, finding.source, finding.op), cause.value}
        if row.operand:
            marks.add(shadow.catalog.family[row.operand[1].index])
        elif row.sure:  # tied weights
            steps = blame.busy_steps(shadow, row.value)
            tables = [s.inputs[0] for s in steps if s.name == "embedding" and s.inputs[0].step is None]
            marks.update(tables, filter(None, map(weights.matrix_of, steps)))
        # An output that nothing else explains is no news once an earlier break could not be mended.
        known = (
            i for i, c in enumerate(causes) if not row.sure and {*finding.modules} & {*c.finding.modules}
        )
        twin = min((*known, *(seen[mark] for mark in marks if mark in seen)), default=len(causes))
        causes[twin : twin + 1] = [causes[twin].with_twin(cause) if twin < len(causes) else cause]
        seen = dict.fromkeys(marks, twin) | seen
    causes = [*causes, *_wrong_weights(shadow)]
    causes = repeats.once(causes)
    if shadow.tolerance.declared.largest < math.inf and not spoiled:
        causes += repeats.once([*overflow.latent(shadow)])
    if shadow.tolerance.declared.grid and not shadow.tolerance.fixed:
        causes = causes if shadow.tolerance.uncalibrated else scales.with_scales(shadow, causes)
        causes = scales.without_chance(shadow, causes)
    return tuple(sorted(causes, key=lambda cause: cause.position))


def _wrong_weights(shadow: Shadow) -> Iterator[Cause]:
    wrong = [
        weight for weight in shadow.weights if not (weight.match.verdict.passed or shadow.tolerance.fixed)
    ]
    rows = {step: row for row in shadow.rows.values() for step in shadow.span(row.value)} if wrong else {}
    for weight in wrong:
        verdict, row = weight.match.verdict, rows.get(weight.step)
        finding = blame.finding_at([weight.step], "value", verdict.error, verdict.limit, weight.match.detail)
        yield Cause(finding, shadow, weight.step.outputs[0], row=row).but(nodes=[weight.match.stored.node])


def _reads_nonfinite(shadow: Shadow, row: Row) -> bool:
    roots = [shadow.rows[v] for v in shadow.operands(row.value) if v in shadow.rows]
    return any(not np.isfinite(as_real(shadow.catalog.read(root.partner))).all() for root in roots)
