"""Weights that are rounded again where they stand, judged by plain onnxruntime on inputs of its own."""

import collections
import logging
import re

import onnx
import pytest
import repair_oracle
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from repair_checks import interface
from torch import nn

WORDS, LENGTH, WIDTH, HEADS = 48, 8, 64, 2


def texts(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(WORDS, (2, LENGTH), generator=generator, dtype=torch.int32) for _ in range(count)]


GIVEN, UNSEEN = [(ids,) for ids in texts(17, 1)], texts(8, 2)


@pytest.fixture(autouse=True)
def quiet_quantizers():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def errors(model, path, inputs=UNSEEN):
    """Return each input's error."""
    with torch.no_grad():
        expected = [[model(x).numpy()] for x in inputs]
    return repair_oracle.errors(expected, repair_oracle.outputs(path, [{"x": x.numpy()} for x in inputs]))[1]


def ops(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


# A file with fused operators.


class Encoder(nn.Module):
    """One block of a BERT. One channel of `up` is far larger than the others, and `down` takes that back."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.up, self.down = nn.Linear(WIDTH, 128, bias=False), nn.Linear(128, WIDTH, bias=False)
        self.first_norm, self.last_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        with torch.no_grad():
            self.value.weight *= 4
            self.up.weight[0] *= 200
            self.down.weight[:, 0] /= 200
            self.down.weight *= 8
            self.first_norm.weight.uniform_(0.5, 1.5)
            self.first_norm.bias.normal_(0, 0.1)

    def forward(self, x):
        embedded = self.first_norm(self.words(x) + self.places.weight[: x.shape[1]])
        projections = (self.query, self.key, self.value)
        heads = [each(embedded).unflatten(2, (HEADS, -1)).transpose(1, 2) for each in projections]
        attended = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return self.last_norm(self.down(self.up(attended)) + embedded)


def fused_graph(model):
    """Write it as onnxruntime's optimizer for transformers would."""
    projections = (model.query, model.key, model.value)
    weights = {name: tensor for name, tensor in model.named_parameters() if "norm" in name}
    weights |= {"words": model.words.weight, "places": model.places.weight}
    weights |= {"up": model.up.weight.T, "down": model.down.weight.T}
    weights["qkv"] = torch.cat([each.weight for each in projections]).T
    weights["qkv_bias"] = torch.cat([each.bias for each in projections])
    weights["segments"] = torch.zeros(2, WIDTH)
    first_norm, last_norm = ([f"{norm}_norm.weight", f"{norm}_norm.bias"] for norm in ("first", "last"))

    def fused(op, inputs, outputs, **attributes):
        return helper.make_node(op, inputs, outputs, op, domain="com.microsoft", **attributes)

    tables = ["words", "places", "segments"]
    nodes = [
        helper.make_node("Sub", ["x", "x"], ["zeros"], "zeros"),
        fused(
            "EmbedLayerNormalization", ["x", "zeros", *tables, *first_norm], ["embedded", "m"], epsilon=1e-5
        ),
        fused("Attention", ["embedded", "qkv", "qkv_bias"], ["attended"], num_heads=HEADS),
        helper.make_node("MatMul", ["attended", "up"], ["wide"], "/up/MatMul"),
        helper.make_node("MatMul", ["wide", "down"], ["narrow"], "/down/MatMul"),
        fused("SkipLayerNormalization", ["narrow", "embedded", *last_norm], ["y"], epsilon=1e-5),
    ]
    floats = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("embedded", "attended")
    ]
    graph = helper.make_graph(
        nodes,
        "fused",
        [helper.make_tensor_value_info("x", TensorProto.INT32, ["batch", LENGTH])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", LENGTH, WIDTH])],
        [numpy_helper.from_array(tensor.detach().numpy(), name) for name, tensor in weights.items()],
        value_info=floats,
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def dynamic(graph, path, **options):
    options.setdefault("extra_options", {})["DefaultTensorType"] = TensorProto.FLOAT
    quantization.quantize_dynamic(graph, path, weight_type=QuantType.QUInt8, **options)
    return path


def static(graph, path):
    class Samples(quantization.CalibrationDataReader):
        def __init__(self):
            self.feeds = ({"x": ids.numpy()} for (ids,) in GIVEN)

        def get_next(self):
            return next(self.feeds, None)

    unsigned = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    extra = {"DefaultTensorType": TensorProto.FLOAT}
    onnx.save(graph, source := path.with_name("float.onnx"))
    quantization.quantize_static(
        source, path, Samples(), op_types_to_quantize=["MatMul"], extra_options=extra, **unsigned
    )
    return path


def half(graph, path):
    onnx.save(convert_float_to_float16(graph, keep_io_types=True, disable_shape_infer=True), path)
    return path


@pytest.fixture
def encoder():
    return Encoder().eval()


@pytest.fixture
def given(tmp_path):
    return tmp_path / "given.onnx"


def test_fused_operators_stay_and_the_file_does_not_grow(fix, encoder, given, out):
    dynamic(fused_graph(encoder), given)
    report = fix(encoder, GIVEN, given, max_error=0.06)
    assert errors(encoder, out).max() < 0.06 < errors(encoder, given).min()
    fused = ("QEmbedLayerNormalization", "QAttention", "SkipLayerNormalization")
    assert [ops(out)[op] for op in fused] == [ops(given)[op] for op in fused] == [1, 1, 1]
    assert out.stat().st_size < 1.2 * given.stat().st_size and interface(out) == interface(given)
    assert {"query", "key", "value", "up", "down"} <= {*report.changes[0].modules}
    assert not any("fused" in line for line in report.repair.advice)


def test_a_fused_operator_that_must_go_is_named(fix, encoder, given, out):
    dynamic(fused_graph(encoder), given)
    report = fix(encoder, GIVEN, given, max_error=1e-4)
    assert errors(encoder, out).max() < 1e-4
    assert (ops(out)["Attention"], ops(out)["SkipLayerNormalization"]) == (1, 1)
    (said,) = (line for line in report.repair.advice if "fused" in line)
    assert "1 of 1 QAttention" in said and "1 Attention" in said and "SkipLayer" not in said


@pytest.mark.parametrize("lower", [static, half])
def test_fused_operators_stay_where_a_file_is_lowered_anew(fix, encoder, given, out, lower):
    if lower is half:
        with torch.no_grad():
            encoder.up.weight[0] *= 2000
            encoder.down.weight[:, 0] /= 2000
    lower(fused_graph(encoder), given)
    report = fix(encoder, GIVEN, given, max_error=0.06)
    assert report.changes and errors(encoder, out).max() < 0.06
    assert [ops(out)[op] for op in ("EmbedLayerNormalization", "Attention", "SkipLayerNormalization")] == [
        1
    ] * 3


@pytest.mark.parametrize("budget", [0.06, 0.018])
def test_the_lines_for_a_script_say_what_they_reach(fix, encoder, given, tmp_path, budget):
    dynamic(fused_graph(encoder), given)
    report = fix(encoder, GIVEN, given, max_error=budget)

    keywords = collections.defaultdict(list)

    def gather(_, nodes_to_exclude=(), **others):
        keywords["nodes_to_exclude"] += nodes_to_exclude
        keywords.update(others)

    codes = [change.code for change in report.changes if change.code]
    for code in codes:
        exec(code, {"quantize_dynamic": gather})
    scripted = dynamic(fused_graph(encoder), tmp_path / "scripted.onnx", **keywords)
    reached = errors(encoder, scripted, [ids for (ids,) in GIVEN]).max()
    (said,) = re.findall(r"reach an error of (\S+)", "".join(codes))
    assert float(said) == pytest.approx(reached, rel=0.01)
    assert ("over the budget" in codes[0]) == (reached > budget)
    assert codes and report.repair.script_error == pytest.approx(reached, rel=0.01)


# Weights in four bits.


class Lookup(nn.Module):
    """A table, and products whose operands lie near a few directions, as real ones do."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(WORDS, 128)
        self.first, self.second = nn.Linear(128, 256, bias=False), nn.Linear(256, 128, bias=False)
        self.head = nn.Linear(128, 32, bias=False)

    def forward(self, x):
        embedded = self.words(x)
        return self.head(embedded + self.second(self.first(embedded).relu()))


def in_four_bits(graph, path, **options):
    quantizer = MatMulNBitsQuantizer(graph, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
    return path


FOUR_BITS = {
    "zero-points": {},
    "symmetric": {"is_symmetric": True, "block_size": 32},
    "table": {"op_types_to_quantize": ("MatMul", "Gather"), "block_size": 64},
    "qdq": {"quant_format": QuantFormat.QDQ, "is_symmetric": True},
}


@pytest.fixture
def lookup(exported):
    model = Lookup()
    return model, exported(model, GIVEN[0][0], opset_version=20)


@pytest.mark.parametrize("kind", FOUR_BITS)
@pytest.mark.parametrize("share", [0.67, 0.2])
def test_four_bits_are_brought_within_a_budget(fix, lookup, given, out, kind, share):
    model, graph = lookup
    in_four_bits(graph, given, **FOUR_BITS[kind])
    budget = share * errors(model, given).max()
    report = fix(model, GIVEN, given, max_error=budget, probe=False)
    assert errors(model, out).mean() < budget and interface(out) == interface(given)
    assert not report.repair.in_float
    assert out.stat().st_size < (1.25 if share > 0.5 else 2) * given.stat().st_size


def test_max_size_bounds_the_result_or_says_that_it_cannot(fix, lookup, given, out):
    model, graph = lookup
    in_four_bits(graph, given)
    most = 1.02 * given.stat().st_size / 1e6
    refused = fix(model, GIVEN, given, max_error=0.005, max_size=most)
    assert refused.verdict == "mismatch" and not out.exists()
    assert "--max-size" in refused.repair.advice[0] and "still errs by" in refused.repair.advice[0]

    passing = fix(model, GIVEN[:1], given, max_size=most / 2)
    assert (
        passing.verdict == "mismatch"
        and not out.exists()
        and "makes none smaller" in passing.repair.advice[0]
    )


def test_a_wrong_scale_leaves_with_its_weight(fix, lookup, given, out):
    model, graph = lookup
    healthy = errors(model, in_four_bits(graph, given)).mean()
    file = onnx.load(given)
    scales = next(tensor for tensor in file.graph.initializer if tensor.name.endswith("scales"))
    scales.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scales) * 2, scales.name))
    onnx.save(file, given)
    report = fix(model, GIVEN[:4], given)
    assert report.changes[-1].modules == ["first"] and errors(model, out).mean() < healthy


# What it spends.


class Uneven(nn.Module):
    """A large table that rounds well, and a small product whose operand has a few huge rows."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(4096, WIDTH)
        self.wide, self.small = nn.Linear(WIDTH, 512, bias=False), nn.Linear(WIDTH, 8, bias=False)
        self.head = nn.Linear(512, 8, bias=False)
        self.register_buffer("loudness", torch.tensor([100.0] + [1.0] * (LENGTH - 1))[:, None])

    def forward(self, x):
        embedded = self.words(x)
        return self.head(self.wide(embedded)) + self.small(embedded * self.loudness) / self.loudness


@pytest.mark.parametrize("opset", [11, 17])
def test_an_operand_is_left_in_float_before_any_weight_is(fix, exported, given, out, opset):
    dynamic(exported(model := Uneven(), GIVEN[0][0], opset_version=opset), given)
    report = fix(model, GIVEN, given, max_error=0.05)
    assert errors(model, out).max() < 0.05 < errors(model, given).min()
    assert report.changes[-1].modules == ["small"] and ops(out)["MatMulInteger"] == 2
    assert out.stat().st_size < 1.1 * given.stat().st_size
    onnx.checker.check_model(out, full_check=True)


class Filters(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(4, 16, 3), nn.Conv2d(16, 8, 3, groups=2)
        with torch.no_grad():
            self.first.weight[0] *= 100
            self.second.weight[:4, 0] /= 100

    def forward(self, x):
        return self.second(self.first(x).relu())


@pytest.mark.parametrize("budget", [0.05, 0.008])
def test_a_convolution_gets_a_scale_for_each_channel(fix, exported, given, out, budget):
    images = list(torch.randn(12, 2, 4, 8, 8, generator=torch.Generator().manual_seed(0)))
    dynamic(exported(model := Filters(), images[0]), given)
    report = fix(model, [(image,) for image in images[:8]], given, max_error=budget, probe=False)
    assert errors(model, out, images[8:]).mean() < budget < errors(model, given, images[8:]).min()
    assert "again from the model's" in report.changes[0].what
    onnx.checker.check_model(out, full_check=True)
