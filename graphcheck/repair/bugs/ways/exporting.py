"""Exports a scope in one way. That runs in another process, so an exporter's crash costs only one attempt."""

from __future__ import annotations

import copy
import functools
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from graphcheck.candidates.onnx.export import Exported, warm
from graphcheck.candidates.onnx.export.apart import export_apart
from graphcheck.errors import ExportError, first_line
from graphcheck.graph.file import Graph
from graphcheck.loading import guard
from graphcheck.loading.quiet import quiet
from graphcheck.repair import surgery
from graphcheck.repair.bugs.scopes.scope import Called, Replayed, Scope, Tensors
from graphcheck.repair.bugs.ways import decompositions, measured_ops
from graphcheck.repair.bugs.ways.decompositions import Depth
from graphcheck.repair.bugs.ways.way import Way
from graphcheck.repair.workshop import Workshop

_OWN_OPSETS = {"dynamo": range(18, 24), "legacy": range(9, 21)}  # that each exporter writes by itself
# The user's own options of the export that a piece needs too, as they say how to translate custom ops.
_INHERITED_OPTIONS = {
    "dynamo": ("custom_translation_table",),
    "legacy": ("custom_opsets", "operator_export_type"),
}


class CaptureError(ExportError):
    """torch.export refused a scope, so every way with the dynamo exporter will fail on it."""


def exported(scope: Scope, way: Way, ops: list[str], opset: int, shop: Workshop) -> ir.Model:
    """Return the export of a scope, whose inputs are named by their positions: input0, input1 and so on.

    Args:
        ops: Those under suspicion, which a way may take apart.
        opset: That of the graph which the export is meant for.

    Raises:
        ExportError: The exporter failed. It is a `CaptureError` if torch.export did.
    """
    job = shop.job
    folder = Path(tempfile.mkdtemp(dir=job.scratch))
    keywords = _keywords(scope, way, opset, job.reference.subject.export_options)
    export = _PieceExport(scope, way, ops, keywords, folder, job.reference.seed)
    if way.exporter == "dynamo":
        _warm_up()
    try:
        piece_path = export_apart(
            export.run, job.reference.subject, way.exporter, folder, shop.seconds_left
        ).path
    except ExportError as error:
        if export.not_captured_marker.exists():
            raise CaptureError(error.cause) from error
        raise
    return _with_plain_casts(surgery.load(Graph(piece_path, job.scratch)))


def _keywords(scope: Scope, way: Way, opset: int, users_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of `torch.onnx.export` that every way needs."""
    inherited = _INHERITED_OPTIONS[way.exporter]
    keywords = {name: users_options[name] for name in inherited if name in users_options}
    own_opsets = _OWN_OPSETS[way.exporter]
    nearest_opset = min(max(opset, own_opsets[0]), own_opsets[-1])
    keywords["opset_version"] = way.opset or nearest_opset
    keywords["input_names"] = list(scope.inputs_by_port)
    return keywords


@functools.cache
def _warm_up() -> None:
    """Pay for the dynamo exporter's first run in this process, so that each forked export need not."""
    warm.export_once()


def _with_plain_casts(piece: ir.Model) -> ir.Model:
    """Turn each CastLike into a Cast. The exporter leaves them unoptimized, and onnxruntime warns of them."""
    for node in piece.graph.all_nodes():
        if node.op_type == "CastLike" and node.inputs[1].dtype is not None:
            node.op_type = "Cast"
            node.attributes["to"] = ir.AttrInt64("to", int(node.inputs[1].dtype))
            node.resize_inputs(1)
    return piece


@dataclass(frozen=True)
class _PieceExport:
    """The work of the other process."""

    scope: Scope
    way: Way
    ops: list[str]
    keywords: dict[str, Any]
    folder: Path
    seed: int

    @property
    def path(self) -> Path:
        return self.folder / "piece.onnx"

    @property
    def not_captured_marker(self) -> Path:
        """An empty file that says that torch.export failed, as only an error's text leaves the process."""
        return self.folder / "not_captured"

    def run(self) -> Exported:
        """Write the piece, and leave the model as it was."""
        example = tuple(tensor.clone() for tensor in self.scope.example)
        with quiet(), guard.preserved(self.scope.function, self.seed):
            function = self._function(example)
            if self.way.exporter == "legacy":
                self._export_with_legacy(function, example)
            else:
                self._export_with_dynamo(function, example)
        return Exported(self.path, self.way.exporter, {}, lambda: function)

    def _function(self, example: Tensors) -> torch.nn.Module:
        """Return the scope's function in the form that this way exports."""
        function = self.scope.function
        if self.way.scripted:
            assert isinstance(function, Called)
            script = torch.jit.script(function.module)
            calling_it = Called(script, function.call, fed=function.fed, kept=function.kept).eval()
            return torch.jit.trace(calling_it, example, check_trace=False)  # the script keeps its branches

        has_fixed_sizes = not any(self.scope.axes)  # a table of positions holds for one size
        if self.way.decomposed is Depth.MEASURED and isinstance(function, Replayed) and has_fixed_sizes:
            function = copy.copy(function)
            function.steps = [measured_ops.as_lookup(step) for step in function.steps]
        return function

    def _export_with_legacy(self, function: torch.nn.Module, example: Tensors) -> None:
        dynamic_axes = {}
        for name, axes in zip(self.scope.inputs_by_port, self.scope.axes, strict=True):
            if axes:
                dynamic_axes[name] = {axis: f"{name}_{axis}" for axis in axes}
        torch.onnx.export(
            function,
            example,
            self.path,
            dynamo=False,
            do_constant_folding=self.way.optimize,
            dynamic_axes=dynamic_axes,
            **self.keywords,
        )

    def _export_with_dynamo(self, function: torch.nn.Module, example: Tensors) -> None:
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in self.scope.axes)
        try:
            program = torch.export.export(function, example, dynamic_shapes=(shapes,), strict=False)
        except Exception as error:
            self.not_captured_marker.touch()
            raise ExportError(f"torch.export cannot capture it: {first_line(error)}") from error
        if self.way.decomposed:
            program = decompositions.decomposed(program, self.way.decomposed, self.ops)
        torch.onnx.export(program, (), self.path, optimize=self.way.optimize, verbose=False, **self.keywords)
