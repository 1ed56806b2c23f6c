"""Judges each result against the baseline."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from graphcheck.report import wording
from graphcheck.results import Comparison, Coverage, spelled_module
from graphcheck.zoo import baseline
from graphcheck.zoo.baseline import Baseline, BaselineEntry, Known
from graphcheck.zoo.job import summarize
from graphcheck.zoo.plan import Key, Plan, ZooJob
from graphcheck.zoo.upgrading import NEW_CHECKS, without_new_checks

_GROWTH = 1.5  # of any error. An entry may hold one digit of it, and 0.1 then stands for up to 0.15
_GROWTH_OF_ROUNDING = 4  # another machine sums in another order, which moves a rounding error so far
_MOST_ROUNDING = 1e-3  # that this adds, even in fp16
COVERAGE_LOSS = 0.05  # as a share of all results


@dataclasses.dataclass(frozen=True)
class ZooRow:
    """One job's result, and what it means."""

    key: Key
    summary: Mapping[str, Any]
    change: str  # same, new, fixed, regressed or missing
    failed: bool  # it fails the run
    reasons: list[str]
    waiver: str | None = None
    versions: list[str] = dataclasses.field(default_factory=list)  # "torch 2.11.0 -> 2.12.0"
    new_checks: list[str] = dataclasses.field(default_factory=list)  # that alone cause its regression
    worse_findings: list[Mapping[str, Any]] = dataclasses.field(default_factory=list)  # new ones, or grown

    @property
    def verdict(self) -> str:
        return self.summary["verdict"]

    @property
    def coverage(self) -> str:
        """How much of the model was checked, in words; empty if the check could not be made."""
        if self.verdict == "error":
            return ""
        return wording.share_checked(Coverage(**self.summary["coverage"]))

    def to_dict(self) -> dict[str, Any]:
        facts = {
            name: getattr(self, name)
            for name in ("verdict", "change", "failed", "reasons", "waiver", "versions", "new_checks")
        }
        named = {
            "name": self.key.name,
            "provider": self.key.provider,
            "requested_precision": self.key.precision,
        }
        return {**named, **facts, **self.summary}

    def explanation(self) -> list[str]:
        """Return all that a reader needs to know, a line each."""
        lines = [*self.reasons, *([f"waived: {self.waiver}"] if self.waiver else [])]
        for check in self.new_checks:
            lines.append(f"only a check that is new in graphcheck 0.2.0 causes this: {NEW_CHECKS[check]}")
        if self.versions and self.change in ("regressed", "fixed"):
            lines.append(f"changed since the baseline: {', '.join(self.versions)}")
        return lines + [f"not checked: {gap['what']}: {gap['why']}" for gap in self.summary["gaps"]]


def judge(job: ZooJob, summary: Mapping[str, Any], before: BaselineEntry | None) -> ZooRow:
    """Say how a result differs from its entry in the baseline, if it has one."""
    now = baseline.entry_of(job.key, summary, "")
    failing = now.verdict != "pass"
    stale = ["passes, so its waiver in the manifest can go"] if job.waiver and not failing else []
    if before is None:
        waiver = job.waiver if failing else None
        return ZooRow(job.key, summary, "new", failing and not waiver, _faults(summary) + stale, waiver)
    versions = [
        f"{name} {before.environment[name]} -> {version}"
        for name, version in sorted(now.environment.items())
        if before.environment.get(name, version) != version
    ]
    if reasons := list(_regressions(before, now, summary)):
        # A waiver excuses a failure, but not that a failure on record gets worse.
        waiver = job.waiver if failing and before.verdict == "pass" else None
        new_checks = _new_checks_behind(job, before, summary)
        worse = [finding for finding, _ in _worse_findings(before, now, summary)]
        return ZooRow(job.key, summary, "regressed", not waiver, reasons, waiver, versions, new_checks, worse)
    gone = [f"no longer has the finding in {_name(k.module)}" for k in _pair(before, now, summary)[1]]
    if before.verdict != "pass" and not failing:
        reasons = (gone or ["runs and passes again"]) + stale
        return ZooRow(job.key, summary, "fixed", False, reasons, None, versions)
    waiver = (job.waiver or before.waiver) if failing else None
    reasons = _faults(summary) + gone + stale
    if failing and before.is_vague:
        reasons.append(
            "its entry is too old to tell this failure from another or a worse one; "
            "--update-baseline records which it is"
        )
    return ZooRow(job.key, summary, "same", False, reasons, waiver, versions)


def _grew(then: float, now: float) -> bool:
    """Say whether an error is larger than another run of the same model and file could make it."""
    return now > min(_GROWTH_OF_ROUNDING * then, _GROWTH * then + _MOST_ROUNDING)


