"""Quantizes a float graph with onnxruntime's own quantizers, in the manner of the given file."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime import quantization
from onnxruntime.quantization import QuantType, calibrate, qdq_quantizer

from graphcheck.errors import first_line
from graphcheck.graph.file import Graph
from graphcheck.precision import INT8
from graphcheck.repair import surgery
from graphcheck.repair.lowering import observing, ranges
from graphcheck.repair.lowering.observing import Feeds, Observed, Range
from graphcheck.repair.lowering.recipes import OUTPUTS, Recipe, Rounding, Step, listed
from graphcheck.repair.lowering.work import PRODUCTS
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.tensors.metrics import HUGE

_OUTLIERS, _RANGES, _MEANS = "outliers moved into the weights", "tighter ranges", "corrected biases"
_ACTIVATIONS = ("Relu", "Clip")
_UNBOUNDED = 4  # times its range on the samples: such a tensor is a mask or a position, and no activation
_DYNAMIC_OPS = {
    "MatMulInteger": "MatMul",
    "MatMulIntegerToFloat": "MatMul",
    "DynamicQuantizeMatMul": "MatMul",
}
_DYNAMIC_OPS |= {"ConvInteger": "Conv", "DynamicQuantizeLSTM": "LSTM", "QAttention": "Attention"}
_TYPES = {kind.tensor_type: kind for kind in QuantType}


@dataclass(frozen=True)
class Weights:
    """How weights are stored, and why that is not as in the given file."""

    kind: QuantType
    reduce_range: bool
    steps: list[Step]

    @classmethod
    def like(cls, given: Graph, *, saturates: bool, on_cpu: bool) -> Weights:
        sizes = collections.Counter[int]()
        for tensor in (t for t in given.weights.values() if len(t.dims) > 1 and t.data_type in _TYPES):
            sizes[tensor.data_type] += 1
        kind = _TYPES[max(sizes, key=sizes.__getitem__, default=onnx.TensorProto.INT8)]
        if not (saturates and kind is QuantType.QInt8):
            return cls(kind, False, [])
        why = "this CPU has no VNNI, so products with int8 weights saturate"
        if on_cpu:
            code = "activation_type=QuantType.QUInt8, weight_type=QuantType.QUInt8"
            return cls(QuantType.QUInt8, False, [Step("made the weights unsigned", why, code=code)])
        return cls(kind, True, [Step("kept the weights to 7 bits", why, code="reduce_range=True")])


def is_dynamic(given: Graph) -> bool:
    ops = {node.op_type for node in given.every_node()}
    return "QuantizeLinear" not in ops and bool(ops & _DYNAMIC_OPS.keys())


@contextlib.contextmanager
def _quantizing() -> Iterator[None]:
    """The quantizers log their advice, and raise whatever their checks meet."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as error:
        raise Unfit(f"onnxruntime's quantizer raised {first_line(error)}") from error
    finally:
        logging.disable(before)


def _smoothed(model: ir.Model, seen: Observed, wanted: bool) -> tuple[ir.Model, dict, list[Step]]:
    model = model.clone()
    made = ranges.smooth(model, seen) if wanted else {}
    surgery.prune(model)
    what = f"moved the outliers of {len(made)} products' operands into their weights, with a Mul before each"
    why = "a few large channels left the others only a few of the 256 steps"
    return model, made, [Step(what, why, [*made])] * bool(made)


def _per_channel(tool: str, model: ir.Model, weights: Weights, how: str) -> list[Step]:
    nodes = [node.name for node in model.graph if observing.summed_axis(node) is not None]
    why = "with one scale for a whole weight, its small channels keep few steps"
    code = f'{tool}(..., per_channel=True, extra_options={{"WeightSymmetric": True}})'
    step = Step(
        f"quantized the float graph anew{how}, with a scale for each channel of a weight", why, nodes, code
    )
    return [step, *(each._replace(code=f"{tool}(..., {each.code})") for each in weights.steps)]


