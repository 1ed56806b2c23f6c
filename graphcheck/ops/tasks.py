"""The units of work of a run, and their form as JSON for another process. Imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphcheck.ops.known import KnownFailure
from graphcheck.ops.model import ExaminedFailure, Group, Result, Target
from graphcheck.options import Options


@dataclass(frozen=True)
class Task:
    """Some cases of a group."""

    action: str  # "check"; "diagnose" one failure; or "describe" the case that took its process with it
    group: Group
    indices: Sequence[int]
    targets: Sequence[Target]
    options: Options
    entries: Sequence[KnownFailure] = ()
    failure: Result | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Task:
        return cls(
            data["action"],
            Group(**data["group"]),
            data["indices"],
            [Target(**target) for target in data["targets"]],
            options_from_json(data["options"]),
            [KnownFailure(**entry) for entry in data["entries"]],
            data["failure"] and _result(data["failure"]),
        )


Answer = list[Result] | ExaminedFailure


def options_from_json(data: dict[str, Any]) -> Options:
    """Undo `dataclasses.asdict`."""
    return Options(**{**data, "ep": tuple(data["ep"])})


def answer_from_json(data: Any) -> Answer:
    """Undo what `entry.perform_json` did to an answer."""
    if isinstance(data, list):
        return [_result(result) for result in data]
    return ExaminedFailure(**{**data, "result": _result(data["result"])})


def _result(data: dict[str, Any]) -> Result:
    return Result(**{**data, "target": Target(**data["target"])})