def _new_checks_behind(job: ZooJob, before: BaselineEntry, summary: Mapping[str, Any]) -> list[str]:
    """Return the checks without which a regression would be none."""
    reduced = without_new_checks(job, before, summary)
    now = baseline.entry_of(job.key, reduced.summary, "")
    return [] if any(_regressions(before, now, reduced.summary)) else reduced.checks


def missing(key: Key) -> ZooRow:
    """Return the row of a model that only the baseline still has."""
    reason = "is in the baseline, but no longer in the zoo"
    return ZooRow(key, summarize(Comparison("error", error=f"{key} {reason}.")), "missing", True, [reason])


def updated(recorded: Baseline, rows: list[ZooRow], plan: Plan, reason: str | None) -> Baseline:
    """Return the baseline with these results accepted, and every other entry kept."""
    entries = dict(recorded)
    for row in rows:
        before = recorded.get(row.key)
        if row.change == "missing":
            # Another folder or manifest may share this baseline.
            if before and plan.whole and before.zoo in ("", plan.origin):
                del entries[row.key]
            continue
        entry = baseline.entry_of(
            row.key, row.summary, before.zoo if before and not plan.whole else plan.origin
        )
        if before and row.change == "same":
            entry = _steadied(entry, before)
        waiver = row.waiver or reason or (before.waiver if before else None)
        entries[row.key] = dataclasses.replace(entry, waiver=None if entry.verdict == "pass" else waiver)
    return entries


def _steadied(entry: BaselineEntry, before: BaselineEntry) -> BaselineEntry:
    """Keep the recorded errors while they hold, so that noise makes no diff and cannot creep up either."""

    def kept(now: float, then: float) -> float:
        return now if _grew(now, then) else then

    findings = entry.findings
    if [(f.module, f.kind) for f in findings] == [(f.module, f.kind) for f in before.findings]:
        pairs = zip(findings, before.findings, strict=True)
        findings = tuple(dataclasses.replace(new, error=kept(new.error, old.error)) for new, old in pairs)
    wrong, recorded = entry.wrong_outputs, before.wrong_outputs or {}
    losses = {name: kept(now, before.losses.get(name, now)) for name, now in entry.losses.items()}
    return dataclasses.replace(
        entry,
        findings=findings,
        wrong_outputs=wrong and {name: kept(now, recorded.get(name, now)) for name, now in wrong.items()},
        losses=losses,
        layer_error=kept(entry.layer_error, before.layer_error),
        output_error=kept(entry.output_error, before.output_error),
    )


def _regressions(before: BaselineEntry, now: BaselineEntry, summary: Mapping[str, Any]) -> Iterator[str]:
    if now.verdict == "error":
        if before.verdict != "error":
            yield f"no longer runs: {summary['error']}"
        elif before.cause not in (None, now.cause):
            yield f"fails in another way: {summary['error']}\nIt was: {before.cause}"
        return
    worse = [
        f"new finding: {describe(finding)}" if known is None else f"{describe(finding)}; it was {_was(known)}"
        for finding, known in _worse_findings(before, now, summary)
    ]
    if not worse and now.verdict == "mismatch" and before.verdict != "mismatch":
        worse = _faults(summary)
    worse = worse or list(_spoilt_outputs(before, now))
    worse += [line for line in _unmet(summary, before.unmet) if line not in worse]
    worse += _worsened_metrics(before, now, summary)
    yield from worse
    if before.verdict == "error":
        return
    if before.gaps is not None:
        yield from (f"no longer checked: {what}" for what in now.gaps or () if what not in before.gaps)
    if now.cpu_nodes > before.cpu_nodes:
        where = f", in {', '.join(map(_name, summary['on_cpu'][:3]))}" if summary["on_cpu"] else ""
        yield f"{now.cpu_nodes} nodes fell back to the CPU{where}; it was {before.cpu_nodes}"
    if not worse:  # a finding explains these
        yield from _drift(before, now, summary)


def _worse_findings(
    before: BaselineEntry, now: BaselineEntry, summary: Mapping[str, Any]
) -> Iterator[tuple[Mapping[str, Any], Known | None]]:
    """Yield each finding that is new, has grown or has become an error, with its like on record."""
    pairs, _ = _pair(before, now, summary)
    for (finding, known), current in zip(pairs, now.findings, strict=True):
        if (
            known is None
            or _finding_grew(known, current, finding, summary)
            or (known.severity, current.severity) == ("warning", "error")
        ):
            yield finding, known


def _finding_grew(
    known: Known, current: Known, finding: Mapping[str, Any], summary: Mapping[str, Any]
) -> bool:
    """Say whether a finding's error is worse than the one on record."""
    unmet_values = [metric["value"] for metric in baseline.unmet_metrics(summary).values()]
    if current.kind == "budget" and finding["error"] in unmet_values:
        return False  # that is a metric's value, of which more may be better; its loss is compared instead
    if current.kind == "distribution":  # each run has other draws
        return current.error > _GROWTH_OF_ROUNDING * known.error
    return _grew(known.error, current.error)


