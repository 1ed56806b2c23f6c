"""Finds the float graph that a low-precision file is made from anew, and tidies it for the quantizers."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from graphcheck import progress
from graphcheck.errors import ExportError
from graphcheck.graph.file import Graph
from graphcheck.reference.model import Case
from graphcheck.repair import surgery
from graphcheck.repair.bugs import scopes, ways
from graphcheck.repair.lowering.products import PLAIN_PRODUCTS
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.repair.workshop import Workshop

WRAPPER = "module"  # an export here is of a wrapper, which holds the model under this name
# Of weights: onnxruntime's tools take one protobuf message, which must have room for the nodes too.
_MOST_BYTES = 2**31 - (64 << 20)


def float_graphs(shop: Workshop, cases: Sequence[Case], least_opset: int) -> Iterator[ir.Model]:
    """Yield the reference itself, or else its exports, under the file's own names for inputs and outputs.

    An export is to take the sizes of all `cases`.
    """
    opset = max(surgery.opset_of(shop.first_sample.candidate.source.graph.model), least_opset)
    reference_graph = shop.job.reference.graph
    if reference_graph:
        yield _from_reference_graph(reference_graph, opset, shop)
    else:
        yield from _exports(cases, opset, shop)


def _from_reference_graph(graph: Graph, opset: int, shop: Workshop) -> ir.Model:
    first_sample = shop.first_sample
    input_names = {path: port for port, path in first_sample.candidate.feeding.paths.items()}
    output_names = {
        first_sample.case.tape.outputs[position].name: port for position, port in first_sample.pairs.items()
    }
    return _tidied(surgery.load(graph), input_names, output_names, opset, shop)


def _exports(cases: Sequence[Case], opset: int, shop: Workshop) -> Iterator[ir.Model]:
    """Yield an export by each exporter that succeeds."""
    scope = scopes.of_model(shop.first_sample, shop.job.reference, cases)
    for exporter in _exporters_for(shop.first_sample.candidate.source.graph):
        what = f"exporting the float graph with {exporter}"
        shop.check_time()
        progress.step(what, runs_exporter=True)
        try:
            model = ways.exported(scope, ways.Way(exporter), [], opset, shop)
        except ExportError as error:
            shop.note(what, error.cause)
            continue
        for node in model.graph:
            node.name = _without_wrapper(node.name or "")
        input_names = {f"input{position}": port for position, port in enumerate(scope.inputs)}
        exported_outputs = [value.name for value in model.graph.outputs]
        output_names = dict(zip(exported_outputs, scope.outputs, strict=True))
        yield _tidied(model, input_names, output_names, opset, shop)


def _exporters_for(given: Graph) -> list[str]:
    """Return both exporters, with the one first that seems to have made the given file."""
    has_legacy_names = any(node.name.startswith("/") for node in given.nodes)
    return ["legacy", "dynamo"] if has_legacy_names else ["dynamo", "legacy"]


def _without_wrapper(node_name: str) -> str:
    """Return the name that the legacy exporter would give a node in an export of the bare model."""
    if node_name.startswith(f"/{WRAPPER}/"):
        return node_name.removeprefix(f"/{WRAPPER}")
    return node_name


def _tidied(
    model: ir.Model,
    input_names: Mapping[str, str],
    output_names: Mapping[str, str],
    opset: int,
    shop: Workshop,
) -> ir.Model:
    """Return a graph with the given file's ports, plain weights, inferred types, and `opset` or a later one.

    `input_names` and `output_names` hold the file's name for each of the graph's own.
    """
    weight_bytes = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    if weight_bytes > _MOST_BYTES:
        raise Unfit("its float graph is over 2 GB, which is more than onnxruntime's quantizers take at once")

    given = shop.first_sample.candidate.source.graph
    passes.RemoveInitializersFromInputsPass()(model)
    _check_ports(model.graph, input_names, output_names, given)
    _take_ports_of(given, model, input_names, output_names)
    surgery.prune(model)

    folded = _folded(model, shop)
    model = surgery.at_opset(folded, max(surgery.opset_of(model), opset))
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    passes.NameFixPass()(model)
    return surgery.with_inferred_types(ir.external_data.load_to_model(model))


def _check_ports(
    graph: ir.Graph, input_names: Mapping[str, str], output_names: Mapping[str, str], given: Graph
) -> None:
    """Refuse a graph that cannot stand in for the given file."""
    for name in given.outputs:
        if name not in output_names.values():
            raise Unfit(f"the model has nothing that is the file's output {name}")
    for value in graph.inputs:
        if value.name not in input_names and value.uses():
            raise Unfit(f"the file has no input for the model's {value.name}")


def _take_ports_of(
    given: Graph, model: ir.Model, input_names: Mapping[str, str], output_names: Mapping[str, str]
) -> None:
    """Give a model the inputs and outputs of the given file, under its names and in its order."""
    graph = model.graph
    inputs = {input_names[value.name]: value for value in graph.inputs if value.name in input_names}
    outputs = {output_names[value.name]: value for value in graph.outputs if value.name in output_names}
    _rename(model, inputs | outputs)

    declared = {port.name: port for port in given.model.graph.input}
    graph.inputs.clear()
    for port in given.inputs:
        if port.name in inputs:
            graph.inputs.append(inputs[port.name])
        else:  # nothing reads it, but the file's users feed it
            graph.inputs.append(ir.from_proto(declared[port.name]))
    graph.outputs.clear()
    graph.outputs.extend(outputs[name] for name in given.outputs)


def _rename(model: ir.Model, values: Mapping[str, ir.Value]) -> None:
    """Give each value the name that it is listed under. Any other result of that name gets a new one."""
    edit = Editor(model)
    for node in model.graph:
        for result in node.outputs:
            if result.name in values and values[result.name] is not result:
                result.name = edit.fresh_name(result.name)
    for name, value in values.items():
        value.name = name


def _folded(model: ir.Model, shop: Workshop) -> ir.Model:
    """Return a model with computed weights and batch norms folded, as the quantizer's preprocessing does."""
    scratch = shop.job.scratch
    path = surgery.save_in_new_folder(model, scratch)
    if not _needs_folding(Graph(path, scratch)):
        return model
    folded_path = Path(tempfile.mkdtemp(dir=scratch), "folded.onnx")
    shop.cpu_worker().open(path, opt_level="basic", save_optimized=folded_path).close()
    return surgery.load(Graph(folded_path, scratch))


def _needs_folding(graph: Graph) -> bool:
    for node in graph.nodes:
        if node.op_type == "BatchNormalization":
            return True
        if node.op_type in PLAIN_PRODUCTS:
            weight = node.input[1]
            if weight not in graph.varying and graph.constant(weight) is None:  # it is computed
                return True
    return False
