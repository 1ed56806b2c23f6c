"""Translates the names of ops into what they do."""

from __future__ import annotations

import functools
import re

from graphcheck.tensors.trace import Op

# Products, norms and quantization are also recognized under torch's and vendors' names.
_PATTERNS = {
    Op.REARRANGES: r"^(Reshape|Flatten|Squeeze|Unsqueeze|Identity|Transpose|Reorder(In|Out)put|Memcpy\w+)$",
    Op.EXPANDS: r"^Expand$",
    Op.MEASURES: r"^(Shape|Size)$",
    Op.SIZED: r"^(Reshape|Squeeze|Split|Expand)$",
    Op.CONSTANT: r"^Constant$",
    Op.PRODUCT: r"(?i)^(?!convert|.*quantize_?linear|.*upsample|.*AttentionGate$)"
    r"(.*(conv|matmul|gemm|linear$|einsum|attention|rnn|lstm|gru|DeltaNet|dot$|grouped_mm)|(add|b|badd|addb)?m[mv]$|Q?MoE$)",
    Op.ATTENDS: r"^(?!Linear)[A-Z]\w*Attention$|^Attention$",
    Op.RECURS: r"^(CausalConvWithState|LinearAttention|GatedDeltaNet)$",
    Op.ROUTES: r"^Q?MoE$",
    Op.NORM: r"(?i)norm",
    Op.AFFINE: r"^(BatchNormalization|Add|Mul)$",
    Op.SORTS: r"^TopK$",
    Op.BRANCHES: r"^(If|Loop|Scan)$",
    Op.DRAWS: r"^(Random|Bernoulli|Multinomial|Dropout)",
    Op.QUANTIZED: r"[Qq]uantize|Integer|^QLinear|^QGemm|^QAttention|NBits|Bnb4|^QEmbed|^QMoE",
    Op.QUANTIZES: r"^QuantizeLinear$",
    Op.DEQUANTIZES: r"^DequantizeLinear$",
    Op.SCALED_BIAS: r"^(QLinear|QGemm)",
}


@functools.cache
def kind_of(op: str) -> Op:
    """Return what an op of this name does."""
    return Op.by_table(_PATTERNS, lambda pattern: re.search(pattern, op))
