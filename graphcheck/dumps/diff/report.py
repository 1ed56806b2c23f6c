"""Turns the pairs of two dumps into a verdict and at most one finding."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np

from graphcheck._version import __version__
from graphcheck.dumps.diff import ends, sides, views
from graphcheck.dumps.diff.pairing import RELATED, DumpPairing, EntryPair
from graphcheck.dumps.diff.parting import CLOSE, Parting
from graphcheck.dumps.dump import Dump, Entry
from graphcheck.options import Options
from graphcheck.precision import POLICIES, PrecisionPolicy, coarsest
from graphcheck.results import Comparison, Coverage, Finding, Gap, Layer
from graphcheck.tensors import metrics
from graphcheck.tensors.picture import picture
from graphcheck.verdict import Evidence, State, verdict

_WEIGHTED = re.compile(r"conv(?!ert)|matmul|gemm|linear|dense|embedding|mm$", re.IGNORECASE)
_FEW_CHANNELS = 8


def diff(
    left: Dump,
    right: Dump,
    options: Options | None = None,
    gaps: Sequence[Gap] = (),
    *,
    left_is_temporary: bool = False,
) -> Comparison:
    """Compare `right` with `left`, which is the reference; `gaps` are those that the caller knows of.

    No notice names a temporary dump, which the user has never seen.
    """
    options = options or Options()
    left, right = sides.ready(left, right)
    gaps = list(gaps)
    if not (left.ordered or right.ordered):
        gaps.append(
            Gap("the order of the layers", "neither dump has one, so they are ranked by error; give --onnx")
        )
    policy = POLICIES.get(options.precision) or coarsest(POLICIES[left.precision], POLICIES[right.precision])
    parting = _parting(left, right, policy, options)
    pairing, (left, right) = parting.pairing, parting.pairing.dumps
    gaps = list(dict.fromkeys([*gaps, *left.gaps, *right.gaps]))
    rows = [pair for pair in parting.limits if pair.entry(0).role == "result" or pair is parting.first]
    findings = [_finding(parting, parting.first)] if parting.first else ends.findings(parting)
    paired = {pair.entry(parting.side) for pair in rows if pair.named or pair.distance.l2 <= RELATED}
    coverage = _coverage(parting, paired)
    layers = [
        _layer(pair, parting.limits[pair], options.pictures and not pairing.by_statistics) for pair in rows
    ]
    if parting.first:
        findings = [dataclasses.replace(findings[0], layer=rows.index(parting.first))]
    for pair in rows:
        if pair.fits and not pairing.by_statistics and pair.distance.l2 <= RELATED:
            views.note_padding(pair.left, pair.right)
    notices = list(dict.fromkeys([*left.notices, *right.notices]))
    if pairing.by_statistics:
        notices.append("Only statistics were compared, so a fault that leaves them alone goes unseen.")
        gaps.append(Gap("the values", "a dump holds only their statistics"))
    gaps += [] if findings else ends.gaps(parting)
    if options.max_error is not None:
        gaps.append(Gap("--max-error", "it needs the values of the model's outputs"))
    longer_is_temporary = left_is_temporary and parting.side == 1
    if not longer_is_temporary and (missing := _missing_by_name(parting)):
        notices.append(missing)
    if close := [pair for pair in parting.dismissed if pair.distance.l2 <= CLOSE]:
        notices.append(
            f"{close[0].entry(0).name} and {close[0].entry(1).name} differ by {close[0].distance.error:.1e}, "
            f"yet what follows agrees; {len(close)} such pairs were taken for different tensors."
        )
    too_few = 2 * coverage.checked < coverage.total or not _says_something(parting, rows)
    losing = max(pairing.dumps, key=lambda dump: dump.lost_results)
    lost_ones_might_suffice = 2 * (coverage.checked + losing.lost_results) >= coverage.total
    if too_few and not findings and losing.unread and lost_ones_might_suffice:
        raise losing.nothing_compared()
    if too_few:
        notices.append(
            f"Only {coverage.aligned} of {coverage.total} tensors match one in the other dump. "
            + ("Either the fault spoils all after it, or the" if findings else "The")
            + " dumps are of different models, weights or inputs."
        )
    evidence = Evidence((State.WRONG if too_few else State.MATCHED,), tuple(findings), tuple(gaps))
    return Comparison(
        verdict([evidence], strict=options.strict),
        policy.name,
        findings,
        layers,
        coverage=coverage,
        environment={"graphcheck": __version__, "numpy": np.__version__},
        model=str(left.path),
        against=str(right.path),
        notices=notices,
        gaps=gaps,
        cumulative=True,
    )


def _coverage(parting: Parting, paired: set[Entry]) -> Coverage:
    """Count the shorter dump's results that have a partner or repeat one, and the steps towards those."""
    pairing = parting.pairing
    results = parting.results[parting.side]
    lone = [entry for entry in results if entry not in paired and entry not in pairing.echoes]
    steps = pairing.dumps[parting.side].steps_towards({entry.name for entry in paired})
    return Coverage(
        aligned=len(results) - len(lone),
        total=len(results),
        with_neighbour=sum(entry.name in steps for entry in lone),
    )


