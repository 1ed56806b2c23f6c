"""The units of work of a run, and their form as JSON for another process. Imports no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphcheck.ops.known import Entry
from graphcheck.ops.model import Diagnosis, Group, Result, Target
from graphcheck.options import Options


@dataclass(frozen=True)
class Task:
    """Some cases of a group."""

    action: str  # "check"; "diagnose" one failure; or "describe" the case that took its process with it
    group: Group
    indices: Sequence[int]
    targets: Sequence[Target]
    options: Options
    entries: Sequence[Entry] = ()
    failure: Result | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Task:
        return cls(
            data["action"],
            Group(**data["group"]),
            data["indices"],
            [Target(**target) for target in data["targets"]],
            options_from_json(data["options"]),
            [Entry(**entry) for entry in data["entries"]],
            data["failure"] and _result(data["failure"]),
        )


Answer = list[Result] | Diagnosis


def options_from_json(data: dict[str, Any]) -> Options:
    """Undo `dataclasses.asdict`."""
    return Options(**{**data, "ep": tuple(data["ep"])})


def answer_from_json(data: Any) -> Answer:
    """Undo what `perform_json` did to an answer."""
    if isinstance(data, list):
        return [_result(result) for result in data]
    return Diagnosis(**{**data, "result": _result(data["result"])})


def _result(data: dict[str, Any]) -> Result:
    return Result(**{**data, "target": Target(**data["target"])})


def perform_json(payload: dict[str, Any]) -> Any:
    """Perform a task in a job's process."""
    from graphcheck.ops import work

    answer = work.perform(Task.from_json(payload), work.shared_workers())
    return list(map(dataclasses.asdict, answer)) if isinstance(answer, list) else dataclasses.asdict(answer)


def plan_json(payload: dict[str, Any]) -> Any:
    """List the groups of a request, in a job's process."""
    from graphcheck.ops import plan

    return plan.plan_json(payload)


def greet_json(payload: dict[str, Any]) -> Any:
    """Load the providers where the cases will run."""
    from graphcheck.ops import work

    return work.greet(options_from_json(payload), work.shared_workers())


def warm_up() -> None:
    """Pay for the exporter's first use before a job's clock starts."""
    from graphcheck.ops import warm

    warm.export_once()
