"""Measures what a low-precision file gains and costs: its errors, its low work, its size and its speed."""

from __future__ import annotations

import collections
import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from graphcheck.candidates.onnx import taps
from graphcheck.graph import arithmetic, unrolling
from graphcheck.graph.file import Graph
from graphcheck.repair.lowering import products
from graphcheck.repair.lowering.calls import KeptCall, Play
from graphcheck.repair.lowering.float_session import Arrays
from graphcheck.repair.lowering.scoring import SplitScore, run_deployed
from graphcheck.repair.lowering.trials import Trials
from graphcheck.repair.workshop import Files, Workshop, graphs_of, paths_of, quietly
from graphcheck.results import Figures
from graphcheck.runtime import tensor_files
from graphcheck.tensors.trace import Op

_TIMED_RUNS = 5  # the least of several is the one that other programs disturbed least
_ROUND_FIRST_OPERAND_INSIDE = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MatMulNBits")


class MeasuredFiles(NamedTuple):
    """What the report says of a model's files."""

    figures: Figures
    products_in_float: list[str]


class _CountedProduct(NamedTuple):
    node: str
    multiply_adds: int
    is_low: bool  # all of its operands are


class _TensorForm(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def measure(files: Files, score: SplitScore, trials: Trials) -> MeasuredFiles:
    """Return the figures of files that have been scored."""
    shop = trials.shop
    sample = trials.scorer.searched[0]
    # Where the given files round only their weights, that is all that a low product means.
    by_weights = not any(map(arithmetic.rounds_to_integers, graphs_of(trials.given)))
    by_weights = by_weights and any(file.source.quantized for file in trials.given.parts)
    with quietly():
        seconds, first_feeds = _timed(files, sample, shop)
        counted = []
        for part, feeds in first_feeds.items():
            counted += _count_products(files.parts[part].source.graph, feeds, shop, by_weights=by_weights)

    total_work = sum(product.multiply_adds for product in counted)
    low_work = sum(product.multiply_adds for product in counted if product.is_low)
    figures = Figures(
        error=score.searched.worst,
        held_out=score.held_out.worst if trials.scorer.held_out else None,
        low_share=low_work / total_work if total_work else 0.0,
        bytes=shop.room.destination.size(paths_of(files)),
        seconds=seconds,
    )
    return MeasuredFiles(figures, [product.node for product in counted if not product.is_low])


def _timed(files: Files, sample: Play, shop: Workshop) -> tuple[float, dict[int, Arrays]]:
    """Return the seconds of a sample's calls, and the feeds of each file's first one.

    The files run as they are deployed, without the simulated rounding of fp16.
    """
    options = dataclasses.replace(shop.job.options, opt_level=files.step.loaded.opt_level, round_fp16=False)
    as_deployed = files.map(lambda file: file.source.on(file.loaded.worker, options, shop.job.scratch))
    least_seconds: dict[KeptCall, float] = {}
    first_feeds: dict[int, Arrays] = {}

    def run(call: KeptCall, feeds: Arrays) -> Arrays:
        first_feeds.setdefault(call.part, feeds)
        started = time.perf_counter()
        outputs = run_deployed(as_deployed, call, feeds)
        least_seconds[call] = min(time.perf_counter() - started, least_seconds.get(call, math.inf))
        return outputs

    for _ in range(_TIMED_RUNS):
        collections.deque(sample.on(run), maxlen=0)
    for file in as_deployed.parts:
        file.close()
    return sum(least_seconds.values()), first_feeds


def _count_products(
    nested: Graph, feeds: Arrays, shop: Workshop, *, by_weights: bool
) -> list[_CountedProduct]:
    """List the products of the branches that these feeds take, with the work that they do."""

    def evaluate(graph: Graph, names: list[str]) -> dict[str, np.ndarray]:
        values = taps.Tapping(graph, feeds, shop.cpu_worker(), shop.job.scratch).run(names)
        return {name: value.read() for name, value in values.items()}

    graph = unrolling.unrolled(nested, evaluate)
    nodes = [node for node in graph.nodes if products.is_product(node.op_type)]
    names = []
    for node in nodes:
        names += [*products.operands(node.op_type, node.input), _first_result(node)]
    forms = _forms_of(list(dict.fromkeys(names)), graph, feeds, shop)

    counted = []
    for node in nodes:
        operands = products.operands(node.op_type, node.input)
        shapes = [forms[name].shape for name in operands]
        multiply_adds = products.multiply_adds(node.op_type, shapes, forms[_first_result(node)].shape)
        if by_weights or node.op_type in _ROUND_FIRST_OPERAND_INSIDE:
            operands = operands[1:]
        is_low = all(_is_low(graph, name, forms[name].dtype) for name in operands)
        counted.append(_CountedProduct(node.name, multiply_adds, is_low))
    return counted


def _first_result(node: onnx.NodeProto) -> str:
    """Return the first result that has a name; a recurrent layer may leave some out."""
    return next(name for name in node.output if name)


def _forms_of(names: Sequence[str], graph: Graph, feeds: Arrays, shop: Workshop) -> dict[str, _TensorForm]:
    """Return the shapes and types that some tensors have on these feeds."""
    tapping = taps.Tapping(graph, feeds, shop.cpu_worker(), shop.job.scratch)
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
