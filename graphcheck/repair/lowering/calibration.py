"""Runs the float graph on the samples, and keeps what lowering it needs to know of each tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphcheck.repair.lowering import products
from graphcheck.repair.lowering.float_session import Arrays, FloatSession
from graphcheck.tensors.metrics import HUGE


class TensorRange(NamedTuple):
    """The least and the largest of a tensor's values. It includes zero, as every grid does."""

    low: float
    high: float

    @classmethod
    def of(cls, array: np.ndarray) -> TensorRange:
        """Return an array's range, without NaN and with `HUGE` for anything larger."""
        low = float(np.fmin.reduce(array, None, initial=0))
        high = float(np.fmax.reduce(array, None, initial=0))
        return cls(max(low, -HUGE), min(high, HUGE))

    @property
    def peak(self) -> float:
        return max(abs(self.low), abs(self.high))

    def scaled(self, factor: float) -> TensorRange:
        return TensorRange(self.low * factor, self.high * factor)


@dataclass(frozen=True)
class ChannelStatistics:
    """Of the operand of a product with a weight, with one entry for each channel that is summed over."""

    low: np.ndarray
    high: np.ndarray
    sums: np.ndarray
    squares: np.ndarray
    count: int  # of the elements in each channel

    @classmethod
    def of(cls, array: np.ndarray, axis: int) -> ChannelStatistics:
        other_axes = tuple(other for other in range(array.ndim) if other != axis % array.ndim)
        with np.errstate(all="ignore"):
            return cls(
                low=array.min(other_axes, initial=0),
                high=array.max(other_axes, initial=0),
                sums=array.sum(other_axes, dtype=np.float64),
                squares=np.square(array).sum(other_axes, dtype=np.float64),
                count=array.size // max(array.shape[axis], 1),
            )

    def __add__(self, other: ChannelStatistics) -> ChannelStatistics:
        return ChannelStatistics(
            low=np.minimum(self.low, other.low),
            high=np.maximum(self.high, other.high),
            sums=self.sums + other.sums,
            squares=self.squares + other.squares,
            count=self.count + other.count,
        )


@dataclass
class Calibration:
    """What was seen of the float graph."""

    # By the names of tensors.
    sample_ranges: dict[str, list[TensorRange]] = field(default_factory=dict)  # one for each sample
    probed_peaks: dict[str, float] = field(default_factory=dict)  # the largest size on any sample or probe
    # By the names of nodes, and over all samples.
    channels: dict[str, ChannelStatistics] = field(default_factory=dict)
    work: dict[str, int] = field(default_factory=dict)  # multiply-adds, or else the elements that it reads

    @functools.cached_property
    def ranges(self) -> dict[str, TensorRange]:
        """Each tensor's range over all samples."""
        ranges = {}
        for name, on_samples in self.sample_ranges.items():
            lows, highs = zip(*on_samples, strict=True)
            ranges[name] = TensorRange(min(lows), max(highs))
        return ranges

    def sample_peak(self, name: str) -> float:
        """Return a tensor's largest size on the samples; zero if it was not seen."""
        return self.ranges[name].peak if name in self.ranges else 0.0

    def probed_peak(self, name: str) -> float:
        """Return the largest size of a tensor or a constant on samples and probes; zero if it is no float."""
        return self.probed_peaks.get(name, 0.0)


def calibrate(
    model: ir.Model, samples: Sequence[Arrays], probes: Sequence[Arrays], check_time: Callable[[], None]
) -> Calibration:
    """Return what the samples and the probes show of a float graph. `check_time` is called before each run.

    Probes set no range. They show the tensors that have none, such as a mask that no sample pads.
    """
    calibration = Calibration()
    constants = {name: value.const_value.numpy() for name, value in model.graph.initializers.items()}
    for name, array in constants.items():
        if array.dtype == np.float32:
            calibration.probed_peaks[name] = TensorRange.of(array).peak

    for index, tensors in enumerate(float_tensors(model, [*samples, *probes], check_time)):
        is_sample = index < len(samples)
        for name, array in tensors.items():
            tensor_range = TensorRange.of(array)
            calibration.probed_peaks[name] = max(calibration.probed_peak(name), tensor_range.peak)
            if is_sample:
                calibration.sample_ranges.setdefault(name, []).append(tensor_range)
        if is_sample:
            _add_work(calibration, model, constants | tensors)
            _add_channels(calibration, model, tensors)
    return calibration


def float_tensors(
    model: ir.Model, runs: Iterable[Arrays], check_time: Callable[[], None]
) -> Iterator[dict[str, np.ndarray]]:
    """Yield, for each run's inputs, every float32 tensor of the graph that is not a constant."""
    session = FloatSession(_with_floats_tapped(model))
    for feeds in runs:
        check_time()
        yield {name: tensor for name, tensor in session.run(feeds).items() if _is_float32_array(tensor)}


def _is_float32_array(tensor: object) -> bool:
    return isinstance(tensor, np.ndarray) and tensor.dtype == np.float32


def _with_floats_tapped(model: ir.Model) -> ir.Model:
    """Return a copy in which each result that is read, and that may be a float, is an output."""
    tapped = model.clone()
    taps = []
    for node in tapped.graph:
        for value in node.outputs:
            may_be_float = value.dtype in (ir.DataType.FLOAT, None)
            if may_be_float and value.uses() and not value.is_graph_output():
                taps.append(value)
    tapped.graph.outputs.extend(taps)
    return tapped


def _add_channels(calibration: Calibration, model: ir.Model, tensors: Arrays) -> None:
    for node in model.graph:
        axis = products.summed_axis(node)
        if axis is None or node.inputs[0].name not in tensors:
            continue
        statistics = ChannelStatistics.of(tensors[node.inputs[0].name], axis)
        if node.name in calibration.channels:
            statistics = calibration.channels[node.name] + statistics
        calibration.channels[node.name] = statistics


def _add_work(calibration: Calibration, model: ir.Model, arrays: Arrays) -> None:
    for node in model.graph:
        calibration.work[node.name] = calibration.work.get(node.name, 0) + _work_of(node, arrays)


def _work_of(node: ir.Node, arrays: Arrays) -> int:
    """Return a product's multiply-adds in one run, or the elements that any other node reads."""
    inputs = ["" if value is None else value.name for value in node.inputs]
    if products.is_product(node.op_type):
        operands = products.operands(node.op_type, inputs)
        if all(name in arrays for name in operands):
            result = arrays.get(node.outputs[0].name, np.zeros(0))
            shapes = [arrays[name].shape for name in operands]
            return products.multiply_adds(node.op_type, shapes, result.shape)
    return sum(arrays[name].size for name in inputs if name in arrays)
