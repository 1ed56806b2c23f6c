"""The given files as graphs to edit, with the matrices that they use."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphcheck import progress
from graphcheck.candidates.onnx import saturation
from graphcheck.graph import stored
from graphcheck.graph.file import Graph
from graphcheck.repair import surgery
from graphcheck.repair.lowering.in_place import dequantized_uses, integer_uses, packed_uses
from graphcheck.repair.lowering.in_place.grids import AS_GIVEN, FLOAT, Form
from graphcheck.repair.lowering.in_place.matrices import Matrix
from graphcheck.repair.lowering.in_place.store import Store
from graphcheck.repair.lowering.in_place.uses import WeightUse
from graphcheck.repair.lowering.int8.weights import WeightFormat
from graphcheck.repair.lowering.originals import Originals
from graphcheck.repair.lowering.trials import Models
from graphcheck.repair.surgery import Editor
from graphcheck.repair.workshop import Files, Workshop
from graphcheck.runtime import providers
from graphcheck.tensors.trace import Stored

Forms = Mapping[Matrix, Form]

_ROUNDED_TYPES = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT4, ir.DataType.UINT4)


@dataclass(frozen=True)
class _File:
    model: ir.Model
    stored: Mapping[str, Stored]  # by the initializers' names
    matrices: list[Matrix | None]  # for each of its uses in turn; None if the original was not found


@dataclass(frozen=True)
class Workpiece:
    """Those of the given files that have a matrix to round again."""

    _files: Mapping[int, _File]  # by their parts
    matrices: list[Matrix]
    strangers: list[str]  # the rounded weights that stay as they are: of another op, or not in the reference

    @classmethod
    def of(cls, shop: Workshop, given: Files) -> Workpiece | None:
        """Return the files' matrices with their originals; None if they have none."""
        # A file that no step has run could not be proved, so it stays as it is.
        parts_that_ran = {shop.part_of(seen.candidate) for seen in shop.first.examined}
        finder = _MatrixFinder(shop, given)
        files = {}
        for part, file in enumerate(given.parts):
            graph = file.source.graph
            # Fixed grids are calibrated together with the weights, so those are lowered anew.
            has_fixed_grids = any(node.op_type == "QuantizeLinear" for node in graph.every_node())
            if part in parts_that_ran and file.source.quantized and not has_fixed_grids:
                files[part] = finder.file_of(graph, part)

        strangers = [name for file in files.values() for name in _strangers_in(file)]
        files = {part: file for part, file in files.items() if any(file.matrices)}
        return cls(files, finder.matrices, strangers) if files else None

    @property
    def is_whole(self) -> bool:
        """Whether all rounded weights are among its matrices."""
        return not self.strangers

    def copies(self) -> Iterator[tuple[int, Editor, list[tuple[WeightUse, Matrix]]]]:
        """Yield each part with a copy of its graph, and with the uses in that copy."""
        for part, file in self._files.items():
            edit = Editor(file.model.clone())
            pairs = zip(_uses_in(edit.model, file.stored), file.matrices, strict=True)
            yield part, edit, [(use, matrix) for use, matrix in pairs if matrix]

    def build(self, forms: Forms) -> Models:
        """Return the graphs, with each matrix in its form."""
        models = {}
        for part, edit, uses in self.copies():
            stores: dict[Matrix, Store] = {}
            for use, matrix in uses:
                if forms[matrix] == AS_GIVEN:
                    continue
                if matrix not in stores:
                    stores[matrix] = matrix.store(edit, forms[matrix])
                _rewrite(use, stores[matrix])
            surgery.prune_with_weights(edit.model)
            models[part] = edit.model
        return models


def _rewrite(use: WeightUse, store: Store) -> None:
    with store.edit.beside(use.node):
        if store.form == FLOAT:
            results = use.in_float(
                store.edit, use.operand, store.floats(use.layout), store.float_companions()
            )
        else:
            results = use.in_form(store)
    use.replace_by(results)


def _uses_in(model: ir.Model, in_few_bits: Mapping[str, Stored]) -> list[WeightUse]:
    """Return the uses in a graph and in its branches, in an order that each copy of it has too."""
    uses = []
    for node in model.graph.all_nodes():
        use = (
            integer_uses.use_at(node)
            or packed_uses.use_at(node, in_few_bits)
            or dequantized_uses.use_at(node)
        )
        if use is not None:
            uses.append(use)
    return uses


def _strangers_in(file: _File) -> list[str]:
    """Return the matrices and kernels in few bits that would be left if all matrices went to float."""
    model = file.model.clone()
    for use, matrix in zip(_uses_in(model, file.stored), file.matrices, strict=True):
        if matrix:
            for position in range(len(use.node.inputs)):
                use.node.replace_input_with(position, None)
    surgery.prune_with_weights(model)
    names = []
    for weight in surgery.constants_of(model):
        if weight.const_value.dtype in _ROUNDED_TYPES and len(weight.const_value.shape) > 1:
            names.append(weight.name)
    return names


class _MatrixFinder:
    """Gives each use its matrix. Equal integers are one matrix, in whichever branch or file they lie."""

    def __init__(self, shop: Workshop, given: Files) -> None:
        self._shop = shop
        self._runs_on_cpu = given.step.provider == providers.CPU
        self._originals: Originals | None = None
        self._known: dict[Hashable, Matrix | None] = {}
        self._faulty_nodes: set[str] = set()
        for finding in shop.first.comparison.findings:
            if finding.severity == "error" and finding.kind == "value":
                self._faulty_nodes.update(finding.nodes)

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for matrix in self._known.values() if matrix]

    def file_of(self, graph: Graph, part: int) -> _File:
        shop = self._shop
        model = surgery.load_with_weights(graph)
        in_few_bits = {weight.name: weight for weight in stored.weights_of(graph)}
        cpu_saturates = saturation.saturates(shop.cpu_worker(), shop.job.scratch)
        weight_format = WeightFormat.like(graph, cpu_saturates=cpu_saturates, runs_on_cpu=self._runs_on_cpu)

        progress.step(f"finding the weights of {graph.path.name} in the model")
        matrices = []
        for use in _uses_in(model, in_few_bits):
            shop.check_time()
            key = hashlib.sha256(use.weight.const_value.tobytes()).digest(), use.row_axis, use.groups
            if key not in self._known:
                self._known[key] = self._matrix_of(use, weight_format)
            matrix = self._known[key]
            if matrix:
                matrix.uses.append(use)
                matrix.parts.add(part)
            matrices.append(matrix)
        return _File(model, in_few_bits, matrices)

    def _matrix_of(self, use: WeightUse, weight_format: WeightFormat) -> Matrix | None:
        self._originals = self._originals or Originals(self._shop.job.reference)
        copy = use.read()
        is_wrong = use.node.name in self._faulty_nodes
        original = self._originals.find(copy) or (is_wrong and self._originals.find(copy, is_wrong=True))
        if not original:
            return None

        companions = []
        for companion in use.companions():
            found = self._originals.find(companion._replace(values=np.atleast_2d(companion.values)))
            companions.append(found.read().reshape(companion.values.shape) if found else companion.values)
        return Matrix([], set(), copy.values.shape, original, companions, weight_format)
