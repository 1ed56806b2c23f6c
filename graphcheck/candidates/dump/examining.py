"""Observes a dump: how much of it aligns with the model, and which of its tensors are the outputs."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterator

import numpy as np

from graphcheck import layouts
from graphcheck.align import blame
from graphcheck.align.alignment import Alignment, align
from graphcheck.align.blame import Cause, strays
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.search import resync
from graphcheck.candidates.dump import runs, share
from graphcheck.candidates.dump.candidate import DumpCandidate
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.observing import begin, calibrated
from graphcheck.dumps.dump import Dump
from graphcheck.errors import InputError
from graphcheck.interface.pairing import Pairing
from graphcheck.precision import POLICIES
from graphcheck.reference import kinds, sampling
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.tensors.metrics import as_real, is_exact
from graphcheck.tensors.trace import Traced

_ROUNDED_COPY = 0.02  # of a tensor's norm, which rounding to 8 bits changes by less


def aligned_run(reference: Reference, candidate: DumpCandidate) -> Examination[DumpCandidate]:
    """Align a dump with the model, on the dump's own inputs where it holds them, and judge its outputs."""
    case, candidate, own_inputs, notice = runs.repeated(reference, candidate)
    alignment, aligned = _aligned(case, candidate)
    # Where a layer's last op is lost, the one before it may take its place, and be all that differs.
    for name in _blamed(alignment) & candidate.dump.unfinished.keys():
        rest = dataclasses.replace(candidate, dump=candidate.dump.setting_aside(name))
        again = _aligned(case, rest)
        if len(again[0].causes) < len(alignment.causes):
            candidate, (alignment, aligned) = rest, again
    dump = candidate.dump
    causes, said = _check_share(alignment, dump, aligned)
    if not own_inputs and any(_is_first(alignment.shadow, cause) for cause in causes):
        said.append(_about_inputs(reference, dump))
    _note_padding(alignment.shadow, dump)
    outputs = dict(_outputs(alignment.shadow))
    candidate = dataclasses.replace(candidate, outputs={tensor.name: tensor for tensor in outputs.values()})
    observation = candidate.observe(case)
    seen = begin(case, candidate, candidate.options)
    seen = seen.adding(causes=causes, notices=[notice, *said], gaps=observation.gaps)
    pairing = Pairing({position: tensor.name for position, tensor in outputs.items()})
    seen = seen.but(observation=observation, pairing=pairing, written=alignment, alignment=alignment)
    return calibrated(seen.but(outputs=seen.measured(seen.deployed, calibrate=False)))


def _aligned(case: Case, candidate: DumpCandidate) -> tuple[Alignment, set[str]]:
    """Return the alignment, and the names of the results that it explains."""
    dump, trace, tolerance = candidate.dump, candidate.trace(case), candidate.tolerance
    lossy = POLICIES[dump.precision].lossy
    alignment = align(case.tape, trace, tolerance, {}, lossy=lossy)
    aligned = share.aligned(alignment.shadow, dump)
    # No later layer can confirm a fault in the last one; that it is the model's output has to.
    if ends := _unpaired_outputs(alignment.shadow, dump, aligned):
        again = align(case.tape, trace, tolerance, ends, lossy=lossy)
        if len(again.causes) > len(alignment.causes):
            alignment, aligned = again, share.aligned(again.shadow, dump)
    if not alignment.causes and (stray := strays.first_stray(alignment.shadow)):
        alignment = dataclasses.replace(alignment, causes=(stray,))
    return alignment, aligned


def _blamed(alignment: Alignment) -> set[str]:
    """Name the tensors of the findings, and their copies among the operands."""
    catalog = alignment.shadow.catalog
    families = (catalog.family[cause.row.partner.index] for cause in alignment.causes if cause.row)
    return {catalog.items[index].name for family in families for index in catalog.members[family]}


