"""Sums cases up into rows, and rows into a verdict. Imports no torch."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from graphcheck.ops import model
from graphcheck.ops.known import KnownFailure
from graphcheck.ops.model import ExaminedFailure, Group, Result, Target
from graphcheck.results import Gap
from graphcheck.verdict import Evidence, State, verdict

FORMAT = 1
STATUSES = ("pass", "mismatch", "unsupported", "error", "known")
STANDINGS = ("pass", "partial", *STATUSES[1:])
_STATES = {
    "pass": State.MATCHED,
    "mismatch": State.WRONG,
    "unsupported": State.WAIVED,  # an answer, since the run asks what is supported
    "error": State.UNPROVED,
    "known": State.WAIVED,
}
_LISTED_FAILURES = 10
# OpInfo is rich in edge cases, so a usable operator may fail on most; but a stray pass proves nothing.
_PASSING_SHARE = 0.2
# Below this share of compared cases, more of an operator is unknown than known, so it has not been judged.
_JUDGED_SHARE = 0.5
_NOT_COMPARED = (*model.UNSUPPORTED, model.REFERENCE_FAILED, model.FOLDED, model.SHAPE_ONLY, model.INVALID)


def _marginal(result: Result) -> bool:
    return bool(result.limit and result.error and result.error < 10 * result.limit)


@dataclass
class OpRow:
    """One operator in one dtype and variant, on one target."""

    group: Group
    target: Target
    results: list[Result] = field(default_factory=list)
    diagnoses: dict[str, ExaminedFailure] = field(default_factory=dict)  # by outcome
    unexamined: str | None = None  # why a diagnosis did not finish

    def failures(self, *outcomes: str) -> list[Result]:
        """Return these outcomes' results that no entry accepts, smallest first and marginal ones last."""
        found = [r for r in self.results if r.outcome in outcomes and r.known is None]
        return sorted(found, key=lambda result: (_marginal(result), result.size, result.index))

    def count(self, *outcomes: str) -> int:
        return sum(result.outcome in outcomes for result in self.results)

    def smallest(self, outcome: str) -> ExaminedFailure | None:
        """Return the smallest failure with this outcome, and what is known of it."""
        return self.diagnoses.get(outcome) or next(map(ExaminedFailure, self.failures(outcome)), None)

    @property
    def compared(self) -> int:
        return self.count(model.PASS, model.MISMATCH)

    @property
    def status(self) -> str:
        if self.failures(model.MISMATCH):
            return "mismatch"
        if self.failures(model.RUNTIME_FAILED):
            return "error"
        if any(result.known is not None for result in self.results):
            return "known"
        passed = self.count(model.PASS)
        enough = passed >= _PASSING_SHARE * (passed + self.count(*model.UNSUPPORTED))
        return "pass" if passed and enough else "unsupported"

    @property
    def standing(self) -> str:
        """The status, with a pass on too few of the row's valid cases set apart as "partial"."""
        few = self.compared < _JUDGED_SHARE * (len(self.results) - self.count(model.INVALID))
        return "partial" if self.status == "pass" and few else self.status

    @property
    def partial(self) -> bool:
        """Whether the row passes although some of its cases are unsupported, or few were compared."""
        return self.standing == "partial" or (self.status == "pass" and bool(self.count(*model.UNSUPPORTED)))

    @property
    def diagnosis(self) -> ExaminedFailure | None:
        """The case that stands for the row's status, and what is known of it."""
        if self.status == "known":
            accepted = (result for result in self.results if result.known is not None)
            return ExaminedFailure(min(accepted, key=lambda result: (result.size, result.index)))
        reasons = model.UNSUPPORTED if self.standing == "pass" else _NOT_COMPARED
        return next(filter(None, map(self.smallest, (model.MISMATCH, model.RUNTIME_FAILED, *reasons))), None)

    @property
    def label(self) -> str:
        """What tells the row from others of its operator."""
        variant = [] if self.group.variant == model.PLAIN else [self.group.variant]
        threads = [f"{self.target.threads} threads"] if self.target.threads else []
        return ", ".join([self.group.dtype, *variant, self.target.provider, *threads])