def _parting(left: Dump, right: Dump, policy: PrecisionPolicy, options: Options) -> Parting:
    """Where a layer's last op is lost, the one before it may take its partner, and be all that differs."""
    parting = Parting(DumpPairing(left, right), policy, options)
    if (first := parting.first) and not first.named:
        for side, dump in enumerate((left, right)):
            if first.entry(side).name in dump.unfinished and len(dump.results) > 1:
                rest = dump.setting_aside(first.entry(side).name)
                again = Parting(
                    DumpPairing(left, rest) if side else DumpPairing(rest, right), policy, options
                )
                parting = parting if again.first else again
    return parting


def _says_something(parting: Parting, rows: list[EntryPair]) -> bool:
    """Zeros and casts of the input agree between any two models."""
    if not parting.pairing.by_statistics:
        return any(pair.named or (pair.left.size and np.ptp(pair.left.sketch)) for pair in rows)
    return any(not np.isnan(pair.left.numbers - pair.right.numbers).all() for pair in rows)


def _missing_by_name(parting: Parting) -> str | None:
    """A dump that stops early is worth a word, where the other one names its tensors in the same way."""
    pairing, longer = parting.pairing, 1 - parting.side
    missing = [entry for entry in parting.results[longer] if entry not in pairing.partner]
    if missing and pairing.pairs and all(pair.named for pair in pairing.pairs):
        return (
            f"Only {pairing.dumps[longer].path} has {missing[0].name} ({len(missing)} such results in all)."
        )
    return None


def _layer(pair: EntryPair, limit: float, drawn: bool) -> Layer:
    entries = (pair.entry(0), pair.entry(1))
    return Layer(
        list(dict.fromkeys(module for entry in entries for module in entry.modules)),
        entries[1].name,
        pair.distance.error,
        limit,
        op=entries[0].op or entries[1].op or None,
        source=entries[0].source or entries[1].source,
        shape=pair.left.shape,
        dtype=entries[1].dtype.name,
        nodes=[entry.node for entry in entries[1:] if entry.node],
        picture=picture(*views.read_both(pair.left, pair.right)) if drawn and pair.fits else None,
        incomparable="it is all NaN on both sides" if _is_all_nan(pair) else None,
    )


def _is_all_nan(pair: EntryPair) -> bool:
    """Say whether a pair agrees only because neither side holds a number."""
    if pair.distance.error != 0 or not pair.left.entry.load or not pair.left.size:
        return False
    shows_no_number = not pair.left.sketch.any()  # a sketch has 0 for NaN
    return shows_no_number and bool(np.isnan(metrics.as_real(pair.left.read())).all())


