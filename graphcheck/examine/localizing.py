"""Finds the causes of a run: each failing output gets one, and each one gets a severity."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from graphcheck import progress
from graphcheck.align import blame, hidden
from graphcheck.align.alignment import adopted_outputs
from graphcheck.align.blame import Cause
from graphcheck.align.outputs import pair_outputs
from graphcheck.align.shadow import Shadow
from graphcheck.align.tape import Value, descendants, span
from graphcheck.examine import deployed
from graphcheck.examine.run import Run
from graphcheck.tensors.store import Store

_UNRECOGNIZABLE = 0.1


def localize(run: Run) -> Run:
    """Add the layers and the causes to a run, and return it."""
    progress.step(f"comparing layers on {run.case.label}")
    store, tapping = run.target.tap(run.feeds, run.case.sizes)
    _pair_again(run, store)
    run.alignment = run.align(store, as_written=True)
    run.written, run.causes = (run.alignment, tapping), list(run.alignment.causes)
    if run.refusal:
        run.causes = run.causes or [hidden.refused(run.alignment.shadow, tapping.failed, run.refusal)]
        run.causes[0].update(stage=None if tapping.failed else "runtime-optimizer")
    else:
        run.calibrate()
        deployed.follow(run, tapping.outputs())
        _explain_outputs(run, run.alignment.shadow)
    _weigh(run)
    run.notices += run.alignment.notices
    return run


def _pair_again(run: Run, store: Store) -> None:
    """After a gross fault, values cannot tell nameless outputs of one size apart; adopted values can."""
    tape = run.case.tape
    sides = [math.prod(output.shape) for output in run.deployed.values()], [r.size for r in tape.results]
    alike = any(len(set(sizes)) < len(sizes) for sizes in sides)
    if run.candidate.foreign and alike and any(o.error > _UNRECOGNIZABLE for o in run.outputs.values()):
        results = adopted_outputs(tape, store, run.tolerance)
        run.pairs = pair_outputs(tape, run.deployed, ordered=False, results=results)
        run.outputs = run.judged(run.deployed, calibrate=False)


def _reach(run: Run, cause: Cause) -> set[Value]:
    return {cause.value, *descendants(cause.value)} if cause.value else set(run.case.tape.outputs)


def _explain_outputs(run: Run, shadow: Shadow) -> None:
    """Every failing output gets a cause, or is shown to fail by noise alone."""
    explained = (
        set().union(*(_reach(run, cause) for cause in run.causes if not cause.harmless))
        if run.failing
        else set()
    )
    for position in run.failing:
        output = run.outputs[position]
        if run.case.tape.outputs[position] in explained:
            continue
        over_budget = output.limit == run.max_error and output.kind == "value" and not output.detail
        cause = _over_budget(run, shadow, position) if over_budget else _hidden(run, shadow, position)
        if cause is not None:
            fused = run.written is not None and shadow is not run.written[0].shadow
            if fused and cause.value and not run.target.worker.provider.compiles:
                cause.update(stage="runtime-optimizer")
            run.causes.append(cause)
            explained |= _reach(run, cause)


def _over_budget(run: Run, shadow: Shadow, position: int) -> Cause:
    output, rows = run.outputs[position], [row for row in shadow.rows.values() if row.value.step]
    steps = blame.busy_steps(shadow, max(rows, key=lambda row: row.verdict.error).value) if rows else []
    detail = f"{output.name} errs by more than --max-error; no layer is at fault, and this one loses most"
    return Cause(blame.finding_at(steps, "precision", output.error, output.limit or 0.0, detail))


def _hidden(run: Run, shadow: Shadow, position: int) -> Cause | None:
    tape, output, name = run.case.tape, run.outputs[position], run.pairs.get(position)
    value, cause = tape.outputs[position], None
    if name is not None:
        same_size = math.prod(run.deployed[name].shape) == tape.results[position].size
        if output.kind == "dtype" or (output.kind == "shape" and same_size):
            return hidden.wrong_form(shadow, value, output)
        # At low precision noise jumps everywhere, and excuses no output that is worse as deployed.
        exact = run.tolerance.precision == "fp32"
        step, flipped = (hidden.first_jump(shadow, value) if exact else None) or (None, False)
        if step and flipped and not run.tolerance.fixed:
            return _excuse(run, position, f"a tie or a flip in {step.op} ({step.site.module or 'the model'})")
        if (
            exact
            and output.kind == "value"
            and not run.tolerance.fixed
            and run.judge.is_chaotic(position, output.error)
        ):
            return _excuse(run, position, "the model's own sensitivity to rounding")

        def fails(actual: np.ndarray) -> bool:
            return not run.judge.judge(position, actual, run.case.index).passed

        cause = hidden.amplified(shadow, value, output, fails, step)
    if cause is None:
        last = [step for step in span([value], ())[0] if not step.moves][-1:]
        detail = output.detail or f"{output.name} differs, and no layer shows why"
        cause = Cause(
            blame.finding_at(last, output.kind, output.error, output.limit or 0.0, detail), shadow, value
        )
    return cause


def _excuse(run: Run, position: int, reason: str) -> Cause | None:
    output = run.outputs[position]
    run.outputs[position] = dataclasses.replace(
        output, passed=True, limit=None, detail=f"differs by {reason}"
    )
    run.notices.append(
        f"On {run.case.label}, {output.name} differs by {reason}; every layer before it agrees."
    )
    return None


def _weigh(run: Run) -> None:
    """A fault is a warning where every output that it reaches was shown to be unharmed."""
    case = run.case
    unproven = {case.tape.outputs[p] for p, out in run.outputs.items() if not out.passed or out.limit is None}
    low = run.tolerance.precision != "fp32" and not run.tolerance.fixed
    # A graph that refuses a derived input at least does so loudly.
    lenient = case.degenerate or bool(case.probe and run.refusal)
    for cause in run.causes:
        harmful = low or run.refusal or cause.finding.kind == "precision" or unproven & _reach(run, cause)
        cause.update(
            severity="error" if harmful and not (lenient or cause.harmless) else "warning",
            sample=case.index,
            probe=case.probe,
            provider=cause.finding.provider or run.target.worker.name,
        )
