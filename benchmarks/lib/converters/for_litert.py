"""LiteRT, with litert-torch to convert and ai-edge-quantizer for int8. Running a file needs neither."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

BUGS = ("bilinear_scale", "nearest_scale", "masked_row")


def convert(model, inputs, folder, **options):
    import litert_torch

    litert_torch.config.show_progress = False
    litert_torch.convert(model, inputs, **options).export(str(folder / "model.tflite"))
    return folder / "model.tflite"


def quantized(path, recipe, samples=()):
    """Return the content of a float file, quantized by one of ai-edge-quantizer's recipes."""
    from ai_edge_quantizer import quantizer

    tool = quantizer.Quantizer(bytearray(path.read_bytes()), recipe)
    ranges = None
    if tool.need_calibration:
        ports = Interpreter(str(path)).get_signature_runner().get_input_details()
        data = []
        for sample in samples:
            named = {f"args_{position}": tensor.numpy() for position, tensor in enumerate(sample)}
            data.append({name: named[name].astype(port["dtype"]) for name, port in ports.items()})
        ranges = tool.calibrate({"serving_default": data}, num_threads=1)
    return bytes(tool.quantize(ranges).quantized_model)


def quantize(model, samples, folder):
    from ai_edge_quantizer import recipe

    path = convert(model, samples[0], folder)
    path.write_bytes(quantized(path, recipe.static_wi8_ai8(), samples))
    return path


def strip(path):
    """The signature goes with the names, so the ports are first put into its order."""
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(path.read_bytes()))
    for signature in model.signatureDefs or ():
        graph = model.subgraphs[signature.subgraphIndex]
        graph.inputs = _in_order(signature.inputs or ())
        graph.outputs = _in_order(signature.outputs or ())
    flatbuffer_utils.strip_strings(model)
    path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _in_order(ports):
    return [port.tensorIndex for port in sorted(ports, key=lambda port: int(port.name.split(b"_")[-1]))]


def run(path, inputs, **options):
    interpreter = Interpreter(str(path), **options)
    interpreter.allocate_tensors()
    for port, tensor in zip(interpreter.get_input_details(), inputs, strict=True):
        array = tensor.numpy()
        step, zero_point = port["quantization"]
        if step:
            integers = np.iinfo(port["dtype"])
            array = (np.round(array / step) + zero_point).clip(integers.min, integers.max)
        interpreter.set_tensor(port["index"], np.asarray(array, port["dtype"]))
    interpreter.invoke()

    outputs = []
    for port in interpreter.get_output_details():
        array = interpreter.get_tensor(port["index"])
        step, zero_point = port["quantization"]
        outputs.append((array.astype(np.float32) - zero_point) * np.float32(step) if step else array)
    return outputs
