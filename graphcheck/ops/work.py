"""Performs a task, in the process that has torch."""

from __future__ import annotations

import base64
import dataclasses
import functools
import importlib
import platform
import tempfile
from pathlib import Path
from typing import Any

import onnxscript
import torch

from graphcheck import pipeline
from graphcheck._version import __version__
from graphcheck.candidates.onnx.export.patches import exporter_tables_kept
from graphcheck.ops import known, model, pack, whole_repro
from graphcheck.ops.call import Builder, OpCall
from graphcheck.ops.judge import options_for
from graphcheck.ops.model import ExaminedFailure, Group, Result
from graphcheck.ops.runner import Checker
from graphcheck.ops.tasks import Answer, Task
from graphcheck.options import Options
from graphcheck.results import Finding
from graphcheck.runtime import providers
from graphcheck.runtime.client import Workers

# One set for all tasks of a job's process; the workers end with that process.
shared_workers = functools.cache(Workers)

_latest: list[tuple[tuple[Any, ...], list[Builder]]] = []


def builders_of(group: Group, seed: int) -> list[Builder]:
    """List a group's cases. The latest list is kept, because a large group comes in many tasks."""
    key = (group, group.recipe, seed)
    if not _latest or _latest[0][0] != key:
        source = importlib.import_module(f"graphcheck.ops.suites.{group.source}")
        _latest[:] = [(key, source.calls(group, seed))]
    return _latest[0][1]


def greet(options: Options, workers: Workers) -> dict[str, Any]:
    """Return the versions in use and what the providers have to say. Raises if one is missing."""
    environment = {"graphcheck": __version__, "python": platform.python_version()}
    environment |= {"torch": str(torch.__version__), "onnxscript": onnxscript.__version__}
    notices = []
    for name in options.ep:
        worker = workers.get(providers.resolve(name, options.ep_options, options.ep_python))
        if environment.setdefault("onnxruntime", worker.version) != worker.version:
            environment[f"onnxruntime for {name}"] = worker.version
        notices += worker.notices
    return {"environment": environment, "notices": notices}


def perform(task: Task, workers: Workers) -> Answer:
    """Do what the task asks."""
    builders = builders_of(task.group, task.options.seed)
    chosen = {index: builders[index] for index in task.indices if index < len(builders)}
    checker = Checker(task.group, task.options, task.entries, workers)
    if task.failure is None:
        return checker.check(chosen, task.targets)
    with exporter_tables_kept():
        call = builders[task.failure.index]()
        if task.action == "describe":
            return [
                known.accepted(task.entries, task.group, dataclasses.replace(task.failure, case=str(call)))
            ]
        diagnosis = ExaminedFailure(task.failure)
        if task.group.source == "generated":
            from graphcheck.ops.suites import generated

            call, diagnosis = generated.shrink(task.group, task.options.seed, task.failure, checker)
        return _diagnose(call, diagnosis, task.options, workers)


def _diagnose(
    call: OpCall, diagnosis: ExaminedFailure, options: Options, workers: Workers
) -> ExaminedFailure:
    """Find the stage of a mismatch, and gather a reproducer if one is wanted."""
    failure = diagnosis.result
    if failure.outcome not in (model.MISMATCH, model.REJECTED) or failure.kind in ("fusion", "kernel"):
        return diagnosis
    member = pack.prepare(failure.index, call, options.seed)
    with tempfile.TemporaryDirectory(prefix="graphcheck-ops-", ignore_cleanup_errors=True) as folder:
        options = options_for(options, member, failure.target)
        options = dataclasses.replace(options, repro=options.repro and folder)
        has_layer = failure.kind not in ("distribution", model.REJECTED)
        finding = _finding(member, failure, options, workers) if has_layer else None
        facts: dict[str, Any] = {key: getattr(finding, key, None) for key in ("stage", "hint", "workaround")}
        diagnosis = dataclasses.replace(diagnosis, **facts)
        script = Path(finding.repro) if finding and finding.repro else None
        if options.repro and not script:
            script = whole_repro.write(member, failure, options, workers)
        if script is None:
            return diagnosis
        files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in script.parent.iterdir()}
    return dataclasses.replace(diagnosis, script=script.name, files=files)


def _finding(member: pack.Ready, failure: Result, options: Options, workers: Workers) -> Finding | None:
    """Of the findings of one call, prefer one of the reported kind that has a reproducer."""
    findings = pipeline.compare(pack.subject_of([member]), options, workers=workers, depth="stages").findings
    return min(findings, key=lambda finding: (not finding.repro, finding.kind != failure.kind), default=None)
