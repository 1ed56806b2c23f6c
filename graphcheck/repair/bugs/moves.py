"""Orders the moves against a fault: by its stage, and the smallest change first."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from graphcheck.align.blame import MOST_MODULES
from graphcheck.errors import first_line
from graphcheck.graph.names import module_of
from graphcheck.outputs.unrecorded import decides_by_values
from graphcheck.reference import kinds
from graphcheck.reference.model import Case
from graphcheck.repair import surgery
from graphcheck.repair.bugs import blocking, copying, equivalents, restoring, scopes, unfreezing, ways
from graphcheck.repair.bugs.decomposing import Depth
from graphcheck.repair.bugs.faults import Edited, Fault, Move
from graphcheck.repair.bugs.scopes import Called, Scope
from graphcheck.repair.bugs.ways import Way
from graphcheck.repair.surgery import Unfit
from graphcheck.repair.workshop import Workshop

_PLAIN = [Way("dynamo"), Way("legacy")]
_RAW = [Way("dynamo", optimize=False), Way("legacy", optimize=False)]
_DECOMPOSED = [Way("dynamo", False, decomposed=depth) for depth in Depth]
_SCRIPTED = [Way("legacy", scripted=True)]
# Each exporter lowers some ops to newer nodes at its last opset, and to older ones at its first.
_OPSETS = [Way("dynamo", opset=18), Way("dynamo", opset=23), Way("legacy", opset=13), Way("legacy", opset=20)]
_WAYS = [*_PLAIN, *_RAW, *_DECOMPOSED, *_SCRIPTED, *_OPSETS]
_MOST_UNLIKELY = 4  # moves on single nodes, where the stage says that no kernel is at fault
_LIKELY = {"capture": [*_PLAIN, *_SCRIPTED], "translation": [*_PLAIN, *_DECOMPOSED], "kernel": _DECOMPOSED}


def against(fault: Fault, shop: Workshop, others: Sequence[Case]) -> Iterator[Move]:
    """Yield the moves. `others` are further inputs, which show what varies."""
    stage = fault.finding.stage
    if stage == "inputs":  # the file is not at fault
        return
    whole = not (
        fault.seen.tolerance.declared.lossy and shop.start.candidate.source.foreign
    )  # it would be float
    if fault.cause.frozen:
        if whole and not shop.job.reference.graph:
            yield from unfreezing.moves(fault, fault.sound or fault.seen, shop, others)
        return
    if fault.finding.kind == "interface":
        yield from restoring.names(fault)
    spent = fault.cause.value is None and fault.finding.kind in ("budget", "precision") and not whole
    if fault.finding.kind in ("interface", "state") or spent or not fault.seen.written:
        return
    if stage == "runtime-optimizer":
        yield from blocking.moves(fault, shop)
    if stage in ("export", None) and not fault.seen.refusal:
        yield from restoring.connections(fault)
        yield from restoring.constants(fault)
    if stage in ("kernel", "runtime-optimizer"):
        yield from equivalents.moves(fault)
    if shop.job.reference.graph:
        yield from copying.moves(fault, shop.job.reference.graph, whole=whole)
        return
    first = shop.start.candidate.source.exported
    used = first.exporter if first else None
    raw = sorted(_RAW, key=lambda way: way.exporter != used)
    likely = raw if stage == "onnx-optimizer" else _LIKELY.get(stage or "", _PLAIN)
    is_frozen_size = fault.sound is not None and stage in ("capture", "export", None)
    if is_frozen_size:
        likely = _LIKELY["capture"]
    rest = [way for way in _WAYS if way not in likely]

    # A file that raises, or loses its shapes, shows the borders of a module only where it is right.
    if fault.sound and (fault.seen.refusal or fault.finding.kind == "shape"):
        cut_from = fault.on_first_sample
    else:
        cut_from = fault
    exports = functools.partial(_exports, cut_from, shop, used=used, others=others if fault.sound else ())
    around = functools.cache(lambda: [*_around(cut_from, shop, others, whole=whole)])

    near = [*_near(cut_from, shop, others)]
    yield from exports(near, likely)
    if is_frozen_size:  # the number may have been taken outside the module, and no opset changes that
        yield from exports(around(), likely)
    if stage != "capture":  # there a factor is a number that tracing froze
        yield from restoring.factors(fault)
    yield from exports(near, rest)
    if stage not in ("capture", "kernel", "runtime-optimizer"):
        yield from itertools.islice(equivalents.moves(fault), _MOST_UNLIKELY)
    yield from exports(around(), [*likely, *rest])


def _near(fault: Fault, shop: Workshop, others: Sequence[Case]) -> Iterator[Scope]:
    """Yield the faulty steps, and the modules that the finding names or that its nodes belong to."""
    reference, nodes = shop.job.reference, filter(None, map(fault.graph.node, fault.finding.nodes))
    for target in fault.targets:
        make = functools.partial(scopes.of_steps, fault, target, others)
        if scope := _scope(shop, f"the steps up to {target.step and target.step.op}", make):
            yield scope
            break
    names = dict.fromkeys([*fault.finding.modules, *filter(None, map(module_of, nodes))])
    for name in [name for name in names if name != reference.subject.prefix][:MOST_MODULES]:
        if scope := _scope(shop, name, functools.partial(scopes.of_module, fault, name, reference, others)):
            yield scope


def _around(fault: Fault, shop: Workshop, others: Sequence[Case], *, whole: bool) -> Iterator[Scope]:
    """Yield the next module around it that can be cut out, and then the `whole` model."""
    reference, name = shop.job.reference, fault.finding.modules[0]
    while len(name := name.rpartition(".")[0]) > len(reference.subject.prefix):
        if scope := _scope(shop, name, functools.partial(scopes.of_module, fault, name, reference, others)):
            yield scope
            break
    make = functools.partial(scopes.of_model, fault.seen, reference, others)
    if whole and (scope := _scope(shop, "the whole model", make)):
        yield scope


def _scope(shop: Workshop, label: str, make: Callable[[], Scope]) -> Scope | None:
    shop.go_on()
    try:
        return make()
    except Unfit as unfit:
        shop.note(f"cut out {label}", unfit.cause)
    except Exception as error:  # it runs the model, and copies whatever its modules pass each other
        shop.note(f"cut out {label}", f"it raised {first_line(error)}")
    return None


def _exports(
    fault: Fault,
    shop: Workshop,
    found: Iterable[Scope],
    tried: list[Way],
    *,
    used: str | None,
    others: Sequence[Case],
) -> Iterator[Move]:
    """`used` is the exporter that made the first file. With `others`, the file's notes on sizes are stale."""
    for scope in found:
        called = isinstance(scope.function, Called)
        # Tracing keeps one side of a branch for ever. If the first file was traced, nothing is lost by that.
        freezes = any(map(decides_by_values, scope.steps if called else fault.decisions)) and used != "legacy"
        for way in tried:
            traced = way.exporter == "legacy" and not way.scripted
            same = (called and way == Way(used or "")) or way.opset == surgery.opset_of(fault.graph.model)
            refused = way.exporter == "dynamo" and any(
                each.what.startswith(f"exported {scope.label} with")
                and each.outcome.startswith(ways.NOT_CAPTURED)
                for each in shop.tried
            )
            if not (same or refused or (way.scripted and not called) or (traced and freezes)):
                apply = functools.partial(_export, fault, shop, scope, way, others)
                yield Move(
                    f"{way}, {called}, {scope.module.rpartition('.')[2]}",
                    f"exported {scope.label} {way}",
                    apply,
                )


def _export(
    fault: Fault, shop: Workshop, scope: Scope, way: Way, others: Sequence[Case], model: ir.Model
) -> Edited:
    steps = [step for target in fault.targets[:2] for step in fault.cut(target)[0]]
    steps += [step for step in scope.steps if step.site.module == scope.module and not kinds.is_product(step)]
    ops = [*dict.fromkeys(filter(None, [fault.finding.op, *(step.op for step in steps if not step.moves)]))]
    piece = ways.exported(scope, way, ops, surgery.opset_of(model), shop)
    inputs = {f"input{position}": name for position, name in enumerate(scope.inputs)}
    model, nodes = ways.spliced(model, piece, inputs, scope.outputs, scope.module, fault.tensors)
    if others:
        surgery.free_sizes(model, scopes.output_shapes(fault.seen, others))
    end = max((value.index for step in scope.steps for value in step.outputs), default=-1)
    called = isinstance(scope.function, Called)
    code = way.code(scope, ops) if called or way.decomposed or not way.optimize else None
    return Edited(
        model, nodes, code, modules=[*dict.fromkeys([scope.module, *fault.finding.modules[:1]])], end=end
    )