class Static:
    """QDQ, with activations on fixed grids."""

    improvements = (_MEANS, _OUTLIERS, _RANGES)

    def __init__(
        self,
        model: ir.Model,
        given: Graph,
        weights: Weights,
        seen: Observed,
        tensors: Callable[[ir.Model], Iterator[Feeds]],
    ) -> None:
        self._model, self._weights, self._seen, self._tensors = model, weights, seen, tensors
        rounds = [node for node in given.nodes if node.op_type == "QuantizeLinear"]
        zeros = [
            given.constant(n.input[2]) for n in rounds if len(n.input) > 2 and n.input[0] in given.varying
        ]
        kinds = collections.Counter(surgery.dtype_of(zero.dtype) for zero in zeros if zero is not None)
        self._kind = _TYPES[int(max(kinds, key=kinds.__getitem__, default=ir.DataType.UINT8))]
        self._symmetric = self._kind is QuantType.QInt8 and not any(np.any(zero) for zero in zeros)
        if weights.kind is QuantType.QUInt8 and self._kind is QuantType.QInt8:  # no kernel takes that pair
            self._kind = QuantType.QUInt8
        rounded = {node.output[0] for node in given.nodes if node.op_type == "DequantizeLinear"}
        readers = [node for node in given.nodes if rounded.intersection(node.input)]
        written = {node.input[0] for node in rounds}
        self._integers = any(node.op_type.startswith(("QLinear", "QGemm")) for node in given.nodes)
        # What the file's maker left in float stays so: the ops that read no grid, and the products named here.
        self._ops = {node.op_type for node in readers if written.intersection(node.output)} | {
            *PRODUCTS,
            *_ACTIVATIONS,
        }
        self._readers = {node.op_type for node in readers} | {
            *PRODUCTS,
            *[OUTPUTS] * bool(rounded & {*given.outputs}),
        }
        self._spared = [
            n.name for n in given.nodes if n.op_type in PRODUCTS and not rounded.issuperset(n.input[:2])
        ]
        self._spared = [name for name in self._spared if "#" not in name]  # which graphcheck numbered
        if self._integers:
            self._ops = self._readers = {*quantization.registry.QLinearOpsRegistry, *PRODUCTS, OUTPUTS}

    def code(self, floats: Sequence[str]) -> str:
        return f"quantize_static(..., nodes_to_exclude={listed(floats)})"

    def recipe(self, improvements: Collection[str]) -> Recipe | None:
        seen, how = self._seen, " in the QDQ format" * self._integers
        model, smoothed, steps = _smoothed(self._model, seen, _OUTLIERS in improvements)
        if _OUTLIERS in improvements and not smoothed:
            return None
        steps, nodes = (
            [*_per_channel("quantize_static", model, self._weights, how), *steps],
            {n.name: n for n in model.graph},
        )
        spans = dict(seen.ranges)
        for name, (_, factors) in smoothed.items():
            extremes = (seen.channels[name].low / factors).min(), (seen.channels[name].high / factors).max()
            spans[nodes[name].inputs[0].name] = float(extremes[0]), float(extremes[1])
        if _RANGES in improvements:
            spans = ranges.tightened(spans, self._tensors(model))
            why = "a few extreme values made the steps coarse for all others"
            code = (
                "quantize_static(..., calibrate_method=CalibrationMethod.Percentile)  # its nearest setting"
            )
            steps.append(
                Step("cut each activation's range to where its squared error is least", why, code=code)
            )
        low = self._quantized(model, spans, [*self._spared, *(name for name, _ in smoothed.values())])
        if _MEANS in improvements:
            if not (corrected := _correct_biases(low, nodes, seen, smoothed)):
                return None
            why = "the rounding errors of a weight do not average out on operands whose mean is not zero"
            steps.append(Step(f"corrected the biases of {len(corrected)} products", why, corrected))
        unbounded = [
            name
            for name, node in nodes.items()
            if node.op_type not in PRODUCTS and self._reads_unbounded(node)
        ]
        idle = {name for name, node in nodes.items() if node.op_type not in self._readers - {*_ACTIVATIONS}}
        idle |= {
            *self._spared,
            *(name for name, _ in smoothed.values()),
            *[OUTPUTS] * (OUTPUTS not in self._readers),
        }
        if masked := [name for name in _roundings(_in_float(low, model, idle)) if name in unbounded]:
            why = "they read a mask, or values that other inputs take far out of the samples' range"
            steps.append(Step(f"left {len(masked)} nodes in float", why, masked, self.code(masked)))
        roundings = {
            n: each for n, each in _roundings(_in_float(low, model, masked)).items() if n in {*nodes, OUTPUTS}
        }
        return Recipe(model, roundings, lambda floats: _in_float(low.clone(), model, floats), steps)

    def _reads_unbounded(self, node: ir.Node) -> bool:
        seen = self._seen
        peaks = ((seen.probed.get(v.name, 0.0), v) for v in node.inputs if v is not None)
        return any(
            peak >= HUGE or (not v.is_initializer() and peak > _UNBOUNDED * seen.peak(v.name))
            for peak, v in peaks
        )

    def _quantized(self, model: ir.Model, spans: dict[str, Range], spared: list[str]) -> ir.Model:
        weights = self._weights
        data = {
            name: (np.array(low, np.float32), np.array(high, np.float32))
            for name, (low, high) in spans.items()
        }
        # The quantizer would delete a Relu that its grid enforces, which is then lost with that grid.
        options = {
            "QDQKeepRemovableActivations": True,
            "WeightSymmetric": True,
            "ActivationSymmetric": self._symmetric,
        }
        with _quantizing():
            quantizer = qdq_quantizer.QDQQuantizer(
                surgery.as_proto(model),
                True,
                weights.reduce_range,
                weights.kind,
                self._kind,
                calibrate.TensorsData(quantization.CalibrationMethod.MinMax, data),
                [],
                spared,
                sorted(self._ops - {OUTPUTS}),
                options,
            )
            return ir.from_proto(quantizer.quantize_model())


