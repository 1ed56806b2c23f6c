"""Examines one run of a dump: repeats it with the model, aligns the two, and measures the outputs.

Other candidates show their outputs first, and their layers only if need be. Most dumps mark no outputs, so
here the layers come first, and the alignment says which tensors the outputs are.
"""

from __future__ import annotations

import dataclasses

from graphcheck import layouts
from graphcheck.align.alignment import Alignment
from graphcheck.align.blame import Cause
from graphcheck.align.match.shadow import Shadow
from graphcheck.candidates.dump import aligning, outputs, runs, share
from graphcheck.candidates.dump.candidate import DumpCandidate
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.observing import begin, calibrated
from graphcheck.dumps.dump import Dump
from graphcheck.errors import InputError
from graphcheck.interface.pairing import Pairing
from graphcheck.reference.model import Case, Reference

_GIVE_THE_INPUTS = "give the inputs that the device was fed, with --inputs."


def aligned_run(reference: Reference, candidate: DumpCandidate) -> Examination[DumpCandidate]:
    """Align a dump with the model, on the dump's own inputs where it holds them, and judge its outputs."""
    run = runs.best_repetition(reference, candidate)
    aligned = aligning.aligned_dump(run.case, run.candidate)
    dump = aligned.candidate.dump
    shadow = aligned.alignment.shadow

    judged = share.judged(aligned.alignment, dump, aligned.matched)
    notices = [run.notice]
    if judged.notice:
        notices.append(judged.notice)

    if not run.on_dumped_inputs and any(_may_be_other_inputs(shadow, cause) for cause in judged.causes):
        _refuse_inputs_known_to_differ(reference, dump)
        notices.append(f"Other inputs would look like this fault too. If they may differ, {_GIVE_THE_INPUTS}")

    _note_padding(shadow, dump)
    seen = _with_measured_outputs(run.case, aligned.candidate, aligned.alignment)
    return calibrated(seen.adding(causes=judged.causes, notices=notices))


def _may_be_other_inputs(shadow: Shadow, cause: Cause) -> bool:
    """Say whether other inputs would explain a fault as well: what it reads was not seen to agree."""
    if cause.value is None:
        return share.count_agreeing(shadow) == 0
    return any(operand.dynamic and operand not in shadow.rows for operand in shadow.operands(cause.value))


def _refuse_inputs_known_to_differ(reference: Reference, dump: Dump) -> None:
    """Raise if the device's input is known to be missing, since a first layer cannot be blamed then."""
    if dump.lost_input and dump.lost_input.problem:
        why = dump.lost_input.problem.cause
        raise InputError(
            f"The dump's input is lost, and it is not the model's sample: {why}", _GIVE_THE_INPUTS
        )
    if reference.subject.made_up:
        raise InputError(
            f"{dump.path} holds no inputs, and it is not of those that were made up.", _GIVE_THE_INPUTS
        )


def _note_padding(shadow: Shadow, dump: Dump) -> None:
    """Let the dump note padding that is not zero.

    Where a file has lost its shape, only its partner tells which elements are padding.
    """
    entries = {entry.name: entry for entry in dump.entries}
    for row in shadow.rows.values():
        tensor = shadow.catalog.items[row.partner.index]
        if tensor.layout and layouts.fits(tensor.shape, tensor.layout, row.partner.shape):
            dump.unblock(entries[tensor.name], tensor.layout, row.partner.shape)


def _with_measured_outputs(
    case: Case, candidate: DumpCandidate, alignment: Alignment
) -> Examination[DumpCandidate]:
    """Return an examination of the outputs that an alignment has found, with their floors for limits."""
    by_position = outputs.in_the_dump(alignment.shadow)
    by_name = {tensor.name: tensor for tensor in by_position.values()}
    pairing = Pairing({position: tensor.name for position, tensor in by_position.items()})

    candidate = dataclasses.replace(candidate, outputs=by_name)
    observation = candidate.observe(case)
    seen = begin(case, candidate, candidate.options).adding(gaps=observation.gaps)
    seen = seen.but(observation=observation, pairing=pairing, written=alignment, alignment=alignment)
    return seen.but(outputs=seen.measured(seen.deployed, calibrate=False))
