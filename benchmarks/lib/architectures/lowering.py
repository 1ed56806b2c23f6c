"""Lowers a float32 file with onnxruntime's stock tools, as their users call them.

A static quantizer is calibrated on the very sample that is checked, so no range is too narrow for it.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import float16, onnx_model

from architectures.running import Unusable

PRODUCTS = ("Conv", "MatMul", "Gemm")
_UINT8 = quantization.QuantType.QUInt8
_INT4_BLOCK = 32  # so that a row of a narrowed model still has two blocks

Feeds = dict[str, np.ndarray]


class _OneSample(quantization.CalibrationDataReader):
    def __init__(self, feeds: Feeds) -> None:
        self._waiting = iter([feeds])

    def get_next(self) -> Feeds | None:
        return next(self._waiting, None)


def lower(kind: str, source: Path, target: Path, feeds: Feeds) -> None:
    """Write a file of one of `outcomes.HEALTHY_KINDS`. A tool that refuses the graph raises its own error."""
    model = onnx.load(source)
    if kind == "fp16":
        _to_fp16(model, target)
        return

    del model.graph.value_info[:]  # the quantizers' shape inference trips over dynamo's
    if kind == "dynamic":
        quantization.quantize_dynamic(model, target, weight_type=_UINT8)
    elif kind == "static-products":
        _to_static_int8(model, target, feeds, per_channel=True, op_types_to_quantize=list(PRODUCTS))
    elif kind == "static-all":
        _to_static_int8(model, target, feeds)
    elif kind == "int4":
        _to_int4(model, target)
    else:
        raise ValueError(f"No tool makes a file of the kind {kind!r}.")


def _to_fp16(model: onnx.ModelProto, target: Path) -> None:
    halved = onnx_model.OnnxModel(float16.convert_float_to_float16(model, keep_io_types=True))
    halved.topological_sort()  # the converter puts its casts last
    onnx.save(halved.model, target)


def _to_static_int8(model: onnx.ModelProto, target: Path, feeds: Feeds, **options: Any) -> None:
    onnx.save(model, target)
    quantization.quantize_static(
        target, target, _OneSample(feeds), activation_type=_UINT8, weight_type=_UINT8, **options
    )


def _to_int4(model: onnx.ModelProto, target: Path) -> None:
    quantizer = MatMulNBitsQuantizer(model, block_size=_INT4_BLOCK, is_symmetric=True)
    quantizer.process()
    packed = quantizer.model.model
    if not any(node.op_type == "MatMulNBits" for node in packed.graph.node):
        raise Unusable("it has no MatMul with a weight")
    onnx.save(packed, target)
