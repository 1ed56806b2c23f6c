"""Runs the float graph on the samples, and keeps what lowering it needs to know of each tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import onnxruntime

from graphcheck.errors import first_line
from graphcheck.repair import surgery
from graphcheck.repair.lowering import work
from graphcheck.repair.surgery import Unfit
from graphcheck.tensors.metrics import HUGE

Feeds = Mapping[str, np.ndarray]
Range = tuple[float, float]


class RangeObserver:
    """A float graph in this process, as it is written, so that tensors cross without a copy."""

    def __init__(self, model: ir.Model) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # numpy needs the cores next
        surgery.prune(model)
        self._types = {value.name: value.dtype.numpy() for value in model.graph.inputs}
        self._names = [value.name for value in model.graph.outputs]
        try:
            data = surgery.as_proto(model).SerializeToString()
            self._session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise Unfit(f"the float graph does not load: {first_line(error)}") from error

    def __call__(self, feeds: Feeds) -> dict[str, np.ndarray]:
        given = {name: feeds[name].astype(dtype, copy=False) for name, dtype in self._types.items()}
        try:
            return given | dict(zip(self._names, self._session.run(None, given), strict=True))
        except Exception as error:
            raise Unfit(f"the float graph does not run: {first_line(error)}") from error


@dataclass
class Channels:
    """An operand of a product with a weight, along the axis that is summed over."""

    low: np.ndarray
    high: np.ndarray
    sums: np.ndarray
    squares: np.ndarray
    count: int

    @classmethod
    def of(cls, array: np.ndarray, axis: int) -> Channels:
        others = tuple(i for i in range(array.ndim) if i != axis % array.ndim)
        extremes = array.min(others, initial=0), array.max(others, initial=0)
        sums = array.sum(others, dtype=np.float64), np.square(array).sum(others, dtype=np.float64)
        return cls(*extremes, *sums, array.size // max(array.shape[axis], 1))

    def __add__(self, other: Channels) -> Channels:
        extremes = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Channels(
            *extremes, self.sums + other.sums, self.squares + other.squares, self.count + other.count
        )


@dataclass
class ObservedRanges:
    """By the names of tensors, but for `channels` and `work`, which go by those of nodes."""

    extremes: dict[str, list[Range]] = field(default_factory=dict)  # on each sample
    probed: dict[str, float] = field(default_factory=dict)  # the largest size on any sample or probe
    channels: dict[str, Channels] = field(default_factory=dict)
    work: dict[str, int] = field(default_factory=dict)  # multiply-adds, or else the elements that it reads

    @functools.cached_property
    def ranges(self) -> dict[str, Range]:
        return {
            name: (min(r[0] for r in each), max(r[1] for r in each)) for name, each in self.extremes.items()
        }

    def peak(self, name: str) -> float:
        return max(map(abs, self.ranges.get(name, (0.0,))))


def tensors(
    model: ir.Model, samples: Iterable[Feeds], go_on: Callable[[], None]
) -> Iterator[dict[str, np.ndarray]]:
    """Yield each sample's float tensors."""
    tapped = model.clone()
    results = (value for node in tapped.graph for value in node.outputs if not value.is_graph_output())
    tapped.graph.outputs.extend([v for v in results if v.uses() and v.dtype in (ir.DataType.FLOAT, None)])
    run = RangeObserver(tapped)
    for feeds in samples:
        go_on()
        yield {
            name: x for name, x in run(feeds).items() if isinstance(x, np.ndarray) and x.dtype == np.float32
        }


def observe(
    model: ir.Model, samples: Sequence[Feeds], probes: Sequence[Feeds], go_on: Callable[[], None]
) -> ObservedRanges:
    """`probes` set no range. They show the tensors that have none, such as a mask that no sample pads."""
    seen = ObservedRanges()
    constants = {name: v.const_value.numpy() for name, v in model.graph.initializers.items()}
    for name, array in constants.items():
        seen.probed[name] = max(map(abs, _range(array))) if array.dtype == np.float32 else 0.0
    for index, values in enumerate(tensors(model, [*samples, *probes], go_on)):
        for name, array in values.items():
            low, high = _range(array)
            seen.probed[name] = max(seen.probed.get(name, 0.0), -low, high)
            if index < len(samples):
                seen.extremes.setdefault(name, []).append((low, high))
        everything = constants | values
        for node in model.graph if index < len(samples) else ():
            seen.work[node.name] = seen.work.get(node.name, 0) + _work(node, everything)
            if (axis := summed_axis(node)) is not None and (
                operand := values.get(node.inputs[0].name)
            ) is not None:
                with np.errstate(all="ignore"):
                    new = Channels.of(operand, axis)
                seen.channels[node.name] = seen.channels[node.name] + new if index else new
    return seen


def summed_axis(node: ir.Node) -> int | None:
    """Return the axis of a product's first operand that meets its weight; None where it has no weight."""
    if node.op_type not in ("Conv", "Gemm", "MatMul") or node.domain or node.inputs[0].is_initializer():
        return None
    if not node.inputs[1].is_initializer() or (
        node.op_type == "MatMul" and len(node.inputs[1].const_value.shape) != 2
    ):
        return None
    return 1 if node.op_type == "Conv" else 0 if node.attributes.get_int("transA", 0) else -1


def _range(array: np.ndarray) -> Range:
    low, high = float(np.fmin.reduce(array, None, initial=0)), float(np.fmax.reduce(array, None, initial=0))
    return max(low, -HUGE), min(high, HUGE)


def _work(node: ir.Node, values: Mapping[str, np.ndarray]) -> int:
    names, result = (
        [value and value.name for value in node.inputs],
        values.get(node.outputs[0].name, np.zeros(0)),
    )
    if work.is_product(node.op_type) and {*(read := work.operands(node.op_type, names))} <= values.keys():
        return work.multiply_adds(node.op_type, [values[name].shape for name in read], result.shape)
    return sum(values[name].size for name in names if name in values)
