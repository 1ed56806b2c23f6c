"""The float graph that a low-precision file is made from anew, and the interface that it must keep."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from graphcheck.errors import ExportError
from graphcheck.graph.file import Graph
from graphcheck.graph.names import module_of
from graphcheck.reference.model import Case
from graphcheck.repair import surgery
from graphcheck.repair.bugs import scopes, ways
from graphcheck.repair.lowering.work import PRODUCTS
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.repair.workshop import Workshop
from graphcheck.runtime import providers

_MOST_BYTES = 2**31 - (64 << 20)  # onnxruntime's tools take one protobuf message, with room for its nodes
_WRAPPER = "module"  # as `scopes.Called` holds the model
_NOTES = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


def graphs(shop: Workshop, others: Sequence[Case], least_opset: int) -> Iterator[ir.Model]:
    """Yield the reference itself, or else its exports, under the file's own names for inputs and outputs."""
    start, reference = shop.start, shop.job.reference
    opset = max(surgery.opset_of(start.candidate.source.graph.model), least_opset)
    if reference.graph:
        outputs = {start.case.tape.outputs[position].name: name for position, name in start.pairs.items()}
        inputs = {path: name for name, path in start.candidate.feeding.paths.items()}
        yield _tidied(surgery.load(reference.graph), inputs, outputs, opset, shop)
        return
    scope = scopes.of_model(start, reference, others)
    legacy = any(node.name.startswith("/") for node in start.candidate.source.graph.nodes)
    for exporter in sorted(("dynamo", "legacy"), key=lambda exporter: (exporter == "legacy") != legacy):
        shop.go_on(what := f"exporting the float graph with {exporter}")
        try:
            model = ways.exported(scope, ways.Way(exporter), [], opset, shop)
        except ExportError as error:
            shop.note(what, error.cause)
            continue
        for node in model.graph:
            node.name = re.sub(f"^/{_WRAPPER}/", "/", node.name or "")
        inputs = {f"input{position}": name for position, name in enumerate(scope.inputs)}
        outputs = dict(zip((value.name for value in model.graph.outputs), scope.outputs, strict=True))
        yield _tidied(model, inputs, outputs, opset, shop)


def _tidied(
    model: ir.Model, inputs: Mapping[str, str], outputs: Mapping[str, str], opset: int, shop: Workshop
) -> ir.Model:
    graph, given = model.graph, shop.start.candidate.source.graph
    if sum(value.const_value.nbytes for value in graph.initializers.values()) > _MOST_BYTES:
        raise Unfit("its float graph is over 2 GB, which is more than onnxruntime's quantizers take at once")
    if extra := [name for name in given.outputs if name not in outputs.values()]:
        raise Unfit(f"the model has nothing that is the file's output {extra[0]}")
    passes.RemoveInitializersFromInputsPass()(model)
    if unfed := [value.name for value in graph.inputs if value.name not in inputs and value.uses()]:
        raise Unfit(f"the file has no input for the model's {unfed[0]}")
    ports = {inputs[value.name]: value for value in graph.inputs if value.name in inputs}
    results = {outputs[value.name]: value for value in graph.outputs if value.name in outputs}
    edit, named = Editor(model), {**ports, **results}
    for value in (v for node in graph for v in node.outputs if named.get(v.name, v) is not v):
        value.name = edit.fresh(value.name)
    for name, value in named.items():
        value.name = name
    declared = {port.name: ir.from_proto(port) for port in given.model.graph.input}
    graph.inputs.clear()
    graph.inputs.extend(ports.get(port.name) or declared[port.name] for port in given.inputs)
    graph.outputs.clear()
    graph.outputs.extend(results[name] for name in given.outputs)
    surgery.prune(model)
    model = surgery.at_opset(_folded(model, shop), max(surgery.opset_of(model), opset))
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    passes.NameFixPass()(model)
    return ir.from_proto(onnx.shape_inference.infer_shapes(surgery.as_proto(model)))


def _folded(model: ir.Model, shop: Workshop) -> ir.Model:
    """Fold computed weights and batch norms, as the quantizer's own preprocessing does."""
    job, path = shop.job, surgery.stage(model, shop.job.scratch)
    graph = Graph(path, job.scratch)
    weights = (node.input[1] for node in graph.nodes if node.op_type in PRODUCTS)
    computed = any(name not in graph.varying and graph.constant(name) is None for name in weights)
    if not (computed or any(node.op_type == "BatchNormalization" for node in graph.nodes)):
        return model
    saved = Path(tempfile.mkdtemp(dir=job.scratch), "folded.onnx")
    job.workers.get(providers.resolve("cpu")).open(path, opt_level="basic", save_optimized=saved).close()
    return surgery.load(Graph(saved, job.scratch))


def dressed(model: ir.Model, given: Graph) -> ir.Model:
    """Give a lowered graph the types, axes and metadata that the given file declares."""
    theirs, edit = given.model, Editor(model)
    for port in (ir.from_proto(port) for port in theirs.graph.input if port.name not in given.weights):
        own = edit[port.name]
        if own.dtype != port.dtype:
            readers, cast = tuple(own.uses()), edit.cast(own, own.dtype)
            for node, position in readers:
                node.replace_input_with(position, cast)
        _declare(own, port)
    for port in map(ir.from_proto, theirs.graph.output):
        if (own := edit[port.name]).dtype != port.dtype:
            edit.replace(own, edit.cast(own, port.dtype), ())
        _declare(edit[port.name], port)
    for name in _NOTES:
        setattr(model, name, getattr(theirs, name) or None)
    model.graph.name, model.graph.doc_string = theirs.graph.name, theirs.graph.doc_string or None
    for own, notes in ((model, theirs), (model.graph, theirs.graph)):
        own.metadata_props.clear()
        own.metadata_props.update({entry.key: entry.value for entry in notes.metadata_props})
    passes.RemoveUnusedOpsetsPass()(model)
    return model


def _declare(own: ir.Value, port: ir.Value) -> None:
    own.type, own.shape, own.doc_string = port.type, port.shape, port.doc_string
    own.metadata_props.clear()
    own.metadata_props.update(port.metadata_props)


def modules_of(model: ir.Model, names: Sequence[str], *, wrapped: bool) -> list[str]:
    """Name the modules of some nodes, as far as their exporter noted them; a node is otherwise its own."""
    nodes = {node.name: node for node in model.graph}
    found = ((name, module_of(ir.to_proto(nodes[name])) if name in nodes else None) for name in names)
    return [
        *dict.fromkeys((m.removeprefix(f"{_WRAPPER}.") if wrapped else m) if m else name for name, m in found)
    ]
