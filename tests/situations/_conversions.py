"""The steps that the situations' `write_onnx` functions share."""

import onnx
import torch


def export(model, inputs, path, **options):
    torch.onnx.export(model, inputs, str(path), dynamo=False, opset_version=18, **options)


def to_int8(path, inputs):
    """onnxruntime's static quantizer, calibrated on the very sample that is checked."""
    from onnxruntime import quantization as q

    names = [port.name for port in onnx.load(path).graph.input]
    feeds = iter([{name: x.numpy() for name, x in zip(names, inputs, strict=True)}])

    class Reader(q.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    unsigned = q.QuantType.QUInt8
    q.quantize_static(str(path), str(path), Reader(), activation_type=unsigned, weight_type=unsigned)


def to_fp16(path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)


def set_attribute(path, prefix, **values):
    """Set attributes of the one node whose op type starts so."""
    file = onnx.load(path)
    (node,) = [n for n in file.graph.node if n.op_type.startswith(prefix)]
    kept = [a for a in node.attribute if a.name not in values]
    del node.attribute[:]
    node.attribute.extend(kept + [onnx.helper.make_attribute(k, v) for k, v in values.items()])
    onnx.save(file, path)