def _worsened_metrics(before: BaselineEntry, now: BaselineEntry, summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield each metric that missed its bound already, and now misses it by more."""
    for name, metric in baseline.unmet_metrics(summary).items():
        if name in before.losses and _grew(before.losses[name], now.losses[name]):
            yield (
                f"{metric['name']} of {metric['output']} got worse: at {float(metric['value']):.4g} it loses "
                f"{now.losses[name]:g}, and it lost {before.losses[name]:g}"
            )


def _spoilt_outputs(before: BaselineEntry, now: BaselineEntry) -> Iterator[str]:
    """A second fault can lie behind the finding of the first, and show only in the outputs."""
    if before.wrong_outputs is None or now.wrong_outputs is None:
        return
    for name, error in now.wrong_outputs.items():
        if name not in before.wrong_outputs:
            yield f"output {name} is now wrong too"
        elif _grew(before.wrong_outputs[name], error):
            yield f"the error of output {name} grew from {before.wrong_outputs[name]:.1e} to {error:.1e}"


def _drift(before: BaselineEntry, now: BaselineEntry, summary: Mapping[str, Any]) -> Iterator[str]:
    modules = ", ".join(map(_name, (summary["worst_layer"] or {}).get("modules", ()))) or _name("")
    if _grew(before.layer_error, now.layer_error):
        yield f"the error of {modules} grew to {now.layer_error:.1e}; none was over {before.layer_error:.1e}"
    elif _grew(before.output_error, now.output_error):
        grown = f"from {before.output_error:.1e} to {now.output_error:.1e}"
        yield f"the outputs' error grew {grown}; the worst layer is {modules}"
    if now.aligned / max(now.total, 1) < before.aligned / max(before.total, 1) - COVERAGE_LOSS:
        yield (
            f"coverage fell: {now.aligned} of {now.total} operations were checked alone, "
            f"and {before.aligned} of {before.total} in the baseline"
        )


def _pair(
    before: BaselineEntry, now: BaselineEntry, summary: Mapping[str, Any]
) -> tuple[list[tuple[Any, Known | None]], list[Known]]:
    """Return each finding with its like on record, and those on record that are left over."""
    left = list(before.findings)
    pairs = []
    for finding, current in zip(summary["findings"], now.findings, strict=True):
        named = (k for module in finding["modules"] or [""] for k in left if k.module == module)
        alike = [k for k in named if _stands_for(k, current)]
        is_a_loss = finding["stage"] == "quantization" and current.kind != "value"
        if is_a_loss:  # which is the same, whichever layer costs most this time
            alike += [k for k in left if k.kind == current.kind]
        if known := next(iter(alike), None):
            left.remove(known)
        pairs.append((finding, known))
    return pairs, left


def _stands_for(known: Known, current: Known) -> bool:
    same_place = (known.module, known.signature) == (current.module, current.signature)
    return known.kind == current.kind and (known.signature is None or same_place)


def _faults(summary: Mapping[str, Any]) -> list[str]:
    if summary["verdict"] == "error":
        return [summary["error"]]
    outputs = [
        f"output {o['name']} is off by {float(o['error']):.1e}" for o in summary["outputs"] if not o["passed"]
    ]
    unexplained = (
        ["not all was checked, which fails a strict run"]
        if summary["gaps"]
        else summary["notices"] or ["mismatch"]
    )
    fallback = (outputs or unexplained) if summary["verdict"] == "mismatch" else []
    return [*map(describe, summary["findings"]), *_unmet(summary)] or fallback[:3]


def _unmet(summary: Mapping[str, Any], accepted: tuple[str, ...] = ()) -> list[str]:
    return [
        f"{m['name']} of {m['output']} is {float(m['value']):.4g}, against a bound of {float(m['bound']):g}"
        for name, m in baseline.unmet_metrics(summary).items()
        if name not in accepted
    ]


def describe(finding: Mapping[str, Any]) -> str:
    """Put a finding on one line."""
    facts = ", ".join(filter(None, (finding["op"], finding["source"], finding["stage"])))
    name = _name(next(iter(finding["modules"]), "")) + (f" ({facts})" if facts else "")
    size = f"{float(finding['error']):.1e} against a limit of {float(finding['limit']):.1e}"
    on = f" on probe '{finding['probe']}'" if finding["probe"] else ""
    return f"{name}: {finding['kind']} {finding['severity']}{on}, {finding['detail'] or size}"


def _was(known: Known) -> str:
    return f"{'an error' if known.severity == 'error' else 'a warning'} of {known.error:.1e}"


def _name(module: str) -> str:
    return spelled_module(module) or "the model's own forward"
