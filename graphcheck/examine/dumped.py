"""Examines a device's dump: a candidate with no graph, which may lack layers."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
import torch

from graphcheck import layouts
from graphcheck.align import blame, sampling
from graphcheck.align.alignment import Alignment, align
from graphcheck.align.blame import Cause
from graphcheck.align.limits import Tolerance
from graphcheck.align.replay import Replay
from graphcheck.align.shadow import Shadow
from graphcheck.align.tape import span
from graphcheck.dumps.dump import Dump
from graphcheck.errors import InputError
from graphcheck.examine.cases import Case, Reference
from graphcheck.loading import trees
from graphcheck.loading.subject import Sample
from graphcheck.options import Options
from graphcheck.results import Output
from graphcheck.tensors.convert import to_torch
from graphcheck.tensors.metrics import difference, is_exact
from graphcheck.tensors.store import Store, Stored

_OPERANDS_TRIED = 16
_UNLABELLED = {5: "NC1HWC0", 6: "NDC1HWC0"}


@dataclass
class Examined:
    """A dump against the reference."""

    case: Case
    alignment: Alignment
    tolerance: Tolerance
    outputs: list[Output]
    notices: list[str]


def examine(reference: Reference, dump: Dump, options: Options) -> Examined:
    """Align a dump with the model, on the dump's own inputs where it holds them."""
    precision = dump.precision if options.precision == "auto" else options.precision
    tolerance = Tolerance(precision, "fp32", options.rtol, options.atol)
    store, samples = dump.store(), reference.subject.samples
    own = _own_inputs(reference, dump, samples[0])
    cases = [] if own is None else [(own, 0)]
    best: tuple[int, Case, Store] | None = None
    for sample, index in [*cases, *zip(samples, range(len(samples)), strict=True)]:
        try:
            case = reference.run(sample, index)
        except InputError:
            if sample is not own:
                raise
            continue
        labelled = _labelled(store, case)
        shadow = Shadow(case.tape, labelled, tolerance, {})
        for _, missed in shadow.sweep(0):
            if missed > 64 or len(shadow.rows) > 16:
                break
        agreeing = sum(value.step is not None and value.dynamic for value in shadow.rows)
        if best is None or agreeing > best[0]:
            best = (agreeing, case, labelled)
        if agreeing > 2:
            break
    assert best is not None
    _, case, store = best
    alignment = align(case.tape, store, tolerance, {}, lossy=dump.precision != "fp32")
    notices = ["The model ran on the dump's own inputs."] if case.sample is own else []
    _check_share(alignment, dump, notices)
    for cause in alignment.causes:
        cause.finding = dataclasses.replace(cause.finding, sample=case.index)
    return Examined(
        case, alignment, tolerance, _outputs(alignment.shadow, case), [*notices, *alignment.notices]
    )


def _own_inputs(reference: Reference, dump: Dump, sample: Sample) -> Sample | None:
    """Return the sample with each input replaced by the first of the dump's that can be it."""
    free = dump.inputs()
    free = [item for item in free if item.role == "input"] or free[:_OPERANDS_TRIED]
    taken = 0

    def replace(path: str, leaf: object) -> object:
        nonlocal taken
        if not isinstance(leaf, torch.Tensor):
            return leaf
        ranked = sorted(free, key=lambda item: (item.name != path, item.shape != tuple(leaf.shape)))
        for item in ranked:
            array = _as_input(item, leaf)
            if array is not None:
                free.remove(item)
                taken += 1
                return to_torch(array).to(leaf.device, leaf.dtype).contiguous()
        return leaf

    own = trees.map_inputs(replace, reference.subject, sample)
    return own if taken else None


