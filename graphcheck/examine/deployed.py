"""A tap stops a fusion, and so hides its bug. This notices that, and looks at the graph as deployed."""

from __future__ import annotations

import dataclasses
import math

from graphcheck import progress
from graphcheck.align import blame, overflow, wholesale
from graphcheck.align.blame import Cause
from graphcheck.align.noise import EPSILON
from graphcheck.errors import ProviderError
from graphcheck.examine.merging import same_fault
from graphcheck.examine.run import Run
from graphcheck.graph.target import Outputs
from graphcheck.tensors.metrics import difference, is_exact
from graphcheck.tensors.store import Store

_MUCH_WORSE = 3
_INT8_NOISE = 0.01
_RUINOUS = 0.15  # an output error that no int8 model is meant to have


def follow(run: Run, tapped: Outputs) -> None:
    """Where the deployed outputs are not the tapped ones, replace the run's causes by those as deployed."""
    target, parted = run.target, _parted(run, tapped)
    compiles = target.worker.provider.compiles
    if compiles and (parted or not run.case.index):
        _note_shift(run, tapped)
    if run.tolerance.declared == "int8" and target.saturates and _note_saturation(run, tapped, parted):
        return
    optimized = target.opt_level != "none" and not compiles
    if not parted or not all(cause.value for cause in run.causes):  # a fault of the whole model says enough
        return
    progress.step("comparing the layers of the graph as deployed")
    try:
        store = (
            target.tap_optimized(run.feeds, run.case.sizes)[0] if optimized else _tap_sparingly(run, parted)
        )
    except ProviderError as error:
        run.notices.append(f"The graph as deployed could not be tapped: {error.cause}")
        return
    deployed = run.align(store, as_written=False)
    new = [c for c in deployed.causes if not any(same_fault(c, old, loosely=True) for old in run.causes)]
    kept = [c for c in run.causes if any(same_fault(c, other, loosely=True) for other in deployed.causes)]
    for cause in new:
        cause.update(stage="runtime-optimizer" if optimized else "kernel")
    if new or len(kept) < len(run.causes) or not run.causes:
        run.alignment = deployed
    # An overflow that this provider happens to avoid will show on one that really stores fp16.
    latent = [
        c
        for c in run.causes
        if c not in kept and c.finding.kind == "nonfinite" and run.tolerance.declared != "fp32"
    ]
    run.causes = sorted(
        [*kept, *new, *(c if c.harmless else overflow.as_harmless(c) for c in latent)],
        key=lambda cause: cause.position,
    )


def _parted(run: Run, tapped: Outputs) -> list[int]:
    """Return the outputs on which the two runs differ in a way that matters."""
    tolerance, theirs, parted = run.tolerance, run.judged(tapped, calibrate=False), []
    for position in run.pairs:
        ours, other, shift = run.outputs[position], theirs.get(position), _shift(run, position, tapped)
        if run.case.tape.outputs[position].random or not shift:
            continue
        if tolerance.precision == "fp32" or tolerance.fixed or ours.kind != "value":
            wrong = not ours.passed or (other is not None and not other.passed and bool(run.causes))
            if wrong and shift > (ours.limit or 0) / 2:
                parted.append(position)
        elif other is not None and not is_exact(run.case.tape.results[position].dtype):
            noise = EPSILON.get(tolerance.precision, _INT8_NOISE) * (16 if tolerance.rough else 2)
            if ours.error > _MUCH_WORSE * other.error + noise:
                detail = "much worse as deployed than with its layers tapped"
                run.outputs[position] = dataclasses.replace(ours, passed=False, detail=detail)
                parted.append(position)
            elif not other.passed and run.causes:  # a tap can make a fault, as by storing a sum in fp16
                parted.append(position)
    return parted


def _shift(run: Run, position: int, other: Outputs) -> float:
    name = run.pairs[position]
    if name not in other or other[name].shape != run.deployed[name].shape:
        return math.inf
    return difference(other[name].read(), run.deployed[name].read()).error


def _note_shift(run: Run, tapped: Outputs) -> None:
    steady = [position for position in run.pairs if not run.case.tape.outputs[position].random]
    if shift := max((_shift(run, position, tapped) for position in steady), default=0):
        run.notices.append(f"Tapping moved the outputs by {shift:.1e}; the verdict is from the untapped run.")


def _note_saturation(run: Run, tapped: Outputs, parted: list[int]) -> bool:
    """Report what saturating int8 products cost; return whether that explains the parted outputs."""
    theirs = run.judged(tapped, calibrate=False)
    floats = [p for p, output in theirs.items() if output.kind == run.outputs[p].kind == "value"]
    if not floats or not set(parted) <= set(floats):
        return False
    worst = max(floats, key=lambda p: run.outputs[p].error - theirs[p].error)
    ours, exact = run.outputs[worst].error, theirs[worst].error
    said = (
        f"this CPU has no VNNI, so products with int8 weights saturate: {run.outputs[worst].name} errs by "
        f"{ours:.1e}, and by {exact:.1e} with exact products. Quantize with reduce_range or QUInt8 weights"
    )
    ruinous = bool(parted) and ours > _RUINOUS
    for position in () if ruinous else parted:
        within = run.max_error is None or run.outputs[position].error <= run.max_error
        run.outputs[position] = dataclasses.replace(run.outputs[position], passed=within, detail=None)
    if ruinous:
        run.causes.insert(
            0,
            Cause(
                blame.finding_at(
                    wholesale.products(run.case.tape.steps)[:1], "precision", ours, _MUCH_WORSE * exact, said
                )
            ),
        )
        run.causes[0].update(stage="kernel")
    elif ours > 1.2 * exact and not run.case.index:
        run.notices.append(f"{said[0].upper()}{said[1:]}.")
    return True


def _tap_sparingly(run: Run, parted: list[int]) -> Store:
    slack = {position: min(run.outputs[position].error, 1.0) / _MUCH_WORSE for position in parted}

    def faithful(outputs: Outputs) -> bool:
        return all(_shift(run, position, outputs) <= slack[position] for position in parted)

    return run.target.tap_sparingly(run.feeds, faithful)[0]
