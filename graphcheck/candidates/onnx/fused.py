"""The results inside onnxruntime's fused nodes, which no tap can reach.

They are computed from a node's operands as its definition says, so that each module that the node replaces
has a partner, and a wrong weight is blamed on its owner. Nothing is computed until it is read.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from graphcheck.graph.ops import kind_of
from graphcheck.tensors.metrics import as_real
from graphcheck.tensors.trace import Op, Traced

_ByPosition = Mapping[int, Traced]  # a node's operands; those that it leaves out are absent
_Attributes = Mapping[str, Any]

_WEIGHTS_OF_SKIP_NORMS = {
    "SkipLayerNormalization": slice(2, 4),
    "SkipSimplifiedLayerNormalization": slice(2, 3),
}
_SUM_AT = 3  # among a skip norm's outputs


@dataclasses.dataclass(frozen=True)
class _InnerResult:
    """How to compute one result that a fused node keeps to itself."""

    label: str
    operands: Sequence[Traced]  # the result has the last one's dtype
    compute: Callable[..., np.ndarray]  # takes the operands' arrays
    shape: tuple[int, ...]
    kind: Op = Op.OTHER

    @property
    def dtype(self) -> np.dtype:
        return self.operands[-1].dtype

    def read(self) -> np.ndarray:
        arrays = []
        for operand in self.operands:
            array = operand.read()
            is_index = array.dtype.kind == "i"
            arrays.append(array if is_index else as_real(array))
        return self.compute(*arrays).astype(self.dtype)


def inside(node: onnx.NodeProto, known: Mapping[str, Traced], provider: str | None) -> Iterator[Traced]:
    """Yield the inner results of a node, given the tensors before it. They need all its operands tapped."""
    if node.domain != "com.microsoft" or node.op_type not in _INNER_RESULTS:
        return
    operands = {position: known[name] for position, name in enumerate(node.input) if name in known}
    if 0 not in operands or any(operand.role == "untapped" for operand in operands.values()):
        return
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    for inner in _INNER_RESULTS[node.op_type](operands, attributes):
        traced = Traced(
            f"{node.name}/{inner.label}",
            inner.shape,
            inner.dtype,
            inner.read,
            node=node.name,
            op=node.op_type,
            parents=tuple(operand.name for operand in inner.operands),
            provider=provider,
            kind=inner.kind,
        )
        if len(inner.operands) == 1:  # what only takes a piece of an operand belongs to the node that made it
            whole = inner.operands[0]
            traced = dataclasses.replace(traced, node=whole.node, op=whole.op, provider=whole.provider)
        yield traced


def sum_of(node: onnx.NodeProto) -> str | None:
    """Return the output in which a skip norm gives the sum that its other results are computed from."""
    if node.op_type not in _WEIGHTS_OF_SKIP_NORMS or len(node.output) <= _SUM_AT:
        return None
    return node.output[_SUM_AT] or None


def weights_of_norm(node: onnx.NodeProto) -> list[str]:
    """Return what a skip norm applies to its sum."""
    return [name for name in node.input[_WEIGHTS_OF_SKIP_NORMS[node.op_type]] if name]


def _query_key_value(widths: Sequence[int]) -> dict[str, slice]:
    """Return the columns of the query, the key and the value, where they lie side by side."""
    columns = {}
    for position, label in enumerate(("query", "key", "value")):
        columns[label] = slice(sum(widths[:position]), sum(widths[: position + 1]))
    return columns


def _unpacked_heads(operands: _ByPosition, attributes: _Attributes) -> Iterator[_InnerResult]:
    """Yield the query, key and value of a `GroupQueryAttention` that has them packed in its first operand."""
    if 1 in operands:  # the key is an operand of its own
        return
    packed = operands[0]
    heads = [attributes["num_heads"], attributes["kv_num_heads"], attributes["kv_num_heads"]]
    head_size = packed.shape[-1] // sum(heads)
    for label, columns in _query_key_value([head_size * count for count in heads]).items():
        shape = _with_width(packed.shape, columns)
        yield _InnerResult(label, [packed], functools.partial(_take_columns, columns), shape)


def _biased_heads(operands: _ByPosition, attributes: _Attributes) -> Iterator[_InnerResult]:
    """Yield the query, key and value of a `MultiHeadAttention`, each with its share of the one bias."""
    bias = operands.get(3)
    unbiased = [operands[position] for position in range(3) if position in operands]
    are_separate = len(unbiased) == 3 and all(len(operand.shape) == 3 for operand in unbiased)
    if bias is None or not are_separate:
        return
    shares = _query_key_value([operand.shape[-1] for operand in unbiased])
    for operand, (label, columns) in zip(unbiased, shares.items(), strict=True):
        add_share = functools.partial(_add_columns, columns)
        yield _InnerResult(label, [operand, bias], add_share, operand.shape, Op.AFFINE)


def _projected_heads(operands: _ByPosition, attributes: _Attributes) -> Iterator[_InnerResult]:
    """Yield the query, key and value of an `Attention`, which projects them with one weight and one bias."""
    hidden = operands[0]
    weight = operands[1]
    used = [hidden, weight, operands[2]] if 2 in operands else [hidden, weight]
    widths = attributes.get("qkv_hidden_sizes") or [weight.shape[1] // 3] * 3
    for label, columns in _query_key_value(widths).items():
        shape = _with_width(hidden.shape, columns)
        yield _InnerResult(label, used, functools.partial(_project, columns), shape, kind_of("MatMul"))


def _quantized_heads(operands: _ByPosition, attributes: _Attributes) -> Iterator[_InnerResult]:
    """Yield the query, key and value of a `QAttention`, whose input and weight are integers."""
    present = [position for position in (0, 1, 3, 4, 6, 7, 2) if position in operands]  # the bias is a float
    used = [operands[position] for position in present]
    for label, columns in _query_key_value([operands[1].shape[1] // 3] * 3).items():
        shape = _with_width(operands[0].shape, columns)
        project = functools.partial(_project_integers, columns, present)
        yield _InnerResult(label, used, project, shape, kind_of("MatMulInteger"))


def _biased_input(operands: _ByPosition, attributes: _Attributes) -> Iterator[_InnerResult]:
    """Yield what a fused GELU is applied to: its input plus its bias."""
    if 1 in operands:
        yield _biased(operands[0], operands[1])


def _biased_summand(
    operands: _ByPosition, attributes: _Attributes, *, bias_at: int
) -> Iterator[_InnerResult]:
    """Yield the one of a skip norm's two summands that the bias belongs to, with the bias added.

    Fusing may put either summand first, and the bias is that of the product among them.
    """
    if bias_at not in operands:
        return
    only_second_is_product = Op.PRODUCT in operands[1].kind and Op.PRODUCT not in operands[0].kind
    summand = operands[1] if only_second_is_product else operands[0]
    yield _biased(summand, operands[bias_at])


def _embeddings(operands: _ByPosition, attributes: _Attributes) -> Iterator[_InnerResult]:
    """Yield the rows that an `EmbedLayerNormalization` looks up for the words and for the segments."""
    for label, ids_at, table_at in (("words", 0, 2), ("segments", 1, 4)):
        if ids_at in operands and table_at in operands:
            ids = operands[ids_at]
            table = operands[table_at]
            yield _InnerResult(label, [ids, table], _look_up, (*ids.shape, table.shape[1]))


def _biased(operand: Traced, bias: Traced) -> _InnerResult:
    return _InnerResult("biased", [operand, bias], np.add, operand.shape, Op.AFFINE)


def _with_width(shape: tuple[int, ...], columns: slice) -> tuple[int, ...]:
    return (*shape[:-1], columns.stop - columns.start)


def _take_columns(columns: slice, packed: np.ndarray) -> np.ndarray:
    return packed[..., columns]


def _add_columns(columns: slice, unbiased: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return unbiased + bias[columns]


def _project(
    columns: slice, hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None
) -> np.ndarray:
    product = hidden @ weight[:, columns]
    return product if bias is None else product + bias[columns]


def _project_integers(columns: slice, positions: list[int], *arrays: np.ndarray) -> np.ndarray:
    """Return some columns of a `QAttention`'s product, given its operands and their positions."""
    given = {position: array.astype(np.float32) for position, array in zip(positions, arrays, strict=True)}
    hidden = (given[0] - given.get(6, 0)) * given[3]
    weight = (given[1] - given.get(7, 0)) * given[4]
    return _project(columns, hidden, weight, given[2])


def _look_up(ids: np.ndarray, table: np.ndarray) -> np.ndarray:
    return table[ids]


_INNER_RESULTS: dict[str, Callable[[_ByPosition, _Attributes], Iterator[_InnerResult]]] = {
    "GroupQueryAttention": _unpacked_heads,
    "MultiHeadAttention": _biased_heads,
    "Attention": _projected_heads,
    "QAttention": _quantized_heads,
    "BiasGelu": _biased_input,
    "FastGelu": _biased_input,
    "SkipLayerNormalization": functools.partial(_biased_summand, bias_at=4),
    "SkipSimplifiedLayerNormalization": functools.partial(_biased_summand, bias_at=3),
    "EmbedLayerNormalization": _embeddings,
}
