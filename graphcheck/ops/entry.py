"""The functions that a run sends to a job's process. They import torch only once they are there."""

from __future__ import annotations

import dataclasses
from typing import Any

from graphcheck.errors import GraphcheckError, InputError
from graphcheck.ops.request import Request
from graphcheck.ops.tasks import Task, options_from_json


def perform_json(payload: dict[str, Any]) -> Any:
    """Perform a task."""
    from graphcheck.ops import work

    answer = work.perform(Task.from_json(payload), work.shared_workers(), is_isolated=True)
    return list(map(dataclasses.asdict, answer)) if isinstance(answer, list) else dataclasses.asdict(answer)


def plan_json(payload: dict[str, Any]) -> dict[str, Any]:
    """List the groups of a request. An error must come back with its exit status."""
    from graphcheck.ops import plan

    try:
        groups, notices = plan.plan(Request(**payload["request"]), options_from_json(payload["options"]))
    except GraphcheckError as error:
        return {"error": [error.cause, error.next_step], "wrong_input": isinstance(error, InputError)}
    return {"groups": [dataclasses.asdict(group) for group in groups], "notices": notices}


def greet_json(payload: dict[str, Any]) -> Any:
    """Load the providers where the cases will run."""
    from graphcheck.ops import work

    return work.greet(options_from_json(payload), work.shared_workers(), is_isolated=True)


def warm_up() -> None:
    """Pay for the exporter's first use before a job's clock starts."""
    from graphcheck.candidates.onnx.export import warm

    warm.export_once()
