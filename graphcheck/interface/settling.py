"""Settles which of the model's inputs feeds which of the graph's, and holds that to their names."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.search import resync
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.errors import InputError, ProviderCrash, ProviderError
from graphcheck.interface import converting, matching, pairing
from graphcheck.loading.subject import Subject
from graphcheck.precision import FP32, Tolerance
from graphcheck.reference.model import Case
from graphcheck.results import Gap
from graphcheck.tensors.metrics import difference
from graphcheck.verdict.excuses import TIGHT

_ALIGNED_WAYS = 6  # every order of three inputs; each costs a shadow run
_FAULT_WEIGHT = 4  # a wrong way spoils the few layers that read the inputs, and the rest agree all the same


@dataclass(frozen=True)
class Fed:
    """The candidate with its way settled, and what is wrong or open about that way."""

    candidate: OnnxCandidate
    causes: tuple[Cause, ...] = ()
    gaps: tuple[Gap, ...] = ()


def distinct_inputs(case: Case) -> int:
    return len({hash(array.tobytes()) for array in case.inputs.values()}) if len(case.inputs) > 1 else 1


def settle(candidate: OnnxCandidate, case: Case, tolerance: Tolerance, subject: Subject | None = None) -> Fed:
    """Feed the graph as a user would, by name and else in order, unless only another way gives its values."""
    graph, exported = candidate.source.graph, candidate.source.exported
    named = matching.by_name(graph, case.inputs)
    if not exported and (converted := _converted(candidate, case, tolerance, subject)) is not None:
        return Fed(candidate.fed(converted))
    if exported:
        ways = honest = [exported.input_paths]
        usual = exported.input_paths | named
    else:
        honest = matching.ways(graph, case.inputs, named)
        others = matching.ways(graph, case.inputs, {}) if named else []
        usual, ways = honest[0], [*honest, *(way for way in others if way not in honest)]
    way = ways[0] if ways == [usual] else _best(candidate, case, tolerance, [usual, *ways], honest)
    if way == usual:
        why = "they contradict the export, and this sample does not show it"
        gaps = () if way in honest else (Gap("the names of the inputs", why),)
        return Fed(candidate.fed(way if way in honest or not exported else honest[0]), (), gaps)

    moved = [
        f"the graph's {name} takes the model's {way[name]}" for name in way if way[name] != usual.get(name)
    ]
    if any(way.get(name) != path == usual.get(name) for name, path in named.items()):
        detail = f"the input names contradict the values: {', '.join(moved)}"
    else:
        detail = f"no names pair the inputs, and they agree only in another order: {', '.join(moved)}"
    cause = Cause(blame.finding_at([], "interface", math.inf, 0.0, detail)).but(sample=case.index)
    return Fed(candidate.fed(way), (cause,))


def _converted(
    candidate: OnnxCandidate, case: Case, tolerance: Tolerance, subject: Subject | None
) -> converting.Converted | None:
    """Return the way to a file that takes other inputs than the model."""
    graph = candidate.source.graph
    if not (subject and subject.to_onnx_inputs and candidate.source.foreign):
        plain = matching.possible_ways(graph, case.inputs, matching.by_name(graph, case.inputs))
        return None if plain else converting.by_shapes(graph, case)
    way = converting.by_hook(graph, subject, case)
    exact = not (tolerance.budgeted or tolerance.fixed)
    for path, whole in converting.rounded(way, case).items() if exact else ():
        if _loses(case.inputs[path], whole):
            raise InputError(
                f"to_onnx_inputs rounds {path} of {case.label}, so the two sides get different values.",
                "give samples that it converts without loss, such as whole numbers / 255.",
            )
    return way


def _loses(array: np.ndarray, whole: np.ndarray) -> bool:
    """Say whether an input holds more distinct values than its whole numbers can stand for."""
    ours, theirs = ([np.unique(each).size for each in converting.channels(a)] for a in (array, whole))
    return array.size == whole.size and len(ours) == len(theirs) and sum(ours) > sum(theirs)


def _best(
    candidate: OnnxCandidate,
    case: Case,
    tolerance: Tolerance,
    ways: list[matching.Way],
    honest: list[matching.Way],
) -> matching.Way:
    """Of the `ways`, the first is the usual one; the `honest` ones do not depend on any name being wrong."""
    acceptable, errors = max(tolerance.budget or 0.0, TIGHT), list[float]()
    for index, way in enumerate(ways):
        errors.append(errors[ways.index(way)] if way in ways[:index] else _error(candidate.fed(way), case))
        if errors[-1] <= (acceptable if tolerance.budgeted and honest == ways[:1] else FP32.gate * TIGHT):
            break
    if (least := min(errors)) <= acceptable:
        return ways[0 if errors[0] <= least * pairing.CLEARLY else errors.index(least)]
    # A gross fault spoils the outputs of every way, but not its layers.
    running = [way for way in honest if errors[ways.index(way)] < math.inf][:_ALIGNED_WAYS]
    if len(running) < 2:
        return (running or honest)[0]
    return max(running, key=lambda way: _agreeing_rows(candidate.fed(way), case, tolerance))


def _error(candidate: OnnxCandidate, case: Case) -> float:
    try:
        outputs = candidate.outputs(case)
    except ProviderCrash:
        raise
    except (ProviderError, InputError):  # a way that does not run loses, and the chosen one is run again
        return math.inf
    pairs = pairing.pair(case.tape, outputs, ordered=False).names
    steady = [
        (case.tape.results[p], outputs[n].read()) for p, n in pairs.items() if not case.tape.outputs[p].random
    ]
    found = [difference(a, b) for a, b in steady if a.size == b.size]
    comparable = found and len(found) == len(steady) and not any(each.nonfinite for each in found)
    return min(max(each.l2 for each in found), 1.0) if comparable else 1.0


def _agreeing_rows(candidate: OnnxCandidate, case: Case, tolerance: Tolerance) -> int:
    shadow = Shadow(case.tape, candidate.trace(case), tolerance, {})
    resync.align(shadow, patient=False)
    return sum(1 if row.verdict.passed else -_FAULT_WEIGHT for row in shadow.rows.values())
