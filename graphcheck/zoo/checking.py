"""A whole zoo run: resume, run, judge, and update the baseline."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from graphcheck import progress
from graphcheck.zoo import baseline, changes, running
from graphcheck.zoo.journal import Journal
from graphcheck.zoo.plan import Key, Plan, ZooJob
from graphcheck.zoo.reports import ZooRun


def check_zoo(
    plan: Plan,
    *,
    baseline_path: Path | None = None,
    update: bool = False,
    reason: str | None = None,
    parallel: int = 1,
    scheduler: str | None = None,
    resume: bool = True,
    on_page: Callable[[Key, str], None] | None = None,
) -> ZooRun:
    """Run the plan's selected jobs, and judge them against the baseline if there is one."""
    recorded = (
        {} if baseline_path is None else (baseline.read_or_start if update else baseline.read)(baseline_path)
    )
    journal = Journal(plan.selected, scheduler)
    if not resume:
        journal.discard()
    rows = []
    progress.step(f"checking {len(plan.selected)} jobs")
    for job, result in _results(plan.selected, journal, parallel, scheduler):
        rows.append(changes.judge(job, result["summary"], recorded.get(job.key)))
        if on_page and result["page"]:
            on_page(job.key, result["page"])
        progress.step(f"[{len(rows)}/{len(plan.selected)}] {job.key}: {rows[-1].verdict}")
    rows = sorted(rows + [changes.missing(key) for key in plan.gone(list(recorded))], key=lambda row: row.key)
    if baseline_path and update:
        baseline.update(baseline_path, lambda current: changes.updated(current, rows, plan, reason))
    journal.discard()
    updated = str(baseline_path) if update else None
    notices = [*plan.notices, *_notices(rows, update and not reason)]
    return ZooRun(plan.origin, rows, baseline_path is not None, updated, notices)


def _results(
    jobs: list[ZooJob], journal: Journal, parallel: int, scheduler: str | None
) -> Iterator[tuple[ZooJob, running.Result]]:
    left = []
    for job in jobs:
        if saved := journal.recall(job):
            saved["summary"]["resumed"] = True
            yield job, saved
        else:
            left.append(job)
    if left:
        with running.make_runner(left, parallel=parallel, scheduler=scheduler) as runner:
            for job, result in running.run(runner, left, ship=scheduler is not None):
                journal.save(job, result)
                yield job, result


def _notices(rows: list[changes.ZooRow], unexplained: bool) -> list[str]:
    counted = {
        "Taken from an interrupted run (--no-resume starts again)": [
            r for r in rows if r.summary.get("resumed")
        ],
        "Exports taken from the cache (--no-cache exports afresh)": [r for r in rows if r.summary["cached"]],
        "Failures now accepted; say why with --reason": [
            r for r in rows if unexplained and r.failed and r.verdict != "pass" and r.change != "missing"
        ],
    }
    return [f"{text}: {len(found)}." for text, found in counted.items() if found]
