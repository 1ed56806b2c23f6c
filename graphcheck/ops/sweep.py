"""Hands a run's tasks out and gathers their answers into rows. Imports no torch."""

from __future__ import annotations

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from graphcheck import progress
from graphcheck.jobs import Runner
from graphcheck.ops import entry, model, tasks
from graphcheck.ops.known import KnownFailure
from graphcheck.ops.model import ExaminedFailure, Group, Result, Target
from graphcheck.ops.rows import OpRow
from graphcheck.ops.tasks import Answer, Task
from graphcheck.options import Options

PACK_SIZE = 48
_DIAGNOSIS_TIME = 5  # times a task's limit: shrinking and the ladder of stages export many times
_PROGRESS_SECONDS = 5


class Executor(Protocol):
    """Performs tasks. A task that raised, crashed or hung is answered with a text that says so."""

    def submit(self, task: Task) -> None: ...

    def answers(self) -> Iterator[tuple[Task, Answer | str]]: ...


class InJobs:
    """Performs each task in an isolated process."""

    def __init__(self, runner: Runner, timeout: float, resources: dict[str, float] | None = None) -> None:
        self._runner, self._timeout, self._resources = runner, timeout, resources
        self._tasks: dict[int, Task] = {}

    def submit(self, task: Task) -> None:
        timeout = self._timeout * (_DIAGNOSIS_TIME if task.action == "diagnose" else 1)
        payload = dataclasses.asdict(task)
        number = self._runner.submit(entry.perform_json, payload, timeout=timeout, resources=self._resources)
        self._tasks[number] = task

    def answers(self) -> Iterator[tuple[Task, Answer | str]]:
        for number, job in self._runner.results():
            yield self._tasks.pop(number), tasks.answer_from_json(job.value) if job.ok else job.message


class InProcess:
    """Performs tasks here, where a pattern may be any object and an exception keeps its traceback."""

    def __init__(self, perform: Callable[[Task], Answer]) -> None:
        self._perform = perform
        self._queue: deque[Task] = deque()

    def submit(self, task: Task) -> None:
        self._queue.append(task)

    def answers(self) -> Iterator[tuple[Task, Answer | str]]:
        while self._queue:
            task = self._queue.popleft()
            yield task, self._perform(task)


def sweep(
    groups: Sequence[Group],
    targets: Sequence[Target],
    options: Options,
    entries: Sequence[KnownFailure],
    executor: Executor,
) -> list[OpRow]:
    """Check every group on every target that it is enabled on, then examine each row's smallest failures."""
    rows: dict[tuple[int, Target], OpRow] = {}
    for group in groups:
        enabled = [target for target in targets if not group.providers or target.provider in group.providers]
        rows |= {(id(group), target): OpRow(group, target) for target in enabled}
        own = [entry if any(entry.covers(group, target) for target in enabled) else None for entry in entries]
        for start in range(0, group.count, PACK_SIZE):
            indices = list(range(start, min(start + PACK_SIZE, group.count)))
            executor.submit(Task("check", group, indices, enabled, options, entries if any(own) else ()))
    _gather(rows, executor, _Progress("cases", sum(row.group.count for row in rows.values())))
    failing = [(row, failure) for row in rows.values() for failure in _to_examine(row, options)]
    for row, failure in failing:
        executor.submit(Task("diagnose", row.group, [failure.index], [row.target], options, entries, failure))
    _gather(rows, executor, _Progress("failures examined", len(failing)))
    return list(rows.values())


def _to_examine(row: OpRow, options: Options) -> list[Result]:
    """A mismatch has a stage to be found. Other failures are examined only to shrink or reproduce them."""
    shrinks = row.group.source == "generated"
    worst = row.failures(model.MISMATCH) or (row.failures(model.RUNTIME_FAILED) if shrinks else [])
    return worst[:1] + (row.failures(model.REJECTED)[:1] if shrinks or options.repro else [])


def _gather(rows: dict[tuple[int, Target], OpRow], executor: Executor, shown: _Progress) -> None:
    for task, answer in executor.answers():
        if task.action == "diagnose":
            row = rows[id(task.group), task.targets[0]]
            if isinstance(answer, ExaminedFailure):
                row.diagnoses[answer.result.outcome] = answer
            else:
                row.unexamined = str(answer)
            shown.advance(1, task.group.name)
            continue
        results = answer if isinstance(answer, list) else _lost(task, str(answer), executor)
        for result in results:
            rows[id(task.group), result.target].results.append(result)
        shown.advance(len(results), task.group.name)


def _lost(task: Task, message: str, executor: Executor) -> list[Result]:
    """Give each case of a task that died a task of its own, so that the death costs only the guilty one."""
    if task.failure:
        return [task.failure]
    if len(task.indices) * len(task.targets) > 1:
        for index in task.indices:
            for target in task.targets:
                executor.submit(dataclasses.replace(task, indices=[index], targets=[target]))
    else:
        index, target = task.indices[0], task.targets[0]
        failure = Result(index, target, model.RUNTIME_FAILED, f"case {index}", reason=message)
        executor.submit(dataclasses.replace(task, action="describe", failure=failure))
    return []


class _Progress:
    def __init__(self, what: str, total: int) -> None:
        self._what, self._total, self._done = what, total, 0
        self._shown_at = -float("inf")

    def advance(self, count: int, name: str) -> None:
        self._done += count
        if time.monotonic() - self._shown_at > _PROGRESS_SECONDS:
            self._shown_at = time.monotonic()
            progress.step(f"{self._done} of {self._total} {self._what}, at {name}")