def _as_input(item: Stored, leaf: torch.Tensor) -> np.ndarray | None:
    shape = tuple(leaf.shape)
    if is_exact(item.dtype) == leaf.is_floating_point():
        return None
    if item.layout:
        padded = layouts.padded_shape(item.shape, item.layout) or shape
        resized = (*padded[:1], *shape[1:2], *padded[2:])  # another batch or image size, with these channels
        found = (layouts.recover(item.read(), item.layout, wanted) for wanted in (shape, resized))
        return next((array for array in found if array is not None), None)
    if leaf.dim() == 4 and item.shape != shape and item.shape == (shape[0], *shape[2:], shape[1]):
        return item.read().transpose(0, 3, 1, 2)
    # The dump may be of another batch size or length; whether the model takes it shows when it runs.
    kept = 1 if leaf.dim() > 3 else -1
    similar = len(item.shape) == len(shape) > 1 and (
        not leaf.is_floating_point() or item.shape[kept] == shape[kept]
    )
    return item.read() if item.shape == shape or similar else None


def _labelled(store: Store, case: Case) -> Store:
    """Give a layout to arrays that have none, where only blocking makes them fit any of the model's tensors."""
    shapes = {value.shape for value in case.tape.values if value.dynamic}

    def label(item: Stored) -> Stored:
        if item.layout or item.shape in shapes or len(item.shape) < 4 or item.shape[-1] not in (4, 8, 16, 32):
            return item
        for layout in (_UNLABELLED.get(len(item.shape)), "FRACTAL_NZ"):
            if layout and any(len(shape) > 1 and layouts.fits(item.shape, layout, shape) for shape in shapes):
                return dataclasses.replace(item, layout=layout)
        return item

    return Store([label(item) if item.role != "constant" else item for item in store.tensors], store.outputs)


def _check_share(alignment: Alignment, dump: Dump, notices: list[str]) -> None:
    """Nothing that was not compared passes: at least half of a dump's results must align."""
    shadow, candidates = alignment.shadow, alignment.shadow.candidates
    results = [
        i for i, item in enumerate(candidates.items) if item.role == "result" and math.prod(item.shape)
    ]
    aligned = sum(candidates.claimed(i) or _is_copy(shadow, i) for i in results)
    agreeing = sum(row.verdict.passed and value.step is not None for value, row in shadow.rows.items())
    if aligned < len(results):
        notices.append(f"{aligned} of the dump's {len(results)} results aligned.")
    if 2 * aligned >= len(results) and agreeing:
        return
    alone = span([value for value in shadow.tape.outputs if value not in shadow.rows], shadow.given)[0]
    steps = [step for step in alone if not step.moves and step.outputs[0].dynamic]
    detail = f"only {aligned} of the {len(results)} results in {dump.path} align, " + (
        "and none from here on" if agreeing else "so it is of another model, other weights or other inputs"
    )
    if not agreeing or not alignment.causes:
        alignment.causes = [Cause(blame.finding_at(steps[:3], "value", math.inf, 0.0, detail))]


def _is_copy(shadow: Shadow, index: int) -> bool:
    """Say whether a result repeats an aligned one in another dtype or layout, as Cast and TransData do."""
    candidates = shadow.candidates
    nearby = sorted(shadow.rows.values(), key=lambda row: abs(row.partner.index - index))[:4]
    for row in nearby:
        if candidates.fits(index, row.partner.shape):
            array = candidates.read(row.partner)
            found = candidates.lookalikes(array, 0.02, constants=False) + candidates.transposed(
                array, [index], 0.02
            )
            if any(partner.index == index for _, partner in found):
                return True
    return False


def _outputs(shadow: Shadow, case: Case) -> list[Output]:
    """Report the outputs that the dump holds; their error is inherited, so they carry no limit."""
    outputs = []
    for value, expected in zip(case.tape.outputs, case.tape.results, strict=True):
        source = value
        while (
            source not in shadow.rows and source.step is not None and source.step.moves and source.step.inputs
        ):
            source = source.step.inputs[0]
        if source in shadow.rows:
            tensor = Replay(shadow.given).get(value)
            if tensor is not None and (actual := sampling.plain(tensor)).shape == expected.shape:
                outputs.append(Output(value.name, case.index, difference(expected, actual).error, None))
    return outputs
