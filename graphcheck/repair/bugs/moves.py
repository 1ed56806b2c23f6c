"""Orders the moves against a fault: by its stage, and the smallest change first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir
import torch

from graphcheck.check.screening import decides_by_values
from graphcheck.reference.model import Case
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.repair import surgery
from graphcheck.repair.bugs import blocking, equivalents, restoring, scopes, ways
from graphcheck.repair.bugs.decomposing import Depth
from graphcheck.repair.bugs.faults import Edited, Fault, Move
from graphcheck.repair.bugs.scopes import Called, Scope
from graphcheck.repair.bugs.ways import Way
from graphcheck.repair.surgery import Unfit
from graphcheck.repair.workshop import Workshop
from graphcheck.tensors.convert import to_numpy

_PLAIN = [Way("dynamo"), Way("legacy")]
_RAW = [Way("dynamo", optimize=False), Way("legacy", optimize=False)]
_DECOMPOSED = [Way("dynamo", False, decomposed=depth) for depth in (Depth.TORCH, Depth.CORE, Depth.DEFINED)]
_SCRIPTED = [Way("legacy", scripted=True)]
# Each exporter lowers some ops to newer nodes at its last opset, and to older ones at its first.
_OPSETS = [Way("dynamo", opset=18), Way("dynamo", opset=23), Way("legacy", opset=13), Way("legacy", opset=20)]
_WAYS = [*_PLAIN, *_RAW, *_DECOMPOSED, *_SCRIPTED, *_OPSETS]
_FIRST = {
    "capture": [*_PLAIN, *_SCRIPTED],
    "translation": [*_PLAIN, *_DECOMPOSED],
    "onnx-optimizer": _RAW,
    "kernel": _DECOMPOSED,
}


def against(fault: Fault, shop: Workshop, others: Sequence[Case]) -> Iterator[Move]:
    """Yield the moves. `others` are further inputs, which show what varies."""
    stage, lossy = fault.finding.stage, fault.seen.tolerance.declared.lossy
    if fault.finding.kind == "interface":
        yield from restoring.names(fault)
    if fault.finding.kind in ("interface", "state", "budget"):
        return
    if stage == "runtime-optimizer":
        yield from blocking.moves(fault, shop)
    if stage in ("export", None):
        yield from restoring.connections(fault)
        yield from restoring.constants(fault)
    if stage in ("kernel", "runtime-optimizer"):
        yield from equivalents.moves(fault)
    if shop.job.reference.graph:
        yield from _from_reference(fault, shop, whole=not lossy)
    else:
        yield from _exports(fault, shop, _near(fault, shop, others))
    if stage not in ("kernel", "runtime-optimizer"):
        yield from equivalents.moves(fault)
    if stage != "capture":  # there a factor is a number that tracing froze
        yield from restoring.factors(fault)
    if not shop.job.reference.graph:
        yield from _exports(fault, shop, _around(fault, shop, others, whole=not lossy))


def _near(fault: Fault, shop: Workshop, others: Sequence[Case]) -> Iterator[Scope]:
    name, tape = fault.finding.modules[0], fault.seen.case.tape
    inside = [step for step in tape.steps if step.site.module == name]
    decides = any(map(decides_by_values, inside))
    for target in fault.targets:
        # A tape follows a number that was read out, but holds only one side of a branch.
        numbers = {v for step in fault.cut(target)[0] for v in step.inputs}
        if decides and not all(
            set(s.inputs) <= numbers and s.inputs[0].dtype.is_floating_point
            for s in inside
            if decides_by_values(s)
        ):
            break
        if scope := _scope(
            shop, fault.finding.op or fault.place, functools.partial(scopes.of_steps, fault, target, others)
        ):
            yield scope
            break
    if name != shop.job.reference.subject.prefix:
        yield from filter(
            None, [_scope(shop, name, lambda: scopes.of_module(fault, name, shop.job.reference, others))]
        )


def _around(fault: Fault, shop: Workshop, others: Sequence[Case], *, whole: bool) -> Iterator[Scope]:
    reference, name = shop.job.reference, fault.finding.modules[0]
    while len(name := name.rpartition(".")[0]) > len(reference.subject.prefix):
        if scope := _scope(shop, name, functools.partial(scopes.of_module, fault, name, reference, others)):
            yield scope
            break
    if whole and (
        scope := _scope(shop, "the whole model", lambda: scopes.of_model(fault.seen, reference, others))
    ):
        yield scope


def _scope(shop: Workshop, label: str, make: Callable[[], Scope]) -> Scope | None:
    shop.go_on()
    try:
        return make()
    except Unfit as unfit:
        shop.note(f"cut out {label}", unfit.cause)
        return None


def _exports(fault: Fault, shop: Workshop, found: Iterator[Scope]) -> Iterator[Move]:
    first, stage = shop.start.onnx.source.exported, fault.finding.stage or ""
    used = first.exporter if first else None
    for scope in found:
        called, opset = isinstance(scope.function, Called), surgery.opset_of(fault.graph.model)
        order = dict.fromkeys([*_FIRST.get(stage, ()), *_WAYS])
        if stage == "onnx-optimizer":
            order = dict.fromkeys([*sorted(_RAW, key=lambda way: way.exporter != used), *order])
        # Tracing keeps one side of a branch, and a number that was read out, for ever.
        freezes = (
            any(map(decides_by_values, scope.steps if called else fault.seen.case.tape.steps))
            and used != "legacy"
        )
        for way in order:
            known = called and way == Way(used or "")
            traced = way.exporter == "legacy" and not way.scripted
            if not (
                known
                or way.opset == opset
                or (way.scripted and not called)
                or (traced and freezes and called)
            ):
                kind = f"{way}, {'a module' if called else 'steps'}"
                yield Move(
                    kind, f"exported {scope.label} {way}", functools.partial(_export, fault, shop, scope, way)
                )


def _export(fault: Fault, shop: Workshop, scope: Scope, way: Way, model: ir.Model) -> Edited:
    steps = [step for target in fault.targets[:2] for step in fault.cut(target)[0] if not step.moves]
    ops = [*dict.fromkeys(filter(None, [fault.finding.op, *(step.op for step in steps)]))]
    piece = ways.exported(scope, way, ops, surgery.opset_of(model), shop)
    inputs = {f"input{position}": name for position, name in enumerate(scope.inputs)}
    model, nodes = ways.spliced(model, piece, inputs, scope.outputs, scope.module, fault.tensors)
    end = max((value.index for step in scope.steps for value in step.outputs), default=-1)
    called = isinstance(scope.function, Called)
    code = way.code(scope, ops) if called or way.decomposed or not way.optimize else None
    return Edited(
        model, nodes, code, modules=[*dict.fromkeys([scope.module, *fault.finding.modules[:1]])], end=end
    )


def _from_reference(fault: Fault, shop: Workshop, *, whole: bool) -> Iterator[Move]:
    """An ONNX reference has the right nodes already."""
    rows, items, tape = fault.shadow.rows, fault.shadow.catalog.items, fault.seen.case.tape
    names = {value: items[row.partner.index].name for value, row in rows.items()}
    same = {
        v for v, row in rows.items() if items[row.partner.index].shape == v.shape and not row.partner.order
    }
    for target in (target for target in fault.targets if target in same or fault.finding.kind == "shape"):
        sound = (v for v in same if v.dynamic and v.index < target.index and rows[v].verdict.passed)
        roots = {v.name: names[v] for v in sound if v is not fault.cause.value and names[v] != names[target]}
        apply = functools.partial(_copied, fault, shop, roots, {names[target]: target})
        yield Move("reference", f"took the nodes of {fault.place} from the reference", apply)
    if whole:
        roots = {path: name for name, path in fault.seen.onnx.way.items()}
        results = {name: tape.outputs[position] for position, name in fault.seen.pairs.items()}
        yield Move(
            "whole",
            "took all nodes from the reference",
            functools.partial(_copied, fault, shop, roots, results),
        )


def _copied(
    fault: Fault, shop: Workshop, roots: dict[str, str], results: dict[str, Value], model: ir.Model
) -> Edited:
    graph, tape = shop.job.reference.graph, fault.seen.case.tape
    assert graph
    values, wanted = {v.name: v for v in tape.values if v.name in roots}, [v.name for v in results.values()]
    forms = {name: (to_numpy(torch.empty(0, dtype=v.dtype)).dtype, v.shape) for name, v in values.items()}
    if not all(name in graph.producer for name in wanted):
        raise Unfit("it lies in a branch or a loop of the reference")
    piece = ir.from_proto(graph.part(graph.needed(wanted, roots), wanted, forms))
    ir.external_data.set_base_dir(piece.graph, graph.data_dir)
    outputs = dict(zip(results, Replay().get_all(results.values()), strict=True))
    model, nodes = ways.spliced(
        model, piece, roots, outputs, fault.finding.modules[0].strip("/"), fault.tensors
    )
    return Edited(model, nodes, end=max(value.index for value in results.values()))
