"""Exports a part of the model anew, and splices it in where the faulty nodes were."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphcheck.align.blame import MOST_MODULES
from graphcheck.errors import first_line
from graphcheck.graph.names import module_of
from graphcheck.outputs.unrecorded import decides_by_values
from graphcheck.reference import kinds
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Step
from graphcheck.repair import surgery
from graphcheck.repair.bugs import scopes, ways
from graphcheck.repair.bugs.fault import Fault
from graphcheck.repair.bugs.moves.move import Edited, Move
from graphcheck.repair.bugs.scopes import Scope
from graphcheck.repair.bugs.ways import Way
from graphcheck.repair.surgery import Unfit
from graphcheck.repair.workshop import Workshop

_SUSPECT_TARGETS = 2  # the faulty op is on the way to the nearest target, or to the one after it


class _KindOfExport(NamedTuple):
    """What the like exports have in common, against one fault in `blocks.0.attn` and in `blocks.1.attn`."""

    way: Way
    calls_a_module: bool
    last_name: str  # of the scope's module


class NewExports:
    """The exports against one fault. Each scope is cut out once, when it is first needed.

    Attributes:
        first_exporter: The exporter that made the first file; None if the user gave that file.
    """

    def __init__(
        self,
        fault: Fault,
        shop: Workshop,
        others: Sequence[Case],
        uncapturable: set[str],
        *,
        may_replace_all: bool,
    ) -> None:
        # A file that raises, or loses its shapes, shows the borders of a module only where it is right.
        if fault.sound and (fault.seen.refusal or fault.finding.kind == "shape"):
            self._fault = fault.on_first_sample()
        else:
            self._fault = fault
        self._shop = shop
        self._others = others
        self._uncapturable = uncapturable
        self._may_replace_all = may_replace_all
        self._has_frozen_sizes = fault.sound is not None
        first_export = shop.first_sample.candidate.source.exported
        self.first_exporter = first_export.exporter if first_export else None

    # The parts to export.

    @functools.cached_property
    def near_scopes(self) -> list[Scope]:
        """The faulty steps, and the modules that the finding names or that its nodes belong to."""
        near = [self._faulty_steps()]
        for name in self._suspect_modules():
            near.append(self._module(name))
        return [scope for scope in near if scope]

    @functools.cached_property
    def wider_scopes(self) -> list[Scope]:
        """The next module around the faulty one that can be cut out, and then the whole model."""
        wider = [self._enclosing_module()]
        if self._may_replace_all:
            wider.append(self._whole_model())
        return [scope for scope in wider if scope]

    def _faulty_steps(self) -> Scope | None:
        """Return the steps up to the nearest target for which they can be cut out."""
        for target in self._fault.targets:
            assert target.step
            cut_out = functools.partial(scopes.of_steps, self._fault, target, self._others)
            scope = self._scope_or_note(f"the steps up to {target.step.op}", cut_out)
            if scope:
                return scope
        return None

    def _suspect_modules(self) -> list[str]:
        """Return the submodules that the finding names, and those that the exporter noted for its nodes."""
        names = list(self._fault.finding.modules)
        for node_name in self._fault.finding.nodes:
            node = self._fault.graph.node(node_name)
            noted = None if node is None else module_of(node)
            if noted:
                names.append(noted)
        whole_model = self._shop.reference_of(self._fault.seen.case).subject.prefix
        submodules = [name for name in dict.fromkeys(names) if name != whole_model]
        return submodules[:MOST_MODULES]

    def _enclosing_module(self) -> Scope | None:
        whole_model = self._shop.reference_of(self._fault.seen.case).subject.prefix
        name = _parent_of(self._fault.module)
        while len(name) > len(whole_model):
            scope = self._module(name)
            if scope:
                return scope
            name = _parent_of(name)
        return None

    def _module(self, name: str) -> Scope | None:
        reference = self._shop.reference_of(self._fault.seen.case)
        return self._scope_or_note(name, lambda: scopes.of_module(self._fault, name, reference, self._others))

    def _whole_model(self) -> Scope | None:
        cut_out = functools.partial(
            scopes.of_model, self._fault.seen, self._shop.reference_of(self._fault.seen.case), self._others
        )
        return self._scope_or_note("the whole model", cut_out)

    def _scope_or_note(self, label: str, cut_out: Callable[[], Scope]) -> Scope | None:
        """Return a scope, or else note in the workshop why it cannot be cut out."""
        self._shop.check_time()
        try:
            return cut_out()
        except Unfit as unfit:
            self._shop.note(f"cut out {label}", unfit.cause)
        except Exception as error:  # it runs the model, and copies whatever its modules pass each other
            self._shop.note(f"cut out {label}", f"it raised {first_line(error)}")
        return None

    # The exports.

    def moves(self, parts: Sequence[Scope], ways_to_try: Sequence[Way]) -> Iterator[Move]:
        """Yield a move for each part in each way that can help, one part after the other."""
        for scope in parts:
            may_trace = self._may_trace(scope)
            for way in ways_to_try:
                if self._is_pointless(scope, way) or (way.traces and not may_trace):
                    continue
                kind = _KindOfExport(way, scope.calls_a_module, scope.module.rpartition(".")[2])
                yield Move(kind, f"exported {scope.label} {way}", functools.partial(self._export, scope, way))

    def _may_trace(self, scope: Scope) -> bool:
        """Say whether nothing is lost by tracing a scope, which keeps one side of a branch for ever."""
        if self.first_exporter == "legacy":  # the first file was traced too
            return True
        if scope.calls_a_module:
            return not any(decides_by_values(step) for step in scope.steps)
        return not self._fault.decisions

    def _is_pointless(self, scope: Scope, way: Way) -> bool:
        """Say whether an export would only give the same nodes again, or is known to fail."""
        is_as_first_exported = self.first_exporter is not None and way == Way(self.first_exporter)
        if scope.calls_a_module and is_as_first_exported:
            return True
        if way.opset == surgery.opset_of(self._fault.graph.model):  # the plain way exports at that opset
            return True
        if way.scripted and not scope.calls_a_module:  # recorded steps have no source to compile
            return True
        return way.exporter == "dynamo" and scope.label in self._uncapturable

    def _export(self, scope: Scope, way: Way, model: ir.Model) -> Edited:
        """Return the graph with a new export of a scope in place of its own nodes."""
        fault = self._fault
        ops = self._suspect_ops(scope)
        try:
            piece = ways.exported(scope, way, ops, surgery.opset_of(model), self._shop)
        except ways.CaptureError:
            self._uncapturable.add(scope.label)
            raise
        model, replaced = ways.spliced(
            model,
            piece,
            inputs=scope.inputs_by_port,
            outputs=scope.outputs,
            module=scope.module,
            tensors=fault.tensors,
        )
        if self._has_frozen_sizes and self._others:  # so the file's notes on sizes are stale
            surgery.free_sizes(model, scopes.output_shapes(fault.seen, self._others))

        # No setting of the user's export stands for a plain export of recorded steps.
        has_a_like_setting = scope.calls_a_module or way.decomposed is not None or not way.optimize
        return Edited(
            model,
            replaced,
            code=way.code(scope.module, ops) if has_a_like_setting else None,
            modules=list(dict.fromkeys([scope.module, fault.module])),
            last_position=_last_position(scope.steps),
        )

    def _suspect_ops(self, scope: Scope) -> list[str]:
        """Return the ops to decompose: those of the faulty span, and the module's own but for products."""
        fault = self._fault
        steps = []
        for target in fault.targets[:_SUSPECT_TARGETS]:
            steps += fault.span_to(target).steps
        for step in scope.steps:
            if step.site.module == scope.module and not kinds.is_product(step):
                steps.append(step)

        ops = [step.op for step in steps if not step.moves]
        if fault.finding.op:
            ops.insert(0, fault.finding.op)
        return list(dict.fromkeys(ops))


def _parent_of(module: str) -> str:
    return module.rpartition(".")[0]


def _last_position(steps: Sequence[Step]) -> int:
    """Return the index of the last value that these steps compute, or -1."""
    position = -1
    for step in steps:
        for value in step.outputs:
            position = max(position, value.index)
    return position
