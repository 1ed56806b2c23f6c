"""Exports calls in packs, and splits a pack that fails until each call has a verdict of its own."""

from __future__ import annotations

import dataclasses
import itertools
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from graphcheck.candidates.onnx.export import export
from graphcheck.candidates.onnx.export.patches import exporter_tables_kept
from graphcheck.errors import GraphcheckError, ProviderError, first_line
from graphcheck.ops import blame, health, known, model, pack
from graphcheck.ops.call import Builder
from graphcheck.ops.judge import Trial, result_of
from graphcheck.ops.model import Group, Result, Target
from graphcheck.ops.pack import Ready
from graphcheck.options import Options
from graphcheck.runtime.client import Workers


class Failure(NamedTuple):
    """Why a call gave nothing to compare."""

    verdict: str
    reason: str
    kind: str | None = None


# By position in the pack; under None, of a call not yet found.
Failures = dict[int | None, Failure]


class Checker:
    """Checks the calls of one group."""

    def __init__(
        self, group: Group, options: Options, entries: Sequence[known.KnownFailure], workers: Workers
    ) -> None:
        self._group, self._entries, self._workers = group, entries, workers
        self._options = dataclasses.replace(options, cache=False, repro=None)

    def check(self, builders: Mapping[int, Builder], targets: Sequence[Target]) -> list[Result]:
        """Return a result for each case on each target."""
        results: list[Result] = []
        runnable: dict[tuple[Target, ...], list[Ready]] = defaultdict(list)
        for index, builder in builders.items():
            settled, member = self._prepare(index, builder, targets)
            results += settled
            if member and (rest := tuple(t for t in targets if all(r.target != t for r in settled))):
                runnable[rest].append(member)
        for rest, members in runnable.items():
            for packed in pack.packs(members):
                results += self._confirmed(packed, list(self._run(packed, rest)))
        return sorted(results, key=lambda result: result.index)

    def _prepare(
        self, index: int, builder: Builder, targets: Sequence[Target]
    ) -> tuple[list[Result], Ready | None]:
        """Run the reference, and settle the targets on which the case will not run."""
        settled: dict[Target, Result] = {}
        text, needs_reference = f"case {index}", False
        try:
            call = builder()
            text = str(call)
            for target in targets:
                if not call.valid_on(target):
                    settled[target] = Result(index, target, model.INVALID, text)
                elif (at := known.skipping(self._entries, self._group, target, text)) is not None:
                    entry = self._entries[at]
                    settled[target] = Result(
                        index, target, model.IGNORED, text, reason=entry.reason, known=at
                    )
                    needs_reference |= entry.skip == "provider"
                else:
                    needs_reference = True
            member = pack.prepare(index, call, self._options.seed) if needs_reference else None
        except Exception as error:
            reason = (
                error.cause if isinstance(error, GraphcheckError) else f"torch raised {first_line(error)}"
            )
            return [
                Result(index, target, model.REFERENCE_FAILED, text, reason=reason) for target in targets
            ], None
        return list(settled.values()), member

    def _confirmed(self, members: Sequence[Ready], results: list[Result]) -> Iterator[Result]:
        """Rerun the smallest mismatch of each kind alone. If the pack was to blame, rerun them all."""
        by_index = {member.index: member for member in members}
        suspects: dict[tuple[Target, str | None], list[Result]] = defaultdict(list)
        for result in results:
            if result.verdict == model.MISMATCH and len(members) > 1:
                suspects[result.target, result.kind].append(result)
            else:
                yield result
        for (target, _), alike in suspects.items():
            alike.sort(key=lambda result: result.size)
            trusted = False
            for position, result in enumerate(alike):
                if not trusted:
                    (result,) = self._run([by_index[result.index]], [target])
                    trusted = not position and result.verdict == model.MISMATCH
                yield result

    def _run(self, members: Sequence[Ready], targets: Sequence[Target]) -> Iterator[Result]:
        if not members:
            return
        subject = pack.subject_of(members)
        follow_ups: list[Iterator[Result]] = []  # they start only after this pack's files and errors are gone
        with tempfile.TemporaryDirectory(prefix="graphcheck-ops-", ignore_cleanup_errors=True) as folder:
            try:
                with exporter_tables_kept(), blame.translating_on():
                    exported = export(subject, self._options, Path(folder))
            except pack.Uncaptured as error:
                follow_ups.append(self._uncaptured(members, targets, error.reasons))
            except blame.Untranslated as error:
                failures: Failures = {
                    at: Failure(model.EXPORT_FAILED, why) for at, why in error.reasons.items()
                }
                follow_ups.append(self._split(members, targets, failures, complete=True))
            except GraphcheckError as error:
                at, why = blame.explain(error)
                follow_ups.append(self._split(members, targets, {at: Failure(model.EXPORT_FAILED, why)}))
            else:
                follow_ups += [
                    self._try(Trial(members, subject, exported, self._options, target), members, target)
                    for target in targets
                ]
        for follow_up in follow_ups:
            yield from follow_up

    def _try(self, trial: Trial, members: Sequence[Ready], target: Target) -> Iterator[Result]:
        try:
            findings = trial.findings(self._workers)
        except Exception as error:
            alone = trial.culprits(self._workers) if isinstance(error, ProviderError) and members[1:] else {}
            failures: Failures = {at: _failure(own) for at, own in alone.items()}
            return self._split(members, [target], failures or {None: _failure(error)}, complete=bool(alone))
        # An accepted failure must not hide another one of the same call.
        marked = ([self._marked(result) for result in results] for results in findings)
        results = [next((r for r in results if r.known is None), results[0]) for results in marked]
        # A provider may give up all of a graph for the sake of one node.
        fallen = [
            at for at, result in enumerate(results) if result.verdict == model.FELL_BACK and members[1:]
        ]
        again = trial.otherwise_alone(self._workers, fallen) if fallen else []
        return itertools.chain(
            [result for at, result in enumerate(results) if at not in again],
            self._again([members[at] for at in again], [target], whole=len(again) < len(members)),
        )

    def _again(self, members: Sequence[Ready], targets: Sequence[Target], *, whole: bool) -> Iterator[Result]:
        half = 0 if whole else len(members) // 2
        yield from self._run(members[:half], targets)
        yield from self._run(members[half:], targets)

    def _marked(self, result: Result) -> Result:
        return known.accepted(self._entries, self._group, result)

    def _split(
        self,
        members: Sequence[Ready],
        targets: Sequence[Target],
        failures: Failures,
        *,
        complete: bool = False,
    ) -> Iterator[Result]:
        """Settle the calls that are known to fail. The others run again: in halves, unless those were all."""
        if len(members) == 1:
            failures = {0: next(iter(failures.values()))}
        rest = []
        for at, member in enumerate(members):
            if at not in failures:
                rest.append(member)
                continue
            yield from (self._marked(result_of(member, each, **failures[at]._asdict())) for each in targets)
        yield from self._again(rest, targets, whole=complete)

    def _uncaptured(
        self, members: Sequence[Ready], targets: Sequence[Target], reasons: Mapping[int, str]
    ) -> Iterator[Result]:
        """Of the calls that raised the same error, one gets the exporter's other ways of capturing."""
        alike: dict[str, list[Ready]] = defaultdict(list)
        for at, reason in reasons.items():
            alike[re.sub(r"\d+", "", reason)].append(members[at])
        for first, *others in alike.values():
            results = list(self._run([first], targets))
            yield from results
            for member in others:
                if results[0].verdict == model.EXPORT_FAILED:
                    failure = Failure(model.EXPORT_FAILED, reasons[members.index(member)])
                    yield from self._split([member], targets, {0: failure})
                else:
                    yield from self._run([member], targets)
        yield from self._run([member for at, member in enumerate(members) if at not in reasons], targets)


def _failure(error: Exception) -> Failure:
    if not isinstance(error, GraphcheckError):
        return Failure(model.RUNTIME_FAILED, f"graphcheck itself failed: {first_line(error)}")
    if isinstance(error, health.Rejection):
        return Failure(model.RUNTIME_FAILED, error.cause, model.REJECTED)
    return Failure(
        model.REFUSED if isinstance(error, health.LoadRefusal) else model.RUNTIME_FAILED, error.cause
    )
