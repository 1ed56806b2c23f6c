"""Evaluates a graph as its own opset defines it.

`onnx.reference` has one implementation for most ops, that of the newest opset, and runs it whatever a file
declares. So each node is first restated in terms that mean the same in every opset. Where that cannot be
done there is no answer, as a wrong one would blame a runtime for a wrong graph.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import defs, helper, shape_inference

from graphcheck import time_limits
from graphcheck.graph.file import bodies

_STANDARD_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET = 7  # before it, broadcasting and training mode were attributes
_NEWEST_READ = 29  # the changes up to this opset are accounted for below
_FLATTENING = ("Softmax", "LogSoftmax", "Hardmax")
_ONE_AXIS_SINCE = 13  # before, those ops work on all the axes from `axis` on, taken as one
_HALF_PIXEL_SINCE = 16  # RoiAlign got the shift, and it became the default
_TRAINING_MODE_SINCE = 14  # before, a batch norm is in training mode if it has further outputs


@dataclass(frozen=True)
class _Redefinition:
    """Before this opset, an op means something else, or is not defined exactly."""

    opset: int
    only_with: tuple[str, ...] = ()  # if attributes are named, only a node that sets one of them is concerned

    def concerns(self, version: int, stated: set[str]) -> bool:
        """Say whether a node of this version of the op, with these attributes, has the old meaning."""
        if version >= self.opset:
            return False
        return not self.only_with or any(name in stated for name in self.only_with)


_REDEFINITIONS = {
    "BatchNormalization": _Redefinition(9, only_with=("spatial",)),
    "ConvTranspose": _Redefinition(11, only_with=("auto_pad", "output_shape")),  # the odd pad changed sides
    "OneHot": _Redefinition(11),  # a negative index selected nothing
    "Resize": _Redefinition(11),  # no coordinates were defined
    "Scan": _Redefinition(9),  # it had a batch axis
    "Upsample": _Redefinition(11),
}


class _UnknownMeaning(Exception):
    """`onnx.reference` cannot be made to compute what a node means in its opset."""


def evaluate(model: onnx.ModelProto, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray] | None:
    """Return the outputs that the specification gives a model; None where they cannot be had."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and needed only after a failure

    opset = _standard_opset(model)
    if opset is None or opset < _OLDEST_OPSET:
        return None
    restated = onnx.ModelProto()
    restated.CopyFrom(model)
    try:
        _restate_graph(restated.graph, opset)
        limit = time_limits.running("onnx.reference did not run the graph", is_plain=True)
        with limit, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return [np.asarray(result) for result in ReferenceEvaluator(restated).run(None, dict(inputs))]
    except Exception:  # it lacks contrib ops, and some corners of standard ones; the ladder goes on without
        return None


def inferred_shape(model: onnx.ModelProto) -> tuple[int, ...] | None:
    """Return the shape of a model's one output, if its opset fixes that without any values.

    Shape inference knows what `evaluate` does not, as that `ceil_mode` kept one more window before opset 22.
    """
    tensor = shape_inference.infer_shapes(model).graph.output[0].type.tensor_type
    if not tensor.HasField("shape") or not all(axis.HasField("dim_value") for axis in tensor.shape.dim):
        return None
    return tuple(axis.dim_value for axis in tensor.shape.dim)


def _standard_opset(model: onnx.ModelProto) -> int | None:
    for entry in model.opset_import:
        if entry.domain in _STANDARD_DOMAINS:
            return entry.version
    return None


def _restate_graph(graph: onnx.GraphProto, opset: int) -> None:
    """Restate each standard node of a graph in place, also those in its branches and bodies."""
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        for body in bodies(node):
            _restate_graph(body, opset)
        if node.domain in _STANDARD_DOMAINS:
            nodes += _restated(node, opset)
        else:
            nodes.append(node)
    # The new nodes are added first, as most of them still belong to the old ones' list.
    replaced = len(graph.node)
    graph.node.extend(nodes)
    del graph.node[:replaced]


def _restated(node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    """Return nodes to which `onnx.reference` gives the meaning that `node` has in its opset."""
    schema = defs.get_schema(node.op_type, opset)
    stated = {attribute.name for attribute in node.attribute}
    if not _is_accounted_for(schema, stated) or _uses_later_feature(node, schema):
        raise _UnknownMeaning(node.op_type)
    node.attribute.extend(default for default in _changed_defaults(schema) if default.name not in stated)
    if node.op_type == "RoiAlign" and opset < _HALF_PIXEL_SINCE:
        _set_attribute(node, "coordinate_transformation_mode", "output_half_pixel")
    if node.op_type == "BatchNormalization" and opset < _TRAINING_MODE_SINCE and not any(node.output[1:]):
        _set_attribute(node, "momentum", 1.0)  # any other mixes the batch's own statistics in
    if node.op_type in _FLATTENING and opset < _ONE_AXIS_SINCE:
        return _on_a_matrix(node)
    return [node]


def _changed_defaults(schema: defs.OpSchema) -> list[onnx.AttributeProto]:
    """Return the defaults of an op's attributes that are no longer the same in the newest opset."""
    newest = defs.get_schema(schema.name).attributes
    changed = []
    for name, attribute in schema.attributes.items():
        has_default = bool(attribute.default_value.name)
        if has_default and name in newest and newest[name].default_value != attribute.default_value:
            changed.append(attribute.default_value)
    return changed


def _is_accounted_for(schema: defs.OpSchema, stated: set[str]) -> bool:
    """Say whether the newest definition of an op, or a restatement, covers a node with these attributes."""
    redefinition = _REDEFINITIONS.get(schema.name)
    if redefinition and redefinition.concerns(schema.since_version, stated):
        return False
    # A later release of onnx may have changed an op again. One that only takes more types keeps its text.
    last_read = defs.get_schema(schema.name, max(schema.since_version, _NEWEST_READ))
    return bool(last_read.doc == defs.get_schema(schema.name).doc)


def _uses_later_feature(node: onnx.NodeProto, schema: defs.OpSchema) -> bool:
    """Say whether a node has an attribute, or names a mode, that only a later opset defines."""
    newest = defs.get_schema(node.op_type)
    for attribute in node.attribute:
        if attribute.name not in schema.attributes:
            return True
        if attribute.type == onnx.AttributeProto.STRING and attribute.name in newest.attributes:
            later_modes = _words(newest, attribute.name) - _words(schema, attribute.name)
            if attribute.s.decode() in later_modes:
                return True
    return False


def _words(schema: defs.OpSchema, attribute: str) -> set[str]:
    """Return the words that describe an attribute. A schema lists its modes nowhere else."""
    return set(re.findall(r"\w+", schema.attributes[attribute].description))


def _set_attribute(node: onnx.NodeProto, name: str, value: str | float) -> None:
    for attribute in node.attribute:
        if attribute.name == name:
            node.attribute.remove(attribute)
            break
    node.attribute.append(helper.make_attribute(name, value))


def _on_a_matrix(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return nodes that apply an op to the rows of its operand, flattened at its axis."""
    shape, matrix, rows = (f"{node.output[0]}/{label}" for label in ("shape", "matrix", "rows"))
    return [
        helper.make_node("Shape", node.input, [shape]),
        helper.make_node("Flatten", node.input, [matrix], axis=helper.get_node_attr_value(node, "axis")),
        helper.make_node(node.op_type, [matrix], [rows], axis=1),
        helper.make_node("Reshape", [rows, shape], node.output),
    ]
