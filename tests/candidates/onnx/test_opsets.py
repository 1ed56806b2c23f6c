"""A node means what its own opset says. Plain onnxruntime is the oracle."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from graphcheck.candidates.onnx import opsets

VALUES = np.random.default_rng(0).normal(size=(1, 3, 6, 6)).astype(np.float32)
REGIONS = {"boxes": np.array([[0.5, 1.0, 4.0, 4.5]], np.float32), "images": np.array([0])}
STATISTICS = {name: np.array([0.5, 1.0, 2.0], np.float32) for name in ("gain", "bias", "mean", "variance")}


def one_node(op, opset, inputs, **attributes):
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    node = helper.make_node(op, list(inputs), ["y"], **attributes)
    graph = helper.make_graph([node], "g", ports, [helper.make_tensor_value_info("y", 1, None)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


@pytest.mark.parametrize(
    ("op", "opset", "further", "attributes"),
    [
        ("Softmax", 11, {}, {}),
        ("Softmax", 11, {}, {"axis": 2}),
        ("Softmax", 13, {}, {"axis": 2}),
        ("LogSoftmax", 11, {}, {"axis": 1}),
        ("Hardmax", 11, {}, {"axis": 1}),
        ("RoiAlign", 11, REGIONS, {"output_height": 2, "output_width": 2, "sampling_ratio": 2}),
        ("RoiAlign", 16, REGIONS, {"output_height": 2, "output_width": 2, "sampling_ratio": 2}),
        ("BatchNormalization", 11, STATISTICS, {"momentum": 0.9}),
    ],
)
def test_a_node_is_evaluated_as_onnxruntime_runs_it(op, opset, further, attributes):
    inputs = {"x": VALUES, **further}
    model = one_node(op, opset, inputs, **attributes)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    (actual,) = opsets.evaluate(model, inputs)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("op", "opset", "further", "attributes"),
    [
        pytest.param(
            "Resize", 10, {"scales": np.float32([1, 1, 2, 2])}, {}, id="no-coordinates-were-defined"
        ),
        pytest.param("Gelu", 17, {}, {}, id="a-later-op"),
        pytest.param(
            "AveragePool", 11, {}, {"kernel_shape": [2, 2], "dilations": [2, 2]}, id="later-attribute"
        ),
    ],
)
def test_a_node_whose_meaning_is_not_known_has_no_answer(op, opset, further, attributes):
    inputs = {"x": VALUES, **further}
    assert opsets.evaluate(one_node(op, opset, inputs, **attributes), inputs) is None
