"""Writes the files of this folder again. It needs litert-torch, which is too heavy for the tests.

python tests/backends/files/litert/make.py
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[4] / "benchmarks" / "lib"))

import litert_torch
import tiny_models
import torch
from ai_edge_quantizer import qtyping, quantizer, recipe
from converters import for_litert
from litert_torch.hlfb import StableHLOCompositeBuilder

HERE = Path(__file__).resolve().parent
CALIBRATION_SAMPLES = 8


def write(name, model, inputs, **options):
    with tempfile.TemporaryDirectory() as folder:
        content = for_litert.convert(model, inputs, Path(folder), **options).read_bytes()
    (HERE / f"{name}.tflite").write_bytes(content)


def write_quantized(name, source, scheme):
    _, (x,) = getattr(tiny_models, source)()
    samples = [(tiny_models.numbers(*x.shape, seed=seed),) for seed in range(CALIBRATION_SAMPLES)]
    content = for_litert.quantized(HERE / f"{source}.tflite", scheme, samples)
    (HERE / f"{name}.tflite").write_bytes(content)


def fp16_recipe():
    tool = quantizer.Quantizer(bytearray((HERE / "cnn.tflite").read_bytes()))
    config = qtyping.OpQuantizationConfig(
        weight_tensor_config=qtyping.TensorQuantizationConfig(16, dtype=qtyping.TensorDataType.FLOAT),
        compute_precision=qtyping.ComputePrecision.FLOAT,
        explicit_dequantize=True,
    )
    tool.update_quantization_recipe(".*", qtyping.TFLOperationName.ALL_SUPPORTED, config, "float_casting")
    return tool.get_quantization_recipe()


class Composite(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        builder = StableHLOCompositeBuilder("test.block")
        return builder.mark_outputs(self.inner(builder.mark_inputs(x)))


def main():
    for name in ("cnn", "mlp", "encoder", "ports", *for_litert.BUGS):
        write(name, *getattr(tiny_models, name)())

    write_quantized("cnn_fp16", "cnn", fp16_recipe())
    write_quantized("cnn_int8", "cnn", recipe.static_wi8_ai8())
    write_quantized("cnn_int16", "cnn", recipe.static_wi8_ai16())
    write_quantized("cnn_weight_only", "cnn", recipe.weight_only_wi8_afp32())
    write_quantized("mlp_dynamic_range", "mlp", recipe.dynamic_wi8_afp32())
    write_quantized("mlp_int4_blocks", "mlp", recipe.dynamic_wi4b32_afp32())
    write_quantized("mlp_int4_weight_only", "mlp", recipe.weight_only_wi4_afp32())

    cnn, (image,) = tiny_models.cnn()
    channels_last = litert_torch.to_channel_last_io(cnn, args=[0], outputs=[0]).eval()
    write("cnn_channels_last", channels_last, (image.permute(0, 2, 3, 1),))

    any_size = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    write("convolutions", *tiny_models.convolutions(), dynamic_shapes=(any_size,))

    mlp, inputs = tiny_models.mlp()
    signatures = litert_torch.signature("act", mlp.act, inputs).signature("serving_default", mlp, inputs)
    signatures.convert().export(str(HERE / "mlp_signatures.tflite"))
    mlp.middle = Composite(mlp.middle)
    write("mlp_composite", mlp.eval(), inputs)


if __name__ == "__main__":
    main()
