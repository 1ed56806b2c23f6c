"""Measures what a low-precision file gains and costs: its errors, its low work, its size and its speed."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from graphcheck.candidates.onnx import taps
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.graph.file import Graph
from graphcheck.repair import writing
from graphcheck.repair.lowering import products
from graphcheck.repair.lowering.scoring import SplitScore
from graphcheck.repair.workshop import Workshop, quietly
from graphcheck.results import Figures
from graphcheck.runtime import tensor_files
from graphcheck.tensors.trace import Op

_TIMED_RUNS = 9  # the least of several is the one that other programs disturbed least
_ROUND_FIRST_OPERAND_INSIDE = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")


class MeasuredFile(NamedTuple):
    """What the report says of one file."""

    figures: Figures
    products_in_float: list[str]


class _CountedProduct(NamedTuple):
    node: str
    multiply_adds: int
    is_low: bool  # all of its operands are


class _TensorForm(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def measure(
    candidate: OnnxCandidate, score: SplitScore, shop: Workshop, *, has_held_out: bool
) -> MeasuredFile:
    """Return the figures of a file that has been scored."""
    with quietly():
        counted = _count_products(candidate, shop)
    total_work = sum(product.multiply_adds for product in counted)
    low_work = sum(product.multiply_adds for product in counted if product.is_low)
    figures = Figures(
        error=score.searched.worst,
        held_out=score.held_out.worst if has_held_out else None,
        low_share=low_work / total_work if total_work else 0.0,
        bytes=writing.size_of(candidate.source.graph.path),
        seconds=_seconds_per_run(candidate, shop),
    )
    return MeasuredFile(figures, [product.node for product in counted if not product.is_low])


def _seconds_per_run(candidate: OnnxCandidate, shop: Workshop) -> float:
    """Time the first sample as the file is deployed, without the simulated rounding of fp16."""
    feeds = candidate.feeds(shop.first_sample.case).arrays
    options = dataclasses.replace(shop.job.options, opt_level=candidate.loaded.opt_level, round_fp16=False)
    as_deployed = candidate.source.on(candidate.loaded.worker, options, shop.job.scratch)
    times = []
    for _ in range(_TIMED_RUNS):
        started = time.perf_counter()
        outputs = as_deployed.loaded.run(feeds)
        times.append(time.perf_counter() - started)
        tensor_files.discard(outputs)
    as_deployed.close()
    return min(times)


def _count_products(candidate: OnnxCandidate, shop: Workshop) -> list[_CountedProduct]:
    """List the products of the main graph, with the work that they do on the first sample."""
    graph = candidate.source.graph
    nodes = [node for node in graph.nodes if products.is_product(node.op_type)]
    names = []
    for node in nodes:
        names += [*products.operands(node.op_type, node.input), _first_result(node)]
    forms = _forms_of(list(dict.fromkeys(names)), candidate, shop)

    counted = []
    for node in nodes:
        operands = products.operands(node.op_type, node.input)
        shapes = [forms[name].shape for name in operands]
        multiply_adds = products.multiply_adds(node.op_type, shapes, forms[_first_result(node)].shape)
        if node.op_type in _ROUND_FIRST_OPERAND_INSIDE:
            operands = operands[1:]
        is_low = all(_is_low(graph, name, forms[name].dtype) for name in operands)
        counted.append(_CountedProduct(node.name, multiply_adds, is_low))
    return counted


def _first_result(node: onnx.NodeProto) -> str:
    """Return the first result that has a name; a recurrent layer may leave some out."""
    return next(name for name in node.output if name)


def _forms_of(names: Sequence[str], candidate: OnnxCandidate, shop: Workshop) -> dict[str, _TensorForm]:
    """Return the shapes and types that some tensors have on the first sample."""
    graph = candidate.source.graph
    feeds = candidate.feeds(shop.first_sample.case).arrays
    tapping = taps.Tapping(graph, feeds, shop.cpu_worker(), candidate.loaded.scratch)
    tensors: dict[str, Any] = dict(tapping.feeds)

    # A dequantized weight has the shape of its integers, which need no run.
    computed = [
        name for name in names if name in graph.producer and _stored_as(graph, name) not in graph.weights
    ]
    if computed:
        tensors.update(tapping.run(computed))
        tensor_files.discard({name: tensors[name] for name in computed})

    forms = {}
    for name in names:
        if name in tensors:
            forms[name] = _TensorForm(tensors[name].shape, tensors[name].dtype)
        else:
            weight = graph.weights[_stored_as(graph, name)]
            forms[name] = _TensorForm(
                tuple(weight.dims), onnx.helper.tensor_dtype_to_np_dtype(weight.data_type)
            )
    return forms


def _stored_as(graph: Graph, name: str) -> str:
    """Return the integers that a tensor was dequantized from, or else the tensor itself."""
    node = graph.producer.get(name)
    if node is not None and node.op_type == "DequantizeLinear":
        return node.input[0]
    return name


def _is_low(graph: Graph, name: str, dtype: np.dtype) -> bool:
    """Say whether an operand is narrower than float32, or was dequantized and at most rearranged since."""
    if dtype.itemsize < np.dtype(np.float32).itemsize:
        return True
    while name in graph.producer and Op.REARRANGES in graph.kind(graph.producer[name]):
        name = graph.producer[name].input[0]
    return _stored_as(graph, name) != name
