"""Runs `ops` in the tests' own process, which spares each test the start of a job server."""

import dataclasses

import torch

from graphcheck.ops import plan, run, sweep, work
from graphcheck.ops.call import OpCall
from graphcheck.ops.model import Group, Result, Target
from graphcheck.ops.request import Request
from graphcheck.ops.rows import OpRow, OpsRun
from graphcheck.ops.runner import Checker
from graphcheck.options import Options


def run_ops(workers, *names, options=None, diagnose=False, **request):
    options = options or Options()
    groups, notices = plan.plan(Request(names, **request), options)

    def perform(task):
        return work.perform(task, workers) if diagnose or task.action == "check" else "not asked for"

    rows = sweep.sweep(groups, run.targets_of(options, ()), options, (), sweep.InProcess(perform))
    return OpsRun(rows, notices=notices)


def statuses(result):
    return {row.group.name: row.status for row in result.rows}


def row_of(*outcomes, name="add", **fields):
    """A made-up row, with one case for each outcome."""
    cpu, results = Target("cpu"), []
    for at, outcome in enumerate(outcomes):
        verdict, kind = ("runtime_failed", outcome) if outcome == "rejected" else (outcome, None)
        results.append(Result(at, cpu, verdict, f"call {at}", kind=kind, reason=f"cause {at}", **fields))
    return OpRow(Group(name, "float32"), cpu, results)


def check_calls(workers, calls, options=None, entries=(), bench=None):
    options = options or Options()
    checker = Checker(Group("op", "float32"), bench or work.bench_for(options, workers), entries)
    builders = {index: (lambda call=call: call) for index, call in enumerate(calls)}
    return checker.check(builders, run.targets_of(options, ()))


def exported_as(wrong, right, *args, **fields):
    """A call that computes one thing eagerly and another in its export."""

    def function(*args, **kwargs):
        return (wrong if torch.compiler.is_exporting() else right)(*args, **kwargs)

    return dataclasses.replace(OpCall("planted", function, args), **fields)