def _is_first(shadow: Shadow, cause: Cause) -> bool:
    """Say whether other inputs would explain a fault as well: nothing that it reads was seen to agree."""
    if cause.value is None:
        return not runs.agreeing(shadow)
    return any(value.dynamic and value not in shadow.rows for value in shadow.operands(cause.value))


def _about_inputs(reference: Reference, dump: Dump) -> str:
    """Refuse to blame a first layer whose input is known to be missing, and warn where it may be."""
    advice = "give the inputs that the device was fed, with --inputs."
    if dump.lost_input and dump.lost_input.problem:
        cause = dump.lost_input.problem.cause
        raise InputError(f"The dump's input is lost, and it is not the model's sample: {cause}", advice)
    if reference.subject.made_up:
        raise InputError(f"{dump.path} holds no inputs, and it is not of those that were made up.", advice)
    return f"Other inputs would look like this fault too. If they may differ, {advice}"


def _source(shadow: Shadow, output: Value) -> Value:
    """Follow an output back through views, to a paired value if there is one."""
    while output not in shadow.rows and output.step is not None and output.step.moves and output.step.inputs:
        output = output.step.inputs[0]
    return output


def _unpaired_outputs(shadow: Shadow, dump: Dump, aligned: set[str]) -> dict[int, str]:
    """Pair the model's outputs with the dump's last results, if one of each has found no partner."""
    catalog, names = shadow.catalog, [entry.name for entry in dump.results if entry.load]
    taken = aligned | dump.steps_towards(aligned) - {*dump.outputs}
    last = max((catalog.position[name] for name in names if name in aligned), default=-1)
    spare = [name for name in dump.outputs or names[::-1] if name in catalog.position and name not in taken]
    used = {step for value in shadow.rows for step in shadow.span(value)}

    def may_be(name: str, output: Value) -> bool:
        if name in dump.outputs or catalog.position[name] > last:
            ends_the_dump = name == names[-1] and not dump.outputs
            is_last_layer = ends_the_dump and _can_only_be(shadow, catalog.position[name], output)
            return is_last_layer or _may_be(shadow, name, output, name in dump.outputs)
        # One of several heads ends before the others do. An output that a later layer bears out is no head.
        source, index = _source(shadow, output), catalog.position[name]
        head = source.step not in used and index > max(shadow.roots(source), default=-1)
        return head and catalog.fits(index, output.shape)

    pairs, news = {}, False
    for position, output in enumerate(shadow.tape.outputs):
        if row := shadow.rows.get(_source(shadow, output)):
            if row.partner.order is None and _source(shadow, output).shape == output.shape:
                pairs[position] = catalog.items[row.partner.index].name
        elif name := next((name for name in spare if may_be(name, output)), None):
            spare.remove(name)
            pairs[position], news = name, True
    return pairs if news else {}


def _may_be(shadow: Shadow, name: str, output: Value, marked: bool) -> bool:
    """So may a tensor that fits nothing else, if one layer was left to run and only one axis differs."""
    catalog, steps = shadow.catalog, shadow.span(output)
    index = catalog.position[name]
    if marked or catalog.fits(index, output.shape):
        return True
    shape, others = catalog.items[index].shape, (v for step in steps for v in (*step.inputs, *step.outputs))
    resized = len(shape) == len(output.shape) and sum(map(operator.ne, shape, output.shape)) == 1
    last = resized and kinds.count_products(steps) <= 1
    return last and not any(catalog.fits(index, value.shape) for value in others if value.dynamic)


