"""A whole run of `graphcheck ops`, from a process that imports no torch."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import itertools
from collections.abc import Sequence
from typing import Any

from graphcheck import progress
from graphcheck.errors import InputError, RunError
from graphcheck.jobs import Runner
from graphcheck.jobs.runner import PRELOAD
from graphcheck.ops import entry, repros, sweep
from graphcheck.ops.known import KnownFailure
from graphcheck.ops.model import Group, Target
from graphcheck.ops.request import Request, is_on_a_device, providers_of
from graphcheck.ops.rows import OpsRun
from graphcheck.options import ONNXRUNTIME, Options
from graphcheck.runtime import default_build, providers

_EXTRA = ("expecttest", "hypothesis", "scipy")
_NO_LIMIT = 1e9  # seconds for one run: each job has a limit of its own, past which its case is a result
_START_SECONDS = 60  # on a device, the first case after a crash also imports torch and starts the driver


@dataclasses.dataclass(frozen=True)
class Machines:
    """Where the work is done."""

    jobs: int = 1
    timeout: float = 120
    scheduler: str | None = None
    resources: dict[str, float] | None = None


def with_short_names(options: Options) -> Options:
    """Return the options with each provider named once, in one spelling."""
    if options.runtime != ONNXRUNTIME:
        return dataclasses.replace(options, device=options.device and options.device.strip().lower())
    resolved = [providers.named_by(options, name) for name in options.ep]
    names = [p.short if p.short in [known.short for known in providers.TABLE] else p.name for p in resolved]
    return dataclasses.replace(options, ep=tuple(dict.fromkeys(names)))


def targets_of(options: Options, threads: Sequence[int]) -> list[Target]:
    """Return each provider with each number of threads."""
    if threads and options.runtime != ONNXRUNTIME:
        raise InputError(f"--threads is not for the runtime {options.runtime}.", "leave one of them out.")
    counts: list[int | None] = list(dict.fromkeys(threads)) or [None]
    return [Target(*pair) for pair in itertools.product(providers_of(options), counts)]


def list_groups(request: Request, options: Options) -> list[Group]:
    """Return what a run would check."""
    with _runner(request, options, Machines()) as runner:
        return _plan(runner, request, with_short_names(options))[0]


def run(
    request: Request,
    options: Options,
    threads: Sequence[int],
    entries: Sequence[KnownFailure],
    machines: Machines,
) -> OpsRun:
    """Check all that the request names."""
    # Each operator brings its own samples, and it is the provider's own arithmetic that is tested.
    options = dataclasses.replace(with_short_names(options), probe=False, round_fp16=False)
    options = dataclasses.replace(options, timeout=_NO_LIMIT)
    targets = targets_of(options, threads)
    with contextlib.ExitStack() as stack:
        runner = stack.enter_context(_runner(request, options, machines))
        progress.step("loading torch and the providers")
        facts = _single(runner, entry.greet_json, dataclasses.asdict(options), machines.resources)
        # Only this machine is sure to have the user's files.
        planner = stack.enter_context(_runner(request, options, Machines())) if machines.scheduler else runner
        groups, notices = _plan(planner, request, options)
        timeout = machines.timeout + (_START_SECONDS if is_on_a_device(options) else 0)
        executor = sweep.InJobs(runner, timeout, machines.resources)
        rows = sweep.sweep(groups, targets, options, entries, executor)
    if options.repro:
        repros.write(rows, options.repro)
    notices += [
        f"{row.group.name} was not examined alone: {row.unexamined}" for row in rows if row.unexamined
    ]
    return OpsRun(rows, entries, facts["environment"], facts["notices"] + notices, options.strict)


def _runner(request: Request, options: Options, machines: Machines) -> Runner:
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise RunError(f"`ops` needs {', '.join(missing)}.", 'run `pip install ".[ops]"` in the clone.')
    # What is loaded before the fork is still there after a crash, and counts against no time limit.
    preload = [*PRELOAD, "graphcheck.ops.plan"]
    if request.uses_opinfo:
        preload.append("torch.testing._internal.common_methods_invocations")
    if is_on_a_device(options):  # an import may start the device's driver, which no fork can then use
        preload = []
    if options.runtime == ONNXRUNTIME and options.ep_python is None and machines.scheduler is None:
        default_build.provide()  # here, where the user is told, and no case's time runs
    warm_up = entry.warm_up if options.runtime == ONNXRUNTIME else None
    return Runner(
        jobs=machines.jobs, scheduler=machines.scheduler, preload=preload, warm_up=warm_up, reuse=True
    )


def _plan(runner: Runner, request: Request, options: Options) -> tuple[list[Group], list[str]]:
    progress.step("listing the cases")
    payload = {"request": dataclasses.asdict(request), "options": dataclasses.asdict(options)}
    plan = _single(runner, entry.plan_json, payload)
    if "error" in plan:
        raise (InputError if plan["wrong_input"] else RunError)(*plan["error"])
    return [Group(**group) for group in plan["groups"]], plan["notices"]


def _single(runner: Runner, function: Any, payload: Any, resources: dict[str, float] | None = None) -> Any:
    ((_, job),) = runner.run(function, [payload], resources=resources)
    if not job.ok:
        raise RunError(job.message)
    return job.value