@dataclass(frozen=True)
class OpsRun:
    """The result of `ops`."""

    rows: list[OpRow]
    entries: Sequence[KnownFailure] = ()
    environment: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    strict: bool = False

    @property
    def fixed(self) -> list[KnownFailure]:
        """The known failures that this run put to the test, and that did not fail."""
        used = {result.known for row in self.rows for result in row.results}
        return [
            entry
            for at, entry in enumerate(self.entries)
            if at not in used and not entry.skip and any(self._passed(entry, row) for row in self.rows)
        ]

    @staticmethod
    def _passed(entry: KnownFailure, row: OpRow) -> bool:
        passed = (result for result in row.results if result.verdict == model.PASS)
        return entry.covers(row.group, row.target) and any(
            entry.covers_case(row.group, row.target, result.case) for result in passed
        )

    @property
    def shortfalls(self) -> list[str]:
        """Where too few cases were really compared."""
        by_name: dict[str, list[OpRow]] = defaultdict(list)
        for row in self.rows:
            by_name[row.group.name].append(row)
        found = []
        for name, rows in by_name.items():
            average = sum(row.compared for row in rows) / len(rows)
            if average < (minimum := rows[0].group.minimum):
                found.append(
                    f"{name}: {average:g} cases were compared per configuration, of {minimum} needed."
                )
        if not found and not any(row.compared for row in self.rows):
            found.append("No case was compared.")
        return found

    @property
    def gaps(self) -> list[Gap]:
        """The replayed tensors that could not be read, and the assertions that were not tested."""
        gaps = []
        for row in self.rows:
            gaps += [Gap(*pair) for pair in row.group.unread]
            for result in row.results:
                if result.unchecked:
                    why = f"only onnxruntime shows that, and it ran on {row.target.provider}"
                    gaps.append(Gap(f"{result.unchecked} of {row.group.name}", why))
        return list(dict.fromkeys(gaps))

    @property
    def verdict(self) -> str:
        states = [_STATES[row.status] for row in self.rows] + [State.UNPROVED for _ in self.shortfalls]
        gaps = [Gap(f"the known failure of {entry.op}", "it no longer fails") for entry in self.fixed]
        gaps += [Gap(row.group.name, "a kernel rejects a case") for row in self.rejecting]
        return verdict([Evidence(tuple(states), gaps=(*gaps, *self.gaps))], strict=self.strict)

    @property
    def rejecting(self) -> list[OpRow]:
        """The rows with a rejected case that no entry accepts."""
        return [row for row in self.rows if row.failures(model.REJECTED)]

    @property
    def summary(self) -> dict[str, int]:
        statuses = Counter(row.status for row in self.rows)
        return {status: statuses[status] for status in STATUSES}

    @property
    def totals(self) -> dict[str, int]:
        """Like `summary`, with the partial rows apart from those that passed."""
        standings = Counter(row.standing for row in self.rows)
        return {standing: standings[standing] for standing in STANDINGS}

    def reason(self, row: OpRow) -> str | None:
        """Say why a row is not a plain pass."""
        failure = row.diagnosis and row.diagnosis.result
        if failure and failure.known is not None:
            return self.entries[failure.known].reason
        return failure.reason or "its pattern rules every case out" if failure else row.group.reason

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON data."""
        return {
            "format": FORMAT,
            "verdict": self.verdict,
            "summary": self.summary,
            "totals": self.totals,
            "ops": [self._row(row) for row in self.rows],
            "fixed": [{k: v for k, v in dataclasses.asdict(e).items() if v is not None} for e in self.fixed],
            "too_few": self.shortfalls,
            "gaps": [dataclasses.asdict(gap) for gap in self.gaps],
            "notices": self.notices,
            "environment": self.environment,
        }

    def _row(self, row: OpRow) -> dict[str, Any]:
        diagnosis, rejection = row.diagnosis, row.smallest(model.REJECTED)
        smallest = diagnosis and diagnosis.result
        failures = [
            r for each in (model.MISMATCH, model.RUNTIME_FAILED, model.REJECTED) for r in row.failures(each)
        ]
        facts = {
            key: getattr(diagnosis, key, None) for key in ("stage", "hint", "workaround", "blob", "repro")
        }
        return {
            "name": row.group.name,
            "status": row.status,
            "standing": row.standing,
            "partial": row.partial,
            "dtype": row.group.dtype,
            "variant": row.group.variant,
            "provider": row.target.provider,
            "threads": row.target.threads,
            "cases": len(row.results),
            "compared": row.compared,
            "counts": dict(sorted(Counter(result.verdict for result in row.results).items())),
            "reason": self.reason(row),
            "case": smallest and smallest.case,
            "kind": smallest and smallest.kind,
            **facts,
            "rejected": rejection
            and {
                "cases": len(row.failures(model.REJECTED)),
                "case": rejection.result.case,
                "reason": rejection.result.reason,
                "blob": rejection.blob,
                "repro": rejection.repro,
            },
            "failures": [
                {key: getattr(result, key) for key in ("case", "verdict", "kind", "reason", "error", "limit")}
                for result in failures[:_LISTED_FAILURES]
            ],
        }
