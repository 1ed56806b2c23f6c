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
from graphcheck.export import export
from graphcheck.ops import known, model, pack, random_repro
from graphcheck.ops.call import Builder, Call
from graphcheck.ops.judge import feeds_of, options_for
from graphcheck.ops.model import Diagnosis, Group, Result
from graphcheck.ops.runner import Checker
from graphcheck.ops.tasks import Answer, Task
from graphcheck.ops.warm import exporter_tables_kept
from graphcheck.options import Options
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
        diagnosis = Diagnosis(task.failure)
        if task.group.source == "generated":
            from graphcheck.ops.suites import generated

            call, diagnosis = generated.shrink(task.group, task.options.seed, task.failure, checker)
        return _diagnose(call, diagnosis, task.options, workers)


def _diagnose(call: Call, diagnosis: Diagnosis, options: Options, workers: Workers) -> Diagnosis:
    """Find the stage of a mismatch, and gather its reproducer if one is wanted."""
    failure = diagnosis.result
    if failure.verdict != model.MISMATCH or failure.kind in ("fusion", "kernel"):
        return diagnosis
    member = pack.prepare(failure.index, call, options.seed)
    with tempfile.TemporaryDirectory(prefix="graphcheck-ops-") as name:
        folder = Path(name)
        options = options_for(options, member, failure.target)
        options = dataclasses.replace(options, repro=options.repro and folder)
        if failure.kind == "distribution":
            facts = _of_draws(member, options, folder)
        else:
            facts = _of_values(member, failure, options, workers)
        paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and options.repro]
        files = {
            path.relative_to(folder).as_posix(): base64.b64encode(path.read_bytes()).decode()
            for path in paths
        }
        script = next((path for path in files if path.endswith(".py")), None)
    return dataclasses.replace(diagnosis, **facts, script=script, files=files)


def _of_values(member: pack.Ready, failure: Result, options: Options, workers: Workers) -> dict[str, Any]:
    findings = pipeline.compare(pack.subject_of([member]), options, workers=workers, depth="stages").findings
    if not findings:
        return {}
    finding = next((finding for finding in findings if finding.kind == failure.kind), findings[0])
    return {"stage": finding.stage, "hint": finding.hint, "workaround": finding.workaround}


def _of_draws(member: pack.Ready, options: Options, folder: Path) -> dict[str, Any]:
    if options.repro:
        subject = pack.subject_of([member])
        exported = export(subject, options, folder)
        random_repro.write(member, exported.path, feeds_of(subject, exported), options)
    return {}
