"""Runs packs on any runtime, through its kind of candidate alone.

This is the one seam between `ops` and a runtime. A kind that is added to the registry needs nothing here.
ONNX can say more, and `onnx/bench.py` overrides these methods for that.

A pack that fails is halved until each call has a verdict of its own, so no call fails for a neighbour's sake.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from graphcheck import pipeline
from graphcheck.candidates import registry
from graphcheck.candidates.kind import FailedCall, Kind
from graphcheck.errors import GraphcheckError, ProviderCrash, ProviderError, first_line
from graphcheck.interface.candidate import Description
from graphcheck.jobs import Spoiled
from graphcheck.ops import judge, model, pack, trial
from graphcheck.ops.call import OpCall
from graphcheck.ops.judge import Verdicts
from graphcheck.ops.model import ExaminedFailure, Result, Target
from graphcheck.ops.pack import Ready
from graphcheck.ops.request import is_on_a_device
from graphcheck.options import Options
from graphcheck.results import Finding
from graphcheck.runtime.client import Workers


class Failure(NamedTuple):
    """Why a call gave nothing to compare."""

    verdict: str
    reason: str
    kind: str | None = None

    @classmethod
    def of_breakdown(cls, error: Exception) -> Failure:
        """Return the failure for an error that says nothing about the call."""
        if isinstance(error, GraphcheckError):
            return cls(model.RUNTIME_FAILED, error.cause)
        return cls(model.RUNTIME_FAILED, f"graphcheck itself failed: {first_line(error)}")


# By position in the pack; under None, of a call not yet found.
Failures = Mapping[int | None, Failure]


class Greeting(NamedTuple):
    """What a report says about the runtime."""

    versions: dict[str, str]
    notices: list[str]


class Bench:
    """The runtime that the options name. In a process that `is_isolated`, a breakdown raises `Spoiled`."""

    def __init__(self, options: Options, workers: Workers, *, is_isolated: bool = False) -> None:
        self.options = dataclasses.replace(options, cache=False, repro=None)
        self.workers = workers
        self._is_isolated = is_isolated

    @functools.cached_property
    def runs_autograd(self) -> bool:
        """Whether it takes a backward case as it is, and not as a traced graph."""
        return self._kind(self.options).runs_autograd

    def greet(self) -> Greeting:
        """Return the runtime's versions and notices. Raises if it, or its device, is missing."""
        description = self._control()
        versions = dict(description.versions)
        if description.runtime:
            versions[description.runtime.name] = description.runtime.version
        notices = list(description.notices)
        if is_on_a_device(self.options):
            notices.append(
                f"Not checked: whether {self.options.runtime_and_device} itself hands an operator to the "
                "CPU. Such an operator passes, so turn that fallback off."
            )
        return Greeting(versions, notices)

    def check(self, members: Sequence[Ready], targets: Sequence[Target]) -> Iterator[Verdicts]:
        """Yield the verdicts of each call of a pack on each target."""
        if not members:
            return
        for target in targets:
            try:
                verdicts = self._verdicts(members, target)
            except pack.Uncaptured as error:
                reasons = error.reasons.items()
                uncaptured: Failures = {at: Failure(model.EXPORT_FAILED, why) for at, why in reasons}
                yield from self._split(members, [target], uncaptured, complete=True)
                continue
            except Exception as error:
                failure = self._failure(error, is_final=len(members) == 1)
            else:
                yield from verdicts
                continue
            yield from self._split(members, [target], {None: failure})

    def examine(self, member: Ready, examined: ExaminedFailure, folder: Path | None) -> ExaminedFailure:
        """Return a failure with its stage and, if there is a folder for it, the path of its reproducer."""
        failure = examined.result
        options = judge.options_for(self.options, member, failure.target)
        options = dataclasses.replace(options, repro=folder)
        finding = None
        if failure.kind not in ("distribution", model.REJECTED):  # these have no layer at fault
            finding = self._finding(member, failure, options)
        if finding:
            examined = dataclasses.replace(
                examined,
                stage=finding.stage,
                hint=finding.hint,
                workaround=finding.workaround,
                repro=finding.repro,
            )
        if examined.stage is None and failure.verdict == model.MISMATCH:
            examined = dataclasses.replace(examined, stage=self._kind(options).only_stage)
        script = folder and self._own_script(member, examined, options)
        return dataclasses.replace(examined, repro=str(script)) if script else examined

    def _own_script(self, member: Ready, examined: ExaminedFailure, options: Options) -> Path | None:
        """Write a reproducer that takes the place of `compare`'s, and return its script."""
        failure = examined.result
        if failure.output is None and failure.outcome != model.REJECTED:  # a rule judged it, and no value
            return None
        call = FailedCall(pack.subject_of([member]), str(member.call), failure.output, failure.limit or 0.0)
        return self._kind(options).write_script(call, Path(str(options.repro), "call"))

    def _finding(self, member: Ready, failure: Result, options: Options) -> Finding | None:
        """Return what `compare` finds in one call. A runtime that cannot be tapped still gets its script."""
        try:
            return self._best_finding(member, failure, options)
        except ProviderCrash as error:
            if self._is_isolated:
                raise Spoiled(error.cause) from None
        except ProviderError:
            pass
        return None

    def _best_finding(self, member: Ready, failure: Result, options: Options) -> Finding | None:
        """Of the findings of one call, prefer one of the reported kind that has a reproducer."""
        comparison = pipeline.compare(pack.subject_of([member]), options, kind=self._kind(options))
        return min(
            comparison.findings,
            key=lambda finding: (not finding.repro, finding.kind != failure.kind),
            default=None,
        )

    def _kind(self, options: Options) -> Kind:
        return registry.kind_for(options, self.workers).for_operators(is_isolated=self._is_isolated)

    def _verdicts(self, members: Sequence[Ready], target: Target) -> list[Verdicts]:
        options = judge.options_for(self.options, members[0], target)
        verdicts = []
        with trial.running(members, self._kind(options), options) as run:
            for member, span in zip(members, pack.output_spans(members), strict=True):
                problems = list(judge.value_problems(member, run.outputs, span))
                if problems and pack.changes_when_recorded(member, options.seed):
                    reason = "torch gives another result while it is recorded"
                    verdicts.append([judge.result_of(member, target, model.REFERENCE_FAILED, reason=reason)])
                    continue
                results = judge.verdicts_of(member, target, problems)
                unchecked = _unchecked_assertions(member.call, target)
                verdicts.append([dataclasses.replace(result, unchecked=unchecked) for result in results])
        return verdicts

    def _control(self) -> Description:
        """Run a single copy, which any working runtime can, and return what the runtime says of itself."""
        member = pack.prepare(0, OpCall("clone", torch.clone, (torch.ones(1, 4),)), self.options.seed)
        with trial.running([member], self._kind(self.options), self.options) as run:
            return run.description

    def _failure(self, error: Exception, *, is_final: bool) -> Failure:
        """Return what an error means. A runtime that can no longer copy would refuse every later case too."""
        if isinstance(error, trial.NoResult) and is_final and error.outcome != model.FOLDED:
            try:
                self._control()
            except GraphcheckError as symptom:
                error = ProviderCrash(f"{error.cause} After that, a single copy failed too: {symptom.cause}")
        if isinstance(error, ProviderCrash) and self._is_isolated:
            raise Spoiled(error.cause)
        if not isinstance(error, trial.NoResult):
            return Failure.of_breakdown(error)
        if error.outcome == model.REJECTED:
            return Failure(model.RUNTIME_FAILED, error.cause, model.REJECTED)
        return Failure(error.outcome, error.cause)

    def _split(
        self,
        members: Sequence[Ready],
        targets: Sequence[Target],
        failures: Failures,
        *,
        complete: bool = False,
    ) -> Iterator[Verdicts]:
        """Settle the calls that are known to fail. The others run again: in halves, unless those were all."""
        if len(members) == 1:
            failures = {0: next(iter(failures.values()))}
        rest = []
        for at, member in enumerate(members):
            if at not in failures:
                rest.append(member)
                continue
            for target in targets:
                yield [judge.result_of(member, target, **failures[at]._asdict())]
        yield from self._again(rest, targets, whole=complete)

    def _again(
        self, members: Sequence[Ready], targets: Sequence[Target], *, whole: bool
    ) -> Iterator[Verdicts]:
        half = 0 if whole else len(members) // 2
        yield from self.check(members[:half], targets)
        yield from self.check(members[half:], targets)


def _unchecked_assertions(call: OpCall, target: Target) -> str | None:
    """Return the assertions of a call that only an ONNX graph could show."""
    names = []
    if call.fused_on(target) is not None:
        names.append("`fused`")
    if call.kernel:
        names.append("`kernel`")
    return " and ".join(names) or None
