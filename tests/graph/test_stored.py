"""Packed weights are read as the numbers that their op computes with."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from families import building
from onnx import TensorProto, helper, numpy_helper

from graphcheck.graph import arithmetic, stored
from graphcheck.graph.file import Graph

RANDOM = np.random.default_rng(0)
ROWS, COLUMNS, EXPERTS = 64, 64, 2
E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def some_bytes(*shape):
    return RANDOM.integers(0, 256, shape, dtype=np.uint8)


def some_scales(*shape):
    return RANDOM.uniform(0.5, 2, shape).astype(np.float32)


def one_node(folder, op, operands, **settings):
    """Return a graph of one node. Arrays are its weights, and pairs of a type and a shape its inputs."""
    names = ["" if operand is None else f"operand{position}" for position, operand in enumerate(operands)]
    named = list(zip(names, operands, strict=True))
    inputs = [helper.make_tensor_value_info(name, *form) for name, form in named if isinstance(form, tuple)]
    weights = [numpy_helper.from_array(array, name) for name, array in named if isinstance(array, np.ndarray)]
    node = helper.make_node(op, names, ["y"], domain="com.microsoft", **settings)
    graph = helper.make_graph(
        [node], op, inputs, [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)], weights
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=11), folder / "node.onnx")
    return Graph(folder / "node.onnx", folder)


def run(graph, *arrays):
    feeds = dict(zip((port.name for port in graph.inputs), arrays, strict=True))
    return onnxruntime.InferenceSession(graph.path).run(None, feeds)[0]


@pytest.mark.parametrize(("dtype", "precision"), [(E4M3, "fp8"), (E2M1, "int4")])
@pytest.mark.parametrize(("scales", "block"), [((ROWS, 2), 32), ((1, 2), 32), ((ROWS, 1), 0), ((1, 1), 0)])
def test_a_table_of_small_floats_may_share_its_scales(tmp_path, dtype, precision, scales, block):
    table = RANDOM.normal(size=(ROWS, COLUMNS)).astype(dtype)
    operands = [table, (TensorProto.INT64, [ROWS]), some_scales(*scales)]
    graph = one_node(tmp_path, "GatherBlockQuantized", operands, block_size=block)
    (matrix,) = stored.weights_of(graph)
    np.testing.assert_allclose(matrix.read(slice(3, 9)), run(graph, np.arange(ROWS))[3:9], rtol=1e-6)
    assert arithmetic.quantized_policy(graph).name == precision


@pytest.mark.parametrize("quant_type", [0, 1])
def test_the_four_bit_floats_of_bitsandbytes(tmp_path, quant_type):
    size = ROWS * COLUMNS
    operands = [(TensorProto.FLOAT, [COLUMNS, COLUMNS]), some_bytes(size // 2), some_scales(size // 32)]
    graph = one_node(
        tmp_path, "MatMulBnb4", operands, K=COLUMNS, N=ROWS, block_size=32, quant_type=quant_type
    )
    (matrix,) = stored.weights_of(graph)
    np.testing.assert_allclose(
        matrix.read(slice(None)), run(graph, np.eye(COLUMNS, dtype=np.float32)).T, atol=1e-5
    )


def test_nvfp4_is_read_as_its_schema_says(tmp_path):
    """The CPU has no kernel for it."""
    numbers = RANDOM.normal(scale=3, size=(ROWS, COLUMNS)).astype(E2M1)
    codes, scales = numbers.view(np.uint8), some_scales(ROWS, COLUMNS // 16).astype(E4M3)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    operands = [(TensorProto.FLOAT16, [1, COLUMNS]), packed, scales.view(np.uint8), np.float32([0.25])]
    graph = one_node(tmp_path, "MatMulBlockQuantizedFp4Weight", operands)
    (matrix,) = stored.weights_of(graph)
    expected = numbers.astype(np.float32) * scales.astype(np.float32).repeat(16, 1) * 0.25
    np.testing.assert_array_equal(matrix.read(slice(None)), expected)
    assert arithmetic.quantized_policy(graph).name == "int4"


def _integer_stack(bits, block, has_zeros):
    def stack(rows):
        blocks = (COLUMNS // block,) if block else ()
        zeros = (rows, blocks[0] * bits // 8) if block else (rows * bits // 8,)
        data, scales = some_bytes(EXPERTS, rows, COLUMNS * bits // 8), some_scales(EXPERTS, rows, *blocks)
        return data, scales / 2**bits, some_bytes(EXPERTS, *zeros) if has_zeros else None

    return stack, {"expert_weight_bits": bits} | ({"block_size": block} if block else {})


STACKS = {
    "int4 in blocks": _integer_stack(4, 32, has_zeros=False),
    "int4 with zero points": _integer_stack(4, 32, has_zeros=True),
    "int4 by rows, with zero points": _integer_stack(4, 0, has_zeros=True),
    "int8 by rows": _integer_stack(8, 0, has_zeros=False),
}


@pytest.mark.parametrize("form", STACKS)
def test_experts_are_read_as_the_kernel_reads_them(tmp_path, form):
    stack, settings = STACKS[form]
    (into, out_of), tokens = (stack(2 * COLUMNS), stack(COLUMNS)), (TensorProto.FLOAT, [1, COLUMNS])
    operands = [tokens, (TensorProto.FLOAT, [1, EXPERTS]), *into[:2], None, *out_of[:2], *[None] * 4]
    operands += [into[2], out_of[2]]
    swiglu = {
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": 1.0,
        "activation_beta": 0.0,
    }
    graph = one_node(tmp_path, "QMoE", operands, k=1, normalize_routing_weights=1, **swiglu, **settings)

    _, gates_first, second = stored.weights_of(graph)
    token = RANDOM.normal(size=(1, COLUMNS)).astype(np.float32)
    gate, value = np.split(token @ gates_first.read(slice(2 * COLUMNS, None)).T, 2, axis=1)
    expected = (gate / (1 + np.exp(-gate)) * value) @ second.read(slice(COLUMNS, None)).T
    actual = run(graph, token, np.float32([[0, 1]]))  # the second expert
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(
        expected
    )  # it may round the token to int8


def test_experts_in_mxfp4_are_those_that_the_builder_was_given(tmp_path):
    """The CPU has no kernel for them."""
    source = building.checkpoint(tmp_path, "gpt-oss")
    graph = Graph(building.built(source, "int4-cuda", "moe_quant_type=mxfp4") / "model.onnx", tmp_path)
    exact = safetensors.numpy.load_file(source / "model.safetensors")[
        "model.layers.1.mlp.experts.gate_up_proj"
    ]
    stack = next(each for each in stored.weights_of(graph) if "layers.1.moe.experts.gate_up" in each.name)
    np.testing.assert_array_equal(stack.read(slice(None)), exact.swapaxes(1, 2).reshape(stack.shape))
