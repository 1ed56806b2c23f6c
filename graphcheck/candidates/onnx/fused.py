"""The results inside onnxruntime's fused nodes, which no tap can reach.

They are computed from a node's operands as its definition says, so that each module that the node replaces
has a partner, and a wrong weight is blamed on its owner.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from graphcheck.graph.ops import kind_of
from graphcheck.tensors.metrics import as_real
from graphcheck.tensors.trace import Op, Traced

Operands = Mapping[int, Traced]  # by position; those that were not tapped are absent
Inner = tuple[str, tuple[int, ...], tuple[int, ...], Op, Callable[..., np.ndarray]]
_QKV = ("query", "key", "value")


def inside(node: onnx.NodeProto, known: Mapping[str, Traced], provider: str | None) -> Iterator[Traced]:
    """Yield the inner results of a node, given the tensors before it."""
    if node.domain != "com.microsoft" or node.op_type not in _INNER:
        return
    present = {p: known[name] for p, name in enumerate(node.input) if name in known}
    operands = {p: item for p, item in present.items() if item.role != "untapped"}
    settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if 0 not in operands or len(operands) < len(present):
        return
    for label, positions, shape, kind, compute in _INNER[node.op_type](operands, settings):
        used = [operands[position] for position in positions]
        dtype = used[-1].dtype
        # What only takes a piece of an operand belongs to the node that made it.
        maker = (
            used[0]
            if len(used) == 1
            else dataclasses.replace(used[0], node=node.name, op=node.op_type, provider=provider)
        )
        read = functools.partial(_computed, compute, used, dtype)
        parents = tuple(item.name for item in used)
        yield Traced(
            f"{node.name}/{label}",
            shape,
            dtype,
            read,
            maker.node,
            maker.op,
            "result",
            parents,
            None,
            maker.provider,
            kind,
        )


def _computed(compute: Callable[..., np.ndarray], operands: list[Traced], dtype: np.dtype) -> np.ndarray:
    arrays = (item.read() for item in operands)
    return compute(*(array if array.dtype.kind == "i" else as_real(array) for array in arrays)).astype(dtype)


def _thirds(widths: list[int]) -> Iterator[tuple[int, str, slice]]:
    for position, label in enumerate(_QKV):
        yield position, label, slice(sum(widths[:position]), sum(widths[: position + 1]))


def _group_query(of: Operands, settings: dict[str, Any]) -> Iterator[Inner]:
    heads, (*rows, width) = [settings["num_heads"], *[settings["kv_num_heads"]] * 2], of[0].shape
    for _, label, part in _thirds([width // sum(heads) * count for count in heads]) if 1 not in of else ():
        yield (
            label,
            (0,),
            (*rows, part.stop - part.start),
            Op.OTHER,
            lambda packed, part=part: packed[..., part],
        )


def _multi_head(of: Operands, settings: dict[str, Any]) -> Iterator[Inner]:
    if 3 in of and all(position in of and len(of[position].shape) == 3 for position in range(3)):
        for position, label, part in _thirds([of[position].shape[-1] for position in range(3)]):
            yield (
                label,
                (position, 3),
                of[position].shape,
                Op.AFFINE,
                lambda x, bias, part=part: x + bias[part],
            )


def _attention(of: Operands, settings: dict[str, Any]) -> Iterator[Inner]:
    for _, label, part in _thirds(settings.get("qkv_hidden_sizes") or [of[1].shape[1] // 3] * 3):

        def project(x: np.ndarray, weight: np.ndarray, *bias: np.ndarray, part: slice = part) -> np.ndarray:
            return x @ weight[:, part] + sum(each[part] for each in bias)

        yield (
            label,
            (0, 1, 2)[: 2 + (2 in of)],
            (*of[0].shape[:-1], part.stop - part.start),
            kind_of("MatMul"),
            project,
        )


def _biased(position: int) -> Callable[[Operands, dict[str, Any]], Iterator[Inner]]:
    def inner(of: Operands, settings: dict[str, Any]) -> Iterator[Inner]:
        if position in of:
            yield "biased", (0, position), of[0].shape, Op.AFFINE, np.add

    return inner


def _skip_norm(bias: int) -> Callable[[Operands, dict[str, Any]], Iterator[Inner]]:
    """Fusing may put either summand first, and the bias is that of the product among them."""

    def inner(of: Operands, settings: dict[str, Any]) -> Iterator[Inner]:
        if bias in of:
            position = int(Op.PRODUCT in of[1].kind and Op.PRODUCT not in of[0].kind)
            yield "biased", (position, bias), of[position].shape, Op.AFFINE, np.add

    return inner


def _embeddings(of: Operands, settings: dict[str, Any]) -> Iterator[Inner]:
    for label, ids, table in (("words", 0, 2), ("segments", 1, 4)):
        if ids in of and table in of:
            yield (
                label,
                (ids, table),
                (*of[ids].shape, of[table].shape[1]),
                Op.OTHER,
                lambda ids, table: table[ids],
            )


_INNER = {
    "GroupQueryAttention": _group_query,
    "MultiHeadAttention": _multi_head,
    "Attention": _attention,
    "BiasGelu": _biased(1),
    "FastGelu": _biased(1),
    "SkipLayerNormalization": _skip_norm(4),
    "SkipSimplifiedLayerNormalization": _skip_norm(3),
    "EmbedLayerNormalization": _embeddings,
}
