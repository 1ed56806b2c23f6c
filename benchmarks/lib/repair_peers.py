"""What `benchmarks/repair` runs beside graphcheck: repair_peers.py PEER FLOAT.onnx SAMPLES BUDGET OUT.onnx"""

import copy
import functools
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import repair_oracle


def with_nncf(source, feeds, budget, transformer=False):
    os.environ["NNCF_CI"] = "1"  # sends no telemetry
    import nncf
    from nncf.onnx.graph.passes import compress_quantize_weights_transformation

    def validate(model, items):
        # A candidate quantizes its weights anew in every run. Doing that once gives the same numbers sooner.
        compress_quantize_weights_transformation(model := copy.deepcopy(model))
        samples, expected = zip(*items, strict=True)
        pooled, each = repair_oracle.errors(
            expected, repair_oracle.outputs(model.SerializeToString(), samples)
        )
        # Without each sample's value, NNCF would have a session built for every sample.
        return 1 - pooled, list(1 - each)

    items = list(zip(feeds, repair_oracle.outputs(source, feeds), strict=True))
    data = nncf.Dataset(items, lambda item: item[0])
    return nncf.quantize_with_accuracy_control(
        onnx.load(source),
        data,
        data,
        validate,
        max_drop=budget,
        subset_size=len(items),
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
    )


def with_casts_mended(convert):
    """onnxconverter-common 1.16 retypes the result of a model's own Cast, and leaves its `to` at float32."""

    def mended(*arguments, **options):
        model = convert(*arguments, **options)
        types = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
        for node in model.graph.node:
            if node.op_type == "Cast" and types.get(node.output[0]) == onnx.TensorProto.FLOAT16:
                next(a for a in node.attribute if a.name == "to").i = onnx.TensorProto.FLOAT16
        return model

    return mended


def with_onnxconverter(source, feeds, budget, rounded=False):
    """It judges by the CPU provider's outputs. `rounded` shows it those of real fp16 rounding instead."""
    from onnxconverter_common import auto_mixed_precision as mixed
    from onnxconverter_common import float16

    on_cpu = mixed.get_tensor_values_using_ort

    def stepwise(model, feed, names=None):
        return on_cpu(model, feed, names) if names else repair_oracle.Stepper(model).outputs([feed])[0]

    float16.convert_float_to_float16 = with_casts_mended(float16.convert_float_to_float16)
    if rounded:
        mixed.get_tensor_values_using_ort = stepwise

    # It takes one feed, so the sentences become one padded batch.
    length = max(feed["input_ids"].shape[1] for feed in feeds)
    batch = {
        name: np.stack([np.pad(feed[name][0], (0, length - feed[name].shape[1])) for feed in feeds])
        for name in feeds[0]
    }
    tokens = batch["attention_mask"] == 1

    def validate(expected, actual):
        error, _ = repair_oracle.errors([[expected[0][tokens]]], [[actual[0][tokens]]])
        print(f"error {error:.3g}")
        return error <= budget

    return mixed.auto_convert_mixed_precision(onnx.load(source), batch, validate, keep_io_types=True)


PEERS = {
    "nncf": with_nncf,
    "nncf-transformer": functools.partial(with_nncf, transformer=True),
    "onnxconverter": with_onnxconverter,
    "onnxconverter-rounded": functools.partial(with_onnxconverter, rounded=True),
}


def main(peer, source, samples, budget, target):
    onnx.save(PEERS[peer](source, repair_oracle.samples(Path(samples)), float(budget)), target)


if __name__ == "__main__":
    main(*sys.argv[1:])