def _grid(value: ir.Value | None) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type == "DequantizeLinear" else None


def _unrounded(grid: ir.Node) -> ir.Value | None:
    """Return the activation that a pair rounds; None for a constant."""
    first = grid.inputs[0].producer()
    return first.inputs[0] if first is not None and first.op_type == "QuantizeLinear" else None


def _dequantized(grid: ir.Node) -> np.ndarray:
    data, scale, zero = (0 if v is None else v.const_value.numpy() for v in (*grid.inputs, None)[:3])
    axis = grid.attributes.get_int("axis", 1) % max(data.ndim, 1)
    shape = [-1 if each == axis else 1 for each in range(data.ndim)] if np.size(scale) > 1 else ()
    zero = np.reshape(zero, shape if np.size(zero) > 1 else ())
    return np.asarray((data.astype(np.float32) - zero.astype(np.float32)) * scale.reshape(shape), np.float32)


def _roundings(low: ir.Model) -> dict[str, dict[int, Rounding]]:
    def rounding(grid: ir.Node) -> Rounding:
        if _unrounded(grid) is None:
            return _dequantized(grid)
        return functools.partial(_on_grid, *(value.const_value.numpy() for value in grid.inputs[1:]))

    readers = [*((node.name, node.inputs) for node in low.graph), (OUTPUTS, low.graph.outputs)]
    found = (
        (name, {p: rounding(grid) for p, v in enumerate(read) if (grid := _grid(v))})
        for name, read in readers
    )
    return {name: each for name, each in found if each}


def _on_grid(scale: np.ndarray, zero: np.ndarray, edit: Editor, value: ir.Value) -> ir.Value:
    grid = [edit.constant(scale, "scale"), edit.constant(zero, "zero")]
    return edit.add(
        "DequantizeLinear", [edit.add("QuantizeLinear", [value, *grid], value.name), *grid], value.name
    )


def _in_float(low: ir.Model, plain: ir.Model, names: Collection[str]) -> ir.Model:
    """Let these nodes of a quantized graph read what they read in the float one."""
    edit, originals, names = Editor(low), {node.name: node for node in plain.graph}, set(names)
    put_back = functools.cache(lambda value: edit.constant(value.const_value.numpy(), value.name))
    for node in [node for node in low.graph if node.name in names]:
        for position, grid in enumerate(map(_grid, node.inputs)):
            if grid is not None:
                node.replace_input_with(
                    position, _unrounded(grid) or put_back(originals[node.name].inputs[position])
                )
    for value in list(low.graph.outputs) if OUTPUTS in names else ():
        if (grid := _grid(value)) and (unrounded := _unrounded(grid)):
            edit.replace(value, edit.add("Identity", [unrounded], value.name), ())
    surgery.prune(low)
    return low


