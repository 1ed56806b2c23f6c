"""Says what ExecuTorch's kernels and XNNPACK's nodes do."""

from __future__ import annotations

import functools

from graphcheck.tensors.trace import Op

_KERNELS = {
    Op.REARRANGES: "view et_view view_copy permute_copy transpose_copy t_copy squeeze_copy unsqueeze_copy "
    "alias_copy detach_copy lift_fresh_copy clone _clone_dim_order",
    Op.EXPANDS: "expand_copy",
    Op.MEASURES: "full_like zeros_like ones_like",
    Op.SIZED: "view et_view view_copy squeeze_copy expand_copy split_copy split_with_sizes_copy",
    Op.PRODUCT: "addmm mm bmm linear convolution mixed_linear mixed_mm custom_sdpa sdpa_with_kv_cache",
    Op.ATTENDS: "custom_sdpa sdpa_with_kv_cache",
    Op.NORM: "native_layer_norm native_group_norm _native_batch_norm_legit "
    "_native_batch_norm_legit_no_training",
    Op.AFFINE: "add mul _native_batch_norm_legit_no_training",
    Op.SORTS: "topk sort",
    Op.DRAWS: "rand randn native_dropout",
}
_NODES = {
    Op.REARRANGES: "StaticReshape StaticTranspose Copy",
    Op.SIZED: "StaticReshape",
    Op.PRODUCT: "FullyConnected Conv2d DepthwiseConv2d ConvTranspose2d BatchMatrixMultiply "
    "ScaledDotProductAttention",
    Op.ATTENDS: "ScaledDotProductAttention",
    Op.AFFINE: "Add Multiply",
}


def short_name(op: str) -> str:
    """Return the name of an op such as "aten::add" or "XNNAdd", without its maker's."""
    return op.rpartition("::")[2].removeprefix("XNN")


@functools.cache
def kind_of(op: str) -> Op:
    """Return what an op does, as far as its name says."""
    kind = Op.by_table(
        _NODES if op.startswith("XNN") else _KERNELS, lambda ops: short_name(op) in ops.split()
    )
    return kind | Op.QUANTIZED if op.startswith("quantized_decomposed::") else kind
