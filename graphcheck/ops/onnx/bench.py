"""Exports calls in packs, and reads from the graph which calls are to blame for a pack that fails."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnxscript

from graphcheck import disk
from graphcheck.candidates.onnx.export import export
from graphcheck.candidates.onnx.export.patches import exporter_tables_kept
from graphcheck.candidates.onnx.kind import workers_for
from graphcheck.errors import GraphcheckError, ProviderError
from graphcheck.ops import model, pack
from graphcheck.ops.bench import Bench, Failure, Failures, Greeting
from graphcheck.ops.judge import Verdicts
from graphcheck.ops.model import ExaminedFailure, Result, Target
from graphcheck.ops.onnx import blame, health, whole_repro
from graphcheck.ops.onnx.trial import Trial
from graphcheck.ops.pack import Ready
from graphcheck.options import Options
from graphcheck.results import Finding


class OnnxBench(Bench):
    """onnxruntime, on each of the providers that the options name."""

    def greet(self) -> Greeting:
        """Return the versions in use and what the providers have to say. Raises if one is missing."""
        versions = {"onnxscript": onnxscript.__version__}
        notices = []
        for name, worker in zip(self.options.ep, workers_for(self.options, self.workers), strict=True):
            if versions.setdefault("onnxruntime", worker.version) != worker.version:
                versions[f"onnxruntime for {name}"] = worker.version
            notices += worker.notices
        return Greeting(versions, notices)

    def check(self, members: Sequence[Ready], targets: Sequence[Target]) -> Iterator[Verdicts]:
        """Yield the verdicts of each call of a pack on each target, all from one export."""
        if not members:
            return
        subject = pack.subject_of(members)
        follow_ups: list[
            Iterator[Verdicts]
        ] = []  # they start only after this pack's files and errors are gone
        with disk.scratch_folder() as folder:
            try:
                with exporter_tables_kept(), blame.translating_on():
                    exported = export(subject, self.options, folder)
            except pack.Uncaptured as error:
                follow_ups.append(self._uncaptured(members, targets, error.reasons))
            except blame.Untranslated as error:
                failures: Failures = {
                    at: Failure(model.EXPORT_FAILED, why) for at, why in error.reasons.items()
                }
                follow_ups.append(self._split(members, targets, failures, complete=True))
            except GraphcheckError as error:
                disk.raise_if_full(str(error))  # which is no failure of the exporter
                at, why = blame.explain(error)
                follow_ups.append(self._split(members, targets, {at: Failure(model.EXPORT_FAILED, why)}))
            else:
                follow_ups += [
                    self._try(Trial(members, subject, exported, self.options, target), members, target)
                    for target in targets
                ]
        for follow_up in follow_ups:
            yield from follow_up

    def examine(self, member: Ready, examined: ExaminedFailure, folder: Path | None) -> ExaminedFailure:
        with exporter_tables_kept():
            return super().examine(member, examined, folder)

    def _finding(self, member: Ready, failure: Result, options: Options) -> Finding | None:
        """Any graph can be tapped, so an error here is one to report."""
        return self._best_finding(member, failure, options)

    def _own_script(self, member: Ready, examined: ExaminedFailure, options: Options) -> Path | None:
        """Write the call's whole graph, where `compare` has not cut a smaller one out."""
        if examined.repro:
            return None
        return whole_repro.write(member, examined.result, options, self.workers)

    def _try(self, trial: Trial, members: Sequence[Ready], target: Target) -> Iterator[Verdicts]:
        try:
            verdicts = trial.verdicts(self.workers)
        except Exception as error:
            alone = trial.culprits(self.workers) if isinstance(error, ProviderError) and members[1:] else {}
            failures: Failures = {at: _failure(own) for at, own in alone.items()}
            return self._split(members, [target], failures or {None: _failure(error)}, complete=bool(alone))
        # A provider may give up all of a graph for the sake of one node.
        fallen = [at for at, own in enumerate(verdicts) if own[0].verdict == model.FELL_BACK and members[1:]]
        again = trial.otherwise_alone(self.workers, fallen) if fallen else []
        return itertools.chain(
            [own for at, own in enumerate(verdicts) if at not in again],
            self._again([members[at] for at in again], [target], whole=len(again) < len(members)),
        )

    def _uncaptured(
        self, members: Sequence[Ready], targets: Sequence[Target], reasons: Mapping[int, str]
    ) -> Iterator[Verdicts]:
        """Of the calls that raised the same error, one gets the exporter's other ways of capturing."""
        alike: dict[str, list[Ready]] = defaultdict(list)
        for at, reason in reasons.items():
            alike[re.sub(r"\d+", "", reason)].append(members[at])
        for first, *others in alike.values():
            verdicts = list(self.check([first], targets))
            yield from verdicts
            for member in others:
                if verdicts[0][0].verdict == model.EXPORT_FAILED:
                    failure = Failure(model.EXPORT_FAILED, reasons[members.index(member)])
                    yield from self._split([member], targets, {0: failure})
                else:
                    yield from self.check([member], targets)
        yield from self.check([member for at, member in enumerate(members) if at not in reasons], targets)


def _failure(error: Exception) -> Failure:
    if isinstance(error, health.Rejection):
        return Failure(model.RUNTIME_FAILED, error.cause, model.REJECTED)
    if isinstance(error, health.LoadRefusal):
        return Failure(model.REFUSED, error.cause)
    return Failure.of_breakdown(error)
