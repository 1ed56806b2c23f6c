"""Finds the model's inputs that a fault comes from, because the file holds one value of each for good.

Any move but a new input would only put one frozen value in the place of another.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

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
from graphcheck.repair.bugs.fault import RUNTIME_STAGES, Fault
from graphcheck.repair.proof import Proof
from graphcheck.repair.workshop import Workshop, quietly
from graphcheck.tensors.convert import to_numpy, to_torch
from graphcheck.tensors.metrics import difference

_UNCHANGED = 100 * FP32.epsilon  # two runs of one step on equal operands, at most with other strides


def named_by(diagnosis: Diagnosis) -> tuple[str, ...]:
    """Return the inputs that a comparison's findings show to be frozen."""
    paths: list[str] = []
    for seen in diagnosis.examined:
        for cause in seen.causes:
            paths += cause.frozen
    return tuple(dict.fromkeys(paths))


def numbers_behind(fault: Fault, shop: Workshop, proof: Proof) -> tuple[str, ...]:
    """Return the Python numbers of which the file may hold another value than the samples have."""
    if fault.cause.only_deployed or fault.finding.stage in RUNTIME_STAGES:
        return ()
    if shop.first_sample.candidate.source.exported:  # graphcheck made it, with the first sample's own numbers
        return ()
    if fault.finding.kind not in ("value", "shape"):
        return ()

    paths = []
    with quietly():
        for path in fault.seen.candidate.frozen:
            if _explains(fault, path, shop.reference_of(fault.seen.case), proof):
                paths.append(path)
    return tuple(paths)


def _explains(fault: Fault, path: str, reference: Reference, proof: Proof) -> bool:
    """Say whether another value of a frozen number would give the model this fault's result."""
    candidate = fault.seen.candidate
    is_a_flag = candidate.frozen[path].dtype == np.bool_
    for other in _runs_with_other_values(fault.seen.case, path, reference):
        if is_a_flag:  # it has just one other value, so the file can be asked
            if proof.failure(other, candidate) is None:
                return True
        elif _enters_at(fault, other):
            return True
    return False


def _runs_with_other_values(case: Case, path: str, reference: Reference) -> Iterator[Case]:
    """Yield the model's runs on the same sample, each with another value of one number."""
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
    other_steps = other.tape.by_turn()
    twins = {step: other_steps.get(turn) for turn, step in fault.seen.case.tape.by_turn().items()}
    for target in fault.targets:
        operands = [value for value in fault.span_to(target).roots if value.dynamic]
        if _has_changed(target, twins) and not any(_has_changed(operand, twins) for operand in operands):
            return True
    return False


def _has_changed(value: Value, twins: Mapping[Step, Step | None]) -> bool:
    """Say whether a value is another in a second run. `twins` gives that run's step for each of the first."""
    if value.step is None:
        return False
    twin = twins.get(value.step)
    if twin is None or len(twin.outputs) != len(value.step.outputs):
        return True
    before = Replay().get(value)
    after = Replay().get(twin.outputs[value.step.outputs.index(value)])
    if before is None or after is None:
        return False
    if before.shape != after.shape:
        return True
    return difference(sampling.plain(before), sampling.plain(after)).error > _UNCHANGED
