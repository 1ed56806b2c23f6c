"""OpenVINO, and NNCF for int8."""

import sys
from xml.etree import ElementTree

import torch

sys.modules["openvino_telemetry"] = None

import openvino as ov  # noqa: E402

BUGS = ("avg_pool_ceil", "softplus_beta", "variance_correction", "masked_row")


def converted(model, inputs):
    """Return the model in memory, with the sample's shapes."""
    return ov.convert_model(model, example_input=inputs, input=[tensor.shape for tensor in inputs])


def saved(ir, folder, **options):
    ov.save_model(ir, folder / "model.xml", **options)
    return folder / "model.xml"


def convert(model, inputs, folder):
    return saved(converted(model, inputs), folder)


def quantize(model, samples, folder, **options):
    import nncf

    normalizes_tokens = any(
        "LayerNorm" in type(each).__name__ or "RMSNorm" in type(each).__name__ for each in model.modules()
    )
    data = nncf.Dataset([[tensor.numpy() for tensor in sample] for sample in samples])
    kind = nncf.ModelType.TRANSFORMER if normalizes_tokens else None
    with torch.no_grad():
        ir = converted(model, samples[0])
        ir = nncf.quantize(ir, data, subset_size=len(samples), model_type=kind, **options)
    return saved(ir, folder)


def strip(path):
    tree = ElementTree.parse(path)
    for layer in tree.iter("layer"):
        layer.set("name", f"n{layer.get('id')}")
        layer.attrib.pop("output_names", None)
        for port in layer.iter("port"):
            port.attrib.pop("names", None)
    tree.write(path)


def run(path, inputs, **config):
    outputs = ov.Core().compile_model(str(path), "CPU", config)([tensor.numpy() for tensor in inputs])
    return list(outputs.values())
