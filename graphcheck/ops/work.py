"""Performs a task, in the process that has torch."""

from __future__ import annotations

import base64
import dataclasses
import functools
import importlib
import platform
from pathlib import Path
from typing import Any

import torch

from graphcheck import disk, time_limits
from graphcheck._version import __version__
from graphcheck.candidates import registry
from graphcheck.candidates.onnx.kind import OnnxKind
from graphcheck.ops import known, model, pack
from graphcheck.ops.bench import Bench
from graphcheck.ops.call import Builder, OpCall
from graphcheck.ops.model import ExaminedFailure, Group
from graphcheck.ops.onnx.bench import OnnxBench
from graphcheck.ops.runner import Checker
from graphcheck.ops.tasks import Answer, Task
from graphcheck.options import Options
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


def bench_for(options: Options, workers: Workers, *, is_isolated: bool = False) -> Bench:
    """Return the runtime that the options name."""
    if isinstance(registry.kind_for(options, workers), OnnxKind):
        return OnnxBench(options, workers, is_isolated=is_isolated)
    return Bench(options, workers, is_isolated=is_isolated)


def greet(options: Options, workers: Workers, *, is_isolated: bool = False) -> dict[str, Any]:
    """Return the versions in use and what the runtime has to say. Raises if it is missing."""
    greeting = bench_for(options, workers, is_isolated=is_isolated).greet()
    environment = {"graphcheck": __version__, "python": platform.python_version()}
    environment["torch"] = str(torch.__version__)
    return {"environment": environment | greeting.versions, "notices": greeting.notices}


def perform(task: Task, workers: Workers, *, is_isolated: bool = False) -> Answer:
    """Do what the task asks. The death of a process that `is_isolated` costs only its task."""
    with time_limits.for_runs(task.options.timeout):
        return _perform(task, workers, is_isolated=is_isolated)


def _perform(task: Task, workers: Workers, *, is_isolated: bool) -> Answer:
    builders = builders_of(task.group, task.options.seed)
    chosen = {index: builders[index] for index in task.indices if index < len(builders)}
    bench = bench_for(task.options, workers, is_isolated=is_isolated)
    checker = Checker(task.group, bench, task.entries)
    if task.failure is None:
        return checker.check(chosen, task.targets)

    call = checker.built(builders[task.failure.index])
    if task.action == "describe":
        return [known.accepted(task.entries, task.group, dataclasses.replace(task.failure, case=str(call)))]
    diagnosis = ExaminedFailure(task.failure)
    if task.group.source == "generated":
        from graphcheck.ops.suites import generated

        call, diagnosis = generated.shrink(task.group, task.options.seed, task.failure, checker)
    return _diagnose(call, diagnosis, task.options, bench)


def _diagnose(call: OpCall, diagnosis: ExaminedFailure, options: Options, bench: Bench) -> ExaminedFailure:
    """Find the stage of a mismatch, and gather a reproducer if one is wanted."""
    failure = diagnosis.result
    if failure.outcome not in (model.MISMATCH, model.REJECTED) or failure.kind in ("fusion", "kernel"):
        return diagnosis
    member = pack.prepare(failure.index, call, options.seed)
    with disk.scratch_folder() as folder:
        diagnosis = bench.examine(member, diagnosis, folder if options.repro else None)
        if diagnosis.repro is None:
            return diagnosis
        script = Path(diagnosis.repro)
        files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in script.parent.iterdir()}
    return dataclasses.replace(diagnosis, script=script.name, files=files, repro=None)
