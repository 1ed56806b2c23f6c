"""Quantizes a small model as onnxruntime's tools do by default, calibrated on the sample."""

import logging
import warnings

import torch
from onnxruntime import quantization

UNSIGNED = quantization.QuantType.QUInt8  # a CPU without VNNI saturates with signed weights
FORMATS = {"qdq": quantization.QuantFormat.QDQ, "qoperator": quantization.QuantFormat.QOperator}


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.feeds = iter([{"x": x.numpy()}])

    def get_next(self):
        return next(self.feeds, None)


def quantized(model, x, kind, folder, **options):
    """Return the path of a "dynamic", "qdq" or "qoperator" file."""
    source, target = folder / "float.onnx", folder / f"{kind}.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (x,), source, dynamo=False, opset_version=18, input_names=["x"])
    logging.disable(logging.WARNING)
    try:
        if kind == "dynamic":
            quantization.quantize_dynamic(source, target, weight_type=UNSIGNED, **options)
        else:
            types = {"activation_type": UNSIGNED, "weight_type": UNSIGNED, "quant_format": FORMATS[kind]}
            quantization.quantize_static(source, target, _Calibration(x), **types, **options)
    finally:
        logging.disable(logging.NOTSET)
    return target