def _correct_biases(low: ir.Model, plain: dict[str, ir.Node], seen: Observed, smoothed: dict) -> list[str]:
    corrected, edit = [], Editor(low)
    for node in [node for node in low.graph if node.name in seen.channels and len(node.inputs) > 2]:
        weight, bias, channels = _grid(node.inputs[1]), _grid(node.inputs[2]), seen.channels[node.name]
        unscaled = all(node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
        if not (weight and bias and unscaled and bias.inputs[0].is_initializer()):
            continue
        means = channels.sums / channels.count / smoothed.get(node.name, (None, 1))[1]
        shift = ranges.mean_shift(
            node, plain[node.name].inputs[1].const_value.numpy() - _dequantized(weight), means
        )
        whole, scale = (value.const_value.numpy() for value in bias.inputs[:2])
        if whole.shape == shift.shape and len(node.inputs[2].uses()) == 1:
            limits = np.iinfo(whole.dtype)
            moved = (whole + np.rint(shift / scale)).clip(limits.min, limits.max).astype(whole.dtype)
            bias.replace_input_with(0, edit.constant(moved, f"{bias.inputs[0].name}_corrected"))
            corrected.append(node.name)
    return corrected


class Dynamic:
    """Integer products, whose operands get their grids as they come."""

    improvements = (_OUTLIERS,)

    def __init__(
        self, model: ir.Model, given: Graph, weights: Weights, seen: Observed, scratch: Path
    ) -> None:
        self._model, self._weights, self._seen, self._path = model, weights, seen, scratch / "dynamic.onnx"
        self._ops = {
            _DYNAMIC_OPS[node.op_type] for node in given.every_node() if node.op_type in _DYNAMIC_OPS
        }
        tables = (given.weights.get(node.input[0]) for node in given.nodes if node.op_type == "Gather")
        self._ops |= {"Gather" for table in tables if table is not None and table.data_type in _TYPES}

    def code(self, floats: Sequence[str]) -> str:
        return f"quantize_dynamic(..., nodes_to_exclude={listed(floats)})"

    def recipe(self, improvements: Collection[str]) -> Recipe | None:
        model, smoothed, steps = _smoothed(self._model, self._seen, _OUTLIERS in improvements)
        if improvements and not smoothed:
            return None
        roundings: dict[str, dict[int, Rounding]] = {}
        for node in (node for node in model.graph if node.op_type.replace("Gemm", "MatMul") in self._ops):
            stored = {
                p: v.const_value.numpy()
                for p, v in enumerate(node.inputs)
                if v is not None and v.is_initializer()
            }
            weights = {
                p: _rounded(node, array)
                for p, array in stored.items()
                if array.ndim > 1 and array.dtype.kind == "f"
            }
            if weights:
                roundings[node.name] = {**({} if 0 in stored else {0: _on_own_grid}), **weights}
        steps = [*_per_channel("quantize_dynamic", model, self._weights, ""), *steps]
        return Recipe(model, roundings, functools.partial(self._quantized, model), steps)

    def _quantized(self, model: ir.Model, floats: Collection[str]) -> ir.Model:
        weights = self._weights
        with _quantizing():
            quantization.quantize_dynamic(
                surgery.as_proto(model.clone()),
                self._path,
                sorted(self._ops),
                per_channel=True,
                reduce_range=weights.reduce_range,
                weight_type=weights.kind,
                nodes_to_exclude=[*floats, *(f"{name}_MatMul" for name in floats)],  # as it renames a Gemm
                extra_options={"WeightSymmetric": True, "EnableSubgraph": True},
            )
        return ir.from_proto(onnx.load(self._path))


def _rounded(node: ir.Node, weight: np.ndarray) -> np.ndarray:
    """About what the quantizer makes of it; only a matrix product gets a scale for each channel."""
    axis = 1 if node.attributes.get_int("transB", 0) else 0 if node.op_type in ("MatMul", "Gemm") else None
    step = np.maximum(2 * np.abs(weight).max(axis, keepdims=True) / INT8.levels, np.finfo(np.float32).tiny)
    return (np.rint(weight / step) * step).astype(np.float32)


def _on_own_grid(edit: Editor, value: ir.Value) -> ir.Value:
    grid = edit.add("DynamicQuantizeLinear", [value], value.name, results=3).producer()
    return edit.add("DequantizeLinear", grid.outputs, value.name)