def _can_only_be(shadow: Shadow, index: int, output: Value) -> bool:
    """Say whether the tensor that ends a dump is the last layer's, whatever its size.

    All that the layer reads has been found, so a dump that was cut short could only end with a step on the
    layer's way: one of its own results, a copy of an operand, or a scale.
    """
    item, steps = shadow.catalog.items[index], shadow.span(output)
    busy = [step for step in steps if not step.moves and step.outputs[0].dynamic]
    if not busy or math.prod(item.shape) < 2 or is_exact(item.dtype) == output.dtype.is_floating_point:
        return False
    # Any other op may be taken apart into reductions, which drop an axis.
    starts_with_its_product = kinds.is_product(busy[0]) and kinds.count_products(steps) == 1
    is_lone_op = len(busy) == 1 and len(item.shape) == len(output.shape)
    if not (starts_with_its_product or is_lone_op):
        return False
    if any(shadow.catalog.fits(index, value.shape) for step in busy for value in step.outputs):
        return False
    operands = Replay(shadow.given).get_all([value for step in busy for value in step.inputs])
    return not any(_holds_the_same(sampling.plain(t), item.read()) for t in operands if t is not None)


def _holds_the_same(operand: np.ndarray, array: np.ndarray) -> bool:
    """Say whether an array has an operand's elements, in any order, rounded or padded with zeros."""
    norm = float(np.linalg.norm(as_real(operand).ravel()))
    other = float(np.linalg.norm(as_real(array).ravel()))
    return array.size >= operand.size and abs(other - norm) <= _ROUNDED_COPY * norm


def _check_share(alignment: Alignment, dump: Dump, aligned: set[str]) -> tuple[tuple[Cause, ...], list[str]]:
    """Nothing that was not compared passes: at least half of a dump's results must align."""
    shadow, results = alignment.shadow, share.counted(dump)
    explained = aligned | dump.steps_towards(aligned)
    alone = [entry.name for entry in results if entry.name not in explained]
    agreeing, part = (
        runs.agreeing(shadow),
        f"{len(results) - len(alone)} of the dump's {len(results)} results",
    )
    if len(alignment.causes) > 2 and not resync.sound_products(shadow):
        agreeing, alone = 0, [entry.name for entry in results]  # only what has no weights agrees
    if (2 * len(alone) <= len(results) and agreeing) or (alignment.causes and (agreeing or not alone)):
        return alignment.causes, [f"{part} aligned; the first that did not is {name}." for name in alone[:1]]
    # What was lost might have made up the half, and a copy of the input shows nothing.
    if not alignment.causes and dump.unread and 2 * len(alone) <= len(results) + dump.lost_results:
        raise dump.nothing_compared()
    if not (alignment.causes or alone):
        raise InputError(
            f"{dump.path} holds no result that the model computes, so there is nothing to compare.",
            "dump some of the layers.",
        )
    unpaired = shadow.span(*(value for value in shadow.tape.outputs if value not in shadow.rows))
    steps = [step for step in unpaired if not step.moves and step.outputs[0].dynamic]
    detail = (
        f"only {part} align; the first that does not is {alone[0]}"
        if agreeing
        else f"no layer of {dump.path} agrees, so it is of another model, other weights or other inputs"
    )
    return (Cause(blame.finding_at(steps[: blame.MOST_MODULES], "value", math.inf, 0.0, detail)),), []


def _note_padding(shadow: Shadow, dump: Dump) -> None:
    """Where a file has lost its shape, only its partner tells what is padding."""
    entries = {entry.name: entry for entry in dump.entries}
    for row in shadow.rows.values():
        item = shadow.catalog.items[row.partner.index]
        if item.layout and layouts.fits(item.shape, item.layout, row.partner.shape):
            dump.unblock(entries[item.name], item.layout, row.partner.shape)


def _outputs(shadow: Shadow) -> Iterator[tuple[int, Traced]]:
    """Yield the outputs that the dump holds, as the model's last views arrange them."""
    for position, value in enumerate(shadow.tape.outputs):
        source = _source(shadow, value)
        if source in shadow.rows and (tensor := Replay(shadow.given).get(value)) is not None:
            array, name = sampling.plain(tensor), shadow.catalog.items[shadow.rows[source].partner.index].name
            shared = any(_source(shadow, other) is source for other in shadow.tape.outputs[:position])
            yield (
                position,
                Traced(f"{name} as {value.name}" if shared else name, array.shape, array.dtype, array.view),
            )
