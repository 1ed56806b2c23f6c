"""Says which of a file's fused operators its repair has lost. Its maker chose them for their speed."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable

from graphcheck.graph.file import Graph

# onnxruntime's own ops that only store or multiply numbers in few bits. The figures account for those.
_OF_LOW_PRECISION = re.compile(
    r"MatMulNBits|MatMulBnb4|GatherBlockQuantized|MatMulIntegerToFloat|DynamicQuantize.*|QGemm|QLinear.*"
    r"|(Deq|Q)uantizeLinear"
)
_IN_THE_STANDARD_DOMAIN = {"Attention", "RotaryEmbedding", "SimplifiedLayerNormalization"}


def fused_ops(graphs: Iterable[Graph]) -> collections.Counter[str]:
    """Count the fused operators of some graphs, by their types."""
    counts = collections.Counter[str]()
    for graph in graphs:
        for node in graph.every_node():
            is_contributed = node.domain == "com.microsoft" and not _OF_LOW_PRECISION.fullmatch(node.op_type)
            if is_contributed or node.op_type in _IN_THE_STANDARD_DOMAIN:
                counts[node.op_type] += 1
    return counts


def remarks_on(before: Iterable[Graph], after: Iterable[Graph]) -> list[str]:
    """Return a sentence on the fused operators that are gone, and on those in their place; or none."""
    had = fused_ops(before)
    has = fused_ops(after)
    if not had - has:
        return []
    lost = ", ".join(f"{count} of {had[op]} {op}" for op, count in (had - has).items())
    sentence = f"These fused operators had to go, which may cost speed: {lost}."
    if has - had:
        gained = ", ".join(f"{count} {op}" for op, count in (has - had).items())
        sentence += f" The result has {gained} in their place."
    return [sentence]
