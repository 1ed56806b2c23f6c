"""One tape against one store: its layers, its coverage, and one cause for each fault."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from graphcheck.align import blame, limits, overflow, quantized, resync, sampling, weights, wholesale
from graphcheck.align.blame import Cause
from graphcheck.align.limits import Tolerance
from graphcheck.align.replay import Replay, own_value
from graphcheck.align.shadow import QUANTIZED_OP, Row, Shadow
from graphcheck.align.tape import Tape, Value, descendants, span
from graphcheck.results import Coverage, Layer
from graphcheck.tensors.convert import dtype_name
from graphcheck.tensors.metrics import as_real, clipped_like, difference
from graphcheck.tensors.picture import picture
from graphcheck.tensors.store import Store


@dataclass
class Alignment:
    """The result of a shadow run."""

    shadow: Shadow
    causes: list[Cause]
    notices: list[str] = field(default_factory=list)

    @property
    def coverage(self) -> Coverage:
        shadow = self.shadow
        counted = [
            v
            for s in shadow.steps
            if not (s.moves or s.inner)
            for v in s.outputs
            if v.dynamic and v in shadow.live
        ]
        return Coverage(sum(value in shadow.rows for value in counted), len(counted))

    def layers(self, *, pictures: bool = False) -> list[Layer]:
        """Return a row for each aligned tensor, in execution order."""
        rows = sorted(self.shadow.rows.values(), key=lambda row: row.value.index)
        shown = [
            row for row in rows if row.value.step and (not row.verdict.passed or _computes(self.shadow, row))
        ]
        return [self._layer(row, pictures) for row in shown]

    def _layer(self, row: Row, pictures: bool) -> Layer:
        shadow, value = self.shadow, row.value
        steps = blame.busy_steps(shadow, value)
        item, actual = shadow.candidates.items[row.partner.index], shadow.candidates.read(row.partner)
        inherited = drawn = None
        if value.glimpse is not None and row.kind != "shape" and not value.random:
            theirs = sampling.glimpse(actual)
            if theirs.shape == value.glimpse.shape:
                inherited = float(sampling.distances(theirs[None], value.glimpse)[0])
        if (
            pictures
            and (expected := own_value(shadow.given, value)) is not None
            and expected.shape == actual.shape
        ):
            drawn = picture(expected, actual)
        # A constant that needs no weight, such as a mask, is part of no layer.
        named = [step for step in steps if step.outputs[0].dynamic or weights.leaves_of(step)] or steps
        return Layer(
            blame.modules_of(named),
            item.name,
            row.verdict.error,
            row.verdict.limit,
            inherited,
            steps[-1].op if steps else None,
            steps[-1].site.source if steps else None,
            value.shape,
            dtype_name(item.dtype),
            item.provider,
            drawn,
        )


def align(
    tape: Tape,
    store: Store,
    tolerance: Tolerance,
    outputs: Mapping[int, str],
    *,
    lossy: bool = False,
    foreign: bool = False,
) -> Alignment:
    """Run the shadow run. `outputs` pairs the tape's outputs.

    A `lossy` candidate is known to round more than float32, and a `foreign` one may have other weights.
    """
    pairs = {tape.outputs[position]: name for position, name in outputs.items()}
    shadow = Shadow(tape, store, tolerance, pairs)
    finished = resync.align(shadow, patient=False)
    total = len(wholesale.products(shadow.steps))
    widespread = shadow.faults and resync.sound_products(shadow) <= total / 4
    if widespread and (found := _wholesale(shadow, store, pairs, lossy, foreign)):
        return found
    if not finished:
        finished = resync.align(shadow)
    notices = [] if finished else [f"The search stopped after {resync.MAX_FAULTS} faults."]
    return Alignment(shadow, _causes(shadow), notices)


def _wholesale(
    shadow: Shadow, store: Store, pairs: dict[Value, str], lossy: bool, foreign: bool
) -> Alignment | None:
    tolerance, total = shadow.tolerance, len(wholesale.products(shadow.steps))
    has_int8 = any(QUANTIZED_OP.search(item.op) for item in store.tensors)
    checkpoint = wholesale.other_weights(shadow) if foreign else None
    best = shadow
    for lower in () if tolerance.fixed or checkpoint else ("fp16", "bf16", "int8")[: 2 + has_int8]:
        coarser = limits.coarsest(lower, tolerance.precision) != tolerance.precision
        if coarser and best.faults and len(shadow.faults) >= (1 if lossy else 3):
            relaxed = Shadow(shadow.tape, store, dataclasses.replace(tolerance, everywhere=lower), pairs)
            agrees = resync.align(relaxed, patient=False) and resync.sound_products(relaxed) >= 0.6 * total
            best = relaxed if agrees and len(relaxed.faults) < len(best.faults) else best
    if best is not shadow:
        return Alignment(best, [Cause(wholesale.precision_finding(shadow, best)), *_causes(best)])
    return Alignment(shadow, [Cause(checkpoint)]) if checkpoint else None


def adopted_outputs(tape: Tape, store: Store, tolerance: Tolerance) -> list[np.ndarray]:
    """Return the reference's outputs with every fault adopted, which are then the candidate's own."""
    shadow = Shadow(tape, store, tolerance, {})
    resync.align(shadow, patient=False)
    tensors = Replay(shadow.given).get_all(tape.outputs)
    return [own if t is None else sampling.plain(t) for own, t in zip(tape.results, tensors, strict=True)]


def _computes(shadow: Shadow, row: Row) -> bool:
    steps = [step for step in span([row.value], shadow.given)[0] if not step.moves]
    return any(step.outputs[0].dynamic or weights.leaves_of(step) for step in steps)


def _causes(shadow: Shadow) -> list[Cause]:
    """One cause for each fault: not one for each call of a module, nor for what a NaN does downstream."""
    causes: list[Cause] = []
    seen: set[object] = set()
    spoiled = False
    for row in shadow.faults:
        if spoiled and _reads_nonfinite(shadow, row):
            continue
        cause = blame.cause_of(shadow, row)
        finding = cause.finding
        spoiled = spoiled or finding.kind == "nonfinite"
        marks: set[object] = {(finding.modules[0], finding.source, finding.op)}
        marks.add(cause.value)
        if row.operand:
            marks.add(shadow.candidates.family[row.operand[1].index])
        elif row.sure:  # tied weights
            steps = blame.busy_steps(shadow, row.value)
            tables = [s.inputs[0] for s in steps if s.name == "embedding" and s.inputs[0].step is None]
            marks.update(tables, filter(None, map(weights.matrix_of, steps)))
        # An output that nothing else explains is no news once an earlier break could not be mended.
        repeats = not row.sure and any(set(finding.modules) & set(c.finding.modules) for c in causes)
        if not marks & seen and not repeats:
            causes.append(cause)
        seen |= marks
    if shadow.tolerance.declared == "fp16" and shadow.candidates.has_graph and not spoiled:
        causes = sorted([*causes, *overflow.latent(shadow)], key=lambda cause: cause.position)
    if shadow.tolerance.declared == "int8" and not shadow.tolerance.fixed:
        known = {cause.value for cause in causes}
        scales = [cause for cause in quantized.wrong_scales(shadow) if cause.value not in known]
        causes = [*scales, *(cause for cause in causes if not quantized.follows_from(cause, scales))]
        causes.sort(key=lambda cause: cause.position)
        causes[1:] = [cause for cause in causes[1:] if not _is_only_clipped(cause, causes)]
    return causes


def _is_only_clipped(cause: Cause, causes: list[Cause]) -> bool:
    """After a fault, values leave the ranges that later layers were calibrated for."""
    arrays = cause.arrays()
    after = any(cause.value in descendants(c.value) for c in causes if c.value and c is not cause)
    if not after or arrays is None or arrays[0].shape != arrays[1].shape:
        return False
    return difference(clipped_like(*arrays), arrays[1]).l2 <= max(cause.finding.limit, 2 * limits.INT8_FLOOR)


def _reads_nonfinite(shadow: Shadow, row: Row) -> bool:
    roots = [shadow.rows[v] for v in span([row.value], shadow.given)[1] if v in shadow.rows]
    return any(not np.isfinite(as_real(shadow.candidates.read(root.partner))).all() for root in roots)
