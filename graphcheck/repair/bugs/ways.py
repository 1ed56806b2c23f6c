"""The ways to export a part of a model, and how the result takes the place of the graph's own nodes."""

from __future__ import annotations

import copy
import functools
import tempfile
from collections.abc import Iterable, Mapping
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
from graphcheck.repair.bugs import decomposing, measuring
from graphcheck.repair.bugs.decomposing import Depth
from graphcheck.repair.bugs.scopes import Called, Replayed, Scope
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.repair.workshop import Workshop
from graphcheck.tensors.convert import to_numpy

NOT_CAPTURED = "torch.export cannot capture it"
_OPSETS = {"dynamo": range(18, 24), "legacy": range(9, 21)}  # that each exporter writes by itself
_INHERITED = {"dynamo": ("custom_translation_table",), "legacy": ("custom_opsets", "operator_export_type")}


@dataclass(frozen=True)
class Way:
    """One setting of an exporter."""

    exporter: str
    optimize: bool = True
    opset: int | None = None  # else the nearest to the graph's
    scripted: bool = False
    decomposed: Depth | None = None

    def __str__(self) -> str:
        said = [f"with the {self.exporter} exporter"]
        said += ["without its optimizer"] * (not self.optimize) + ["from TorchScript"] * self.scripted
        said += [f"at opset {self.opset}"] * bool(self.opset)
        return self.decomposed.value if self.decomposed else ", ".join(said)

    def code(self, scope: Scope, ops: Iterable[str]) -> str | None:
        """Return what does the like in the user's own export."""
        words = [f"dynamo={self.exporter == 'dynamo'}", *[f"opset_version={self.opset}"] * bool(self.opset)]
        words += [f"{'optimize' if self.exporter == 'dynamo' else 'do_constant_folding'}=False"] * (
            not self.optimize
        )
        lines, source = [], "model, args"
        if self.scripted and scope.module:
            lines = [f"part = torch.jit.script(model.get_submodule({scope.module!r}))"]
            lines += [f"model.set_submodule({scope.module!r}, part)"]
        elif self.scripted:
            source = "torch.jit.script(model), args"
        elif self.decomposed:
            lines, source = decomposing.code(self.decomposed, ops), "program, ()"
        call = f"torch.onnx.export({source}, path, {', '.join(words)})"
        return None if self.decomposed and not lines else "\n".join([*lines, call])


def exported(scope: Scope, way: Way, ops: list[str], opset: int, shop: Workshop) -> ir.Model:
    """Export a scope, whose inputs are then named by their positions. `ops` are those under suspicion."""
    job, known = shop.job, _OPSETS[way.exporter]
    path = Path(tempfile.mkdtemp(dir=job.scratch), "piece.onnx")
    options = job.reference.subject.export_options
    keywords = {name: options[name] for name in _INHERITED[way.exporter] if name in options}
    keywords["opset_version"] = way.opset or min(max(opset, known[0]), known[-1])
    keywords["input_names"] = [f"input{position}" for position in range(len(scope.example))]
    if way.exporter == "dynamo":
        _warm()
    run = functools.partial(_export, scope, way, ops, path, keywords, job.reference.seed)
    made = export_apart(run, way.exporter, path.parent, shop.seconds_left)
    return _with_plain_casts(surgery.load(Graph(made.path, job.scratch)))


def _with_plain_casts(piece: ir.Model) -> ir.Model:
    """Without its optimizer the exporter leaves CastLike, which onnxruntime warns of."""
    for node in piece.graph.all_nodes():
        if node.op_type == "CastLike" and node.inputs[1].dtype is not None:
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", int(node.inputs[1].dtype))
            node.resize_inputs(1)
    return piece


_warm = functools.cache(warm.export_once)  # in this process, so that each forked export need not


def _export(
    scope: Scope, way: Way, ops: list[str], path: Path, keywords: dict[str, Any], seed: int
) -> Exported:
    function, example = scope.function, tuple(tensor.clone() for tensor in scope.example)
    with quiet(), guard.preserved(function, seed):
        if way.decomposed is Depth.MEASURED and isinstance(function, Replayed) and not any(scope.axes):
            function = copy.copy(function)
            function.steps = [*map(measuring.as_lookup, function.steps)]
        if way.scripted:
            assert isinstance(function, Called)
            function = Called(
                torch.jit.script(function.module), function.call, function.fed, function.kept
            ).eval()
            function = torch.jit.trace(function, example, check_trace=False)  # the script keeps its branches
        if way.exporter == "legacy":
            named = zip(keywords["input_names"], scope.axes, strict=True)
            axes = {name: {axis: f"{name}_{axis}" for axis in varying} for name, varying in named if varying}
            how = {"dynamo": False, "do_constant_folding": way.optimize, "dynamic_axes": axes}
            torch.onnx.export(function, example, path, **how, **keywords)
        else:
            shapes = tuple(dict.fromkeys(varying, torch.export.Dim.DYNAMIC) for varying in scope.axes)
            try:
                program = torch.export.export(function, example, dynamic_shapes=(shapes,), strict=False)
            except Exception as error:
                raise ExportError(f"{NOT_CAPTURED}: {first_line(error)}") from error
            if way.decomposed:
                program = decomposing.decomposed(program, way.decomposed, ops)
            torch.onnx.export(program, (), path, optimize=way.optimize, verbose=False, **keywords)
    return Exported(path, way.exporter, {}, lambda: function)


def spliced(
    model: ir.Model,
    piece: ir.Model,
    inputs: Mapping[str, str],
    outputs: Mapping[str, torch.Tensor],
    label: str,
    types: Mapping[str, Any],
) -> tuple[ir.Model, list[str]]:
    """Let a piece compute `outputs`; returns the model, and the names of the nodes that this frees.

    `inputs` gives the graph's name for each of the piece's. `types` holds the graph's tensors on one sample.
    """
    try:
        piece = surgery.at_opset(piece, surgery.opset_of(model))
    except Unfit:
        if surgery.opset_of(piece) < surgery.opset_of(model):
            raise
        model = surgery.at_opset(model, surgery.opset_of(piece))
    edit, fed, before = Editor(model), {}, [str(node.name) for node in model.graph]
    for port in (port for port in piece.graph.inputs if port.name in inputs):
        value, dtype = edit[inputs[port.name]], surgery.dtype_of(types[inputs[port.name]].dtype)
        fed[port.name] = value if dtype == port.dtype else edit.cast(value, port.dtype)
    if len(piece.graph.outputs) != len(outputs) or any(p.name not in fed for p in _ports(piece)):
        raise Unfit("the exporter changed its inputs or outputs")
    readers = {name: tuple(edit[name].uses()) for name in outputs}
    results, changed = edit.splice(piece, fed, "/" + label.replace(".", "/") if label else ""), []
    for (name, tensor), new in zip(outputs.items(), results, strict=True):
        old, right = edit[name], to_numpy(tensor)
        had = types.get(name, right)
        dtype, wanted = surgery.dtype_of(had.dtype), surgery.dtype_of(right.dtype)
        if dtype != wanted and dtype.is_floating_point() and wanted.is_floating_point():
            new, wanted = edit.cast(new, dtype), dtype
        edit.replace(old, new, readers[name])
        if (had.shape, dtype) != (right.shape, wanted):
            changed.append(edit[name])
    edit.forget_shapes(changed)
    surgery.prune(model)
    left = {node.name for node in model.graph}
    return model, [name for name in before if name not in left]


def _ports(piece: ir.Model) -> list[ir.Value]:
    return [port for port in piece.graph.inputs if not port.is_initializer()]
