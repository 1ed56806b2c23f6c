"""ExecuTorch with its XNNPACK delegate, and that delegate's quantizer for int8."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

import executorch.kernels.quantized  # noqa: F401  # isort: skip  (it registers with the runtime above)

BUGS = ("bilinear_scale", "gelu_tanh")


def saved(program, folder, *, xnnpack=True, config=None, **options):
    """Write an exported program, or a dict of them by their methods' names."""
    edge = to_edge_transform_and_lower(
        program, partitioner=[XnnpackPartitioner()] if xnnpack else [], **options
    )
    lowered = edge.to_executorch(config)
    (folder / "model.pte").write_bytes(lowered.buffer)
    lowered.write_tensor_data_to_file(str(folder))
    return folder / "model.pte"


def convert(model, inputs, folder, **options):
    return saved(torch.export.export(model, inputs), folder, **options)


def quantized(model, samples, **scheme):
    """Return the exported program of a model that was calibrated on the samples."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True, **scheme)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(model, samples[0]).module(), quantizer)
    with torch.no_grad():
        for sample in samples:
            prepared(*sample)
    return torch.export.export(convert_pt2e(prepared), samples[0])


def quantize(model, samples, folder):
    return saved(quantized(model, samples), folder)


def strip(path):
    """A `.pte` file keeps no names of modules."""


def run(path, inputs):
    method = Runtime.get().load_program(path).load_method("forward")
    return [output.numpy() for output in method.execute([tensor.contiguous() for tensor in inputs])]
