"""Orders the moves against a fault: by its stage, and the smallest change first.

The idea: the stage names the tool that made the fault, so the moves that avoid that tool come first. The
stage may be unknown, and such a move may fail, so most of the others follow. Edits of single nodes come
before exports, and an export of the faulty steps comes before one of their module or of the whole model.

Moves are yielded one at a time, and the search stops at the first that holds. So a larger part of the model
is cut out only when its turn has come.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from graphcheck.reference.model import Case
from graphcheck.repair.bugs.fault import RUNTIME_STAGES, SOURCE_STAGES, Fault
from graphcheck.repair.bugs.moves import (
    barriers,
    connections,
    constants,
    equivalent_nodes,
    factors,
    new_inputs,
    port_names,
    reference_nodes,
)
from graphcheck.repair.bugs.moves.move import Move
from graphcheck.repair.bugs.moves.new_exports import NewExports
from graphcheck.repair.bugs.ways import Depth, Way
from graphcheck.repair.workshop import Workshop

_PLAIN = [Way("dynamo"), Way("legacy")]
_UNOPTIMIZED = [Way("dynamo", optimize=False), Way("legacy", optimize=False)]
_DECOMPOSED = [Way("dynamo", optimize=False, decomposed=depth) for depth in Depth]
_SCRIPTED = [Way("legacy", scripted=True)]
# Each exporter lowers some ops to newer nodes at its last opset, and to older ones at its first.
_AT_OTHER_OPSETS = [
    Way("dynamo", opset=18),
    Way("dynamo", opset=23),
    Way("legacy", opset=13),
    Way("legacy", opset=20),
]
_ALL_WAYS = [*_PLAIN, *_UNOPTIMIZED, *_DECOMPOSED, *_SCRIPTED, *_AT_OTHER_OPSETS]
_MOST_UNLIKELY = 4  # moves on single nodes, where the stage says that no kernel is at fault


def moves_against(
    fault: Fault, shop: Workshop, others: Sequence[Case], uncapturable: set[str]
) -> Iterator[Move]:
    """Yield the moves against a fault, the likeliest first.

    Args:
        others: Further inputs, which show what varies.
        uncapturable: The labels of the scopes that torch.export has refused. A move adds to it.
    """
    if fault.finding.stage == "inputs":  # the user's `to_onnx_inputs` is at fault, and not the file
        return
    reference_graph = shop.job.reference.graph
    # Somebody's low-precision file would come back in float, if all of it were replaced.
    may_replace_all = not (fault.seen.tolerance.declared.lossy and shop.first_sample.candidate.source.foreign)

    if fault.cause.frozen:
        if may_replace_all and not reference_graph:
            yield from new_inputs.moves(fault, shop, others)
        return
    if fault.finding.kind == "interface":
        yield from port_names.moves(fault)
        return
    if fault.finding.kind == "state":  # no graph keeps state between calls
        return
    if fault.is_over_budget and not may_replace_all:  # it has no faulty part to replace
        return
    if not fault.seen.written:  # every further move needs the graph's tensors
        return

    yield from _likely_edits(fault, shop)
    if reference_graph:
        yield from reference_nodes.moves(fault, reference_graph, may_replace_all=may_replace_all)
    else:
        exports = NewExports(fault, shop, others, uncapturable, may_replace_all=may_replace_all)
        yield from _exports_and_unlikely_edits(fault, exports)


def _likely_edits(fault: Fault, shop: Workshop) -> Iterator[Move]:
    """Yield the moves that export nothing, and that the fault's stage calls for."""
    stage = fault.finding.stage
    if stage == "runtime-optimizer":
        yield from barriers.moves(fault, shop)
    if stage in ("export", None) and not fault.seen.refusal:
        yield from connections.moves(fault)
        yield from constants.moves(fault)
    if stage in RUNTIME_STAGES:
        yield from equivalent_nodes.moves(fault)


def _exports_and_unlikely_edits(fault: Fault, exports: NewExports) -> Iterator[Move]:
    """Yield the exports of ever larger parts, with the remaining edits between them."""
    stage = fault.finding.stage
    is_frozen_size = fault.sound is not None and stage in SOURCE_STAGES
    likely_ways = _likely_ways("capture" if is_frozen_size else stage, exports.first_exporter)
    other_ways = [way for way in _ALL_WAYS if way not in likely_ways]

    yield from exports.moves(exports.near_scopes, likely_ways)
    if is_frozen_size:  # the number may have been taken outside the module, and no opset changes that
        yield from exports.moves(exports.wider_scopes, likely_ways)
    if stage != "capture":  # there a factor is a number that tracing froze
        yield from factors.moves(fault)
    yield from exports.moves(exports.near_scopes, other_ways)
    if stage != "capture" and stage not in RUNTIME_STAGES:
        yield from itertools.islice(equivalent_nodes.moves(fault), _MOST_UNLIKELY)
    yield from exports.moves(exports.wider_scopes, [*likely_ways, *other_ways])


def _likely_ways(stage: str | None, first_exporter: str | None) -> list[Way]:
    """Return the ways to export that avoid a stage."""
    if stage == "capture":
        return [*_PLAIN, *_SCRIPTED]
    if stage == "translation":
        return [*_PLAIN, *_DECOMPOSED]
    if stage == "onnx-optimizer":  # the exporter that made the file comes first
        return sorted(_UNOPTIMIZED, key=lambda way: way.exporter != first_exporter)
    if stage == "kernel":
        return _DECOMPOSED
    return _PLAIN