def _span(parting: Parting, side: int, last: Entry) -> list[Entry]:
    """Return the results that led to `last` since one that agreed, the likeliest culprit first."""
    pairing, entries = parting.pairing, parting.pairing.dumps[side].entries
    span, limit = [last], parting.limits[parting.first] if parting.first else math.inf

    def agrees(entry: Entry) -> bool:
        pair = pairing.partner.get(entry) or pairing.echoes.get(entry)
        return pair is not None and pair.distance.error <= parting.limits.get(pair, limit)

    if last.parents is not None:
        by_name = {entry.name: entry for entry in entries if entry.role == "result" and not agrees(entry)}
        for entry in span:  # grows as it is walked
            span += [by_name.pop(name) for name in entry.parents or () if name in by_name]
    else:
        for entry in reversed(entries[: pairing.position[last]]):
            if entry.role == "result":
                if agrees(entry):
                    break
                span.append(entry)
    return sorted(span, key=lambda entry: not _WEIGHTED.search(entry.op))


def _finding(parting: Parting, pair: EntryPair) -> Finding:
    entries = (pair.entry(0), pair.entry(1))
    spans = [_span(parting, side, entries[side]) for side in (0, 1)]
    # A side with source lines was dumped from torch, and knows its modules best.
    span = [entry for side in sorted(spans, key=lambda side: not side[0].source) for entry in side]
    modules = list(dict.fromkeys(module for entry in span for module in entry.modules))
    kind, worst, hint = "nonfinite" if pair.distance.nonfinite else "value", None, None
    names = " and ".join(dict.fromkeys(entry.name for entry in entries))
    detail = f"the dumps first differ at {names}"
    if not pair.fits:
        kind, detail = "shape", f"{names}: shape {pair.right.shape}, and the reference has {pair.left.shape}"
    elif not parting.pairing.by_statistics:
        arrays = views.read_both(pair.left, pair.right)
        worst, hint = metrics.worst_element(*arrays), _channel_hint(*arrays, parting.limits[pair])
    if entries[0].role == "constant":
        hint = "this weight differs, so the dumps are not of the same weights"
    elif _inputs_differ(parting, pair):
        hint = "the inputs differ: dump both sides on the same input"
    elif not any(dump.ordered for dump in parting.pairing.dumps):
        if pair.fits:
            detail = f"the dumps differ at {names}"
        hint = "with no order known, this is the least wrong tensor, which need not be the first"
    return Finding(
        ([module for module in modules if module] or modules)[:3],
        span[0].op or None,
        span[0].source,
        list(dict.fromkeys(entry.node for entry in reversed(entries) if entry.node)),
        kind,
        pair.distance.error,
        parting.limits[pair],
        hint=hint,
        detail=detail,
        worst=worst,
    )


def _inputs_differ(parting: Parting, pair: EntryPair) -> bool:
    pairing = parting.pairing
    if pair.entry(0).role == "input":
        return True
    left, right = (dump.entries[0] for dump in pairing.dumps)
    if not all(
        entry.role in ("input", "operand") and (entry.load or pairing.by_statistics)
        for entry in (left, right)
    ):
        return False
    first = pairing.pair(left, right)
    agreed = any(
        p.entry(0).role == "result" and p.distance.error <= limit for p, limit in parting.limits.items()
    )
    return first is not None and not agreed and first.distance.error > parting.policy.drift.floor


def _channel_hint(a: np.ndarray, b: np.ndarray, limit: float) -> str | None:
    errors = views.channel_errors(a, b, metrics.difference(a, b, masks=True).rms)
    wrong = np.flatnonzero(errors > max(limit, errors.max(initial=0) / 10))
    if not 0 < len(wrong) <= min(_FEW_CHANNELS, len(errors) // 3) or np.median(errors) > errors.max() / 10:
        return None
    return f"the error is in channel{'s' * (len(wrong) > 1)} {', '.join(map(str, wrong))} of {len(errors)}"
