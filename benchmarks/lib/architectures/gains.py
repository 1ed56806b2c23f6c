"""Plants a small fault in a float32 file: one weight of a product is too large by a constant factor."""

from __future__ import annotations

import collections
import random
from pathlib import Path

import numpy as np
import onnx
import planting
from onnx import numpy_helper

from architectures.exporting import Export
from architectures.lowering import PRODUCTS
from architectures.outcomes import GAIN, Gain
from architectures.running import Unusable


def plant(export: Export, target: Path, dice: random.Random) -> Gain:
    """Write a copy of the file with a gain on a random weight, and return where it is."""
    model = onnx.load(export.path)
    places = _places(model.graph, export)
    if not places:
        raise Unusable("no weight of a product has a known module")
    weight, modules = dice.choice(places)
    larger = numpy_helper.to_array(weight) * np.float32(GAIN)
    weight.CopyFrom(numpy_helper.from_array(larger, weight.name))
    onnx.save(model, target)
    return Gain(weight.name, modules, export.distance_to(target))


def _places(graph: onnx.GraphProto, export: Export) -> list[tuple[onnx.TensorProto, list[str]]]:
    """Return each weight of a product, with the modules that hold it or multiply by it."""
    modules = {name for name, _ in export.model.named_modules(remove_duplicate=False)}
    parameters = {name for name, _ in export.model.named_parameters(remove_duplicate=False)}
    multiplied = {node.input[1] for node in graph.node if node.op_type in PRODUCTS}
    readers = collections.defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)

    places = []
    for weight in graph.initializer:
        is_float_matrix = weight.data_type == onnx.TensorProto.FLOAT and len(weight.dims) > 1
        if not is_float_matrix or weight.name not in multiplied:
            continue
        if any(node.op_type not in PRODUCTS for node in readers[weight.name]):
            continue  # a gain on a tied embedding would be two faults
        owners = {planting.module_of(node, modules) for node in readers[weight.name]} - {None}
        if weight.name in parameters:
            owners.add(weight.name.rpartition(".")[0])
        if owners:
            places.append((weight, sorted(owners)))
    return places
