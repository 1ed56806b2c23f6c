"""What the name of an op says about its kind."""

import pytest

from graphcheck.graph.ops import kind_of
from graphcheck.tensors.trace import Op


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        ("QLinearConv", Op.PRODUCT | Op.QUANTIZED | Op.SCALED_BIAS),
        ("DequantizeLinear", Op.QUANTIZED | Op.DEQUANTIZES),
        ("DynamicQuantizeMatMul", Op.PRODUCT | Op.QUANTIZED),
        ("Reshape", Op.REARRANGES | Op.SIZED),
        ("addmm", Op.PRODUCT),
        ("grouped_mm", Op.PRODUCT),
        ("QMoE", Op.PRODUCT | Op.ROUTES | Op.QUANTIZED),
        ("LinearAttention", Op.PRODUCT | Op.RECURS),
        ("LinearAttentionGate", Op.OTHER),
        ("upsample_linear", Op.OTHER),
        ("convert_element_type", Op.OTHER),
    ],
)
def test_op_names_become_kinds(op, kind):
    assert kind_of(op) == kind
