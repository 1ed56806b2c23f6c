"""Finds the model's inputs that a fault comes from, because the file holds one value of each for good.

Any move but a new input would only put one frozen value in the place of another.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from graphcheck.check.probes import varying
from graphcheck.errors import InputError
from graphcheck.pipeline import Diagnosis
from graphcheck.precision import FP32
from graphcheck.reference import sampling
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value
from graphcheck.repair.bugs.faults import Fault
from graphcheck.repair.proof import Proof
from graphcheck.repair.workshop import Workshop, quietly
from graphcheck.tensors.convert import to_numpy, to_torch
from graphcheck.tensors.metrics import difference

_SAME = 100 * FP32.epsilon  # two runs of one step on equal operands, at most with other strides


def named_by(result: Diagnosis) -> tuple[str, ...]:
    """Return the inputs that a comparison's findings show to be frozen."""
    paths: list[str] = []
    for seen in result.examined:
        for cause in seen.causes:
            paths += cause.frozen
    return tuple(dict.fromkeys(paths))


def behind(fault: Fault, shop: Workshop, proof: Proof) -> tuple[str, ...]:
    """Return the Python numbers of which the file may hold another value than the samples have."""
    is_of_the_runtime = fault.cause.only_deployed or fault.finding.stage in ("kernel", "runtime-optimizer")
    # An export of ours was made with the first sample's own numbers.
    if (
        is_of_the_runtime
        or shop.start.candidate.source.exported
        or fault.finding.kind not in ("value", "shape")
    ):
        return ()

    paths = []
    with quietly():
        for path, value in fault.seen.candidate.frozen.items():
            for other in _with_other_values(fault.seen.case, path, shop.job.reference):
                if value.dtype == np.bool_:  # a flag has one other value, so the file can be asked
                    explains = proof.failure(other, fault.seen.candidate) is None
                else:
                    explains = _enters_at(fault, other)
                if explains:
                    paths.append(path)
                    break
    return tuple(paths)


def _with_other_values(case: Case, path: str, reference: Reference) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(reference.seed)
    for value in varying.other_values(to_torch(case.inputs[path]), generator):
        try:
            yield reference.run(reference.with_inputs(case.sample, {path: to_numpy(value)}), case.index)
        except InputError:  # the model does not take this value, so no file was made with it
            continue


def _enters_at(fault: Fault, other: Case) -> bool:
    """Say whether another value of a number changes the faulty result, and nothing that it is made from."""
    if not fault.seen.written:
        return False
    theirs = other.tape.by_turn()
    twins = {step: theirs.get(turn) for turn, step in fault.seen.case.tape.by_turn().items()}
    for target in fault.targets:
        operands = [value for value in fault.cut(target)[1] if value.dynamic]
        if _changes(target, twins) and not any(_changes(value, twins) for value in operands):
            return True
    return False


def _changes(value: Value, twins: dict[Step, Step | None]) -> bool:
    if value.step is None:
        return False
    twin = twins.get(value.step)
    if twin is None or len(twin.outputs) != len(value.step.outputs):
        return True
    ours = Replay().get(value)
    theirs = Replay().get(twin.outputs[value.step.outputs.index(value)])
    if ours is None or theirs is None:
        return False
    return (
        ours.shape != theirs.shape or difference(sampling.plain(ours), sampling.plain(theirs)).error > _SAME
    )
