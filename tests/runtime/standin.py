"""A stand-in for hardware: the worker, with a real onnxruntime that runs other providers' graphs on the CPU.

It behaves as onnxruntime's source says that those providers do:

- The Python binding takes only True and False for TensorRT's switches (onnxruntime_pybind_state.cc).
- TensorRT's engine cache is keyed by the file's name and the names in the graph (TRTGenerateId).
- CUDA rounds a product's operands to TF32, and TensorRT with int8 on rounds them to a grid.
- After an illegal access, every later CUDA call of the process fails.
- CoreML of 1.24 and before crashes on external data (onnxruntime issue 28005).
- OpenVINO logs a warning and takes the CPU when its NPU compiler fails (basic_backend.cc).

The option `fail=N:MESSAGE` is no provider's: a run fails on a batch of N, and with `spoil=1` so does
every later one.
"""

import os
import runpy
import signal
import sys
import types

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

CUDA, TENSORRT, COREML, OPENVINO = (
    f"{n}ExecutionProvider" for n in ("CUDA", "Tensorrt", "CoreML", "OpenVINO")
)
Real, engines, spoiled = ort.InferenceSession, {}, []


def rounded(model, bits):
    """Round each product's operands: to float16, which has TF32's digits, or to 255 steps."""
    nodes = []
    for node in model.graph.node:
        for position in (0, 1) if node.op_type in ("MatMul", "Gemm", "Conv") else ():
            x, new = node.input[position], f"{node.output[0]}/{position}"
            if bits == 8:
                grid = [f"{new}/{part}" for part in ("whole", "scale", "zero")]
                nodes += [
                    helper.make_node("DynamicQuantizeLinear", [x], grid),
                    helper.make_node("DequantizeLinear", grid, [new]),
                ]
            else:
                keep = numpy_helper.from_array(np.array([0], np.int64))
                nodes += [
                    helper.make_node("Cast", [x], [f"{new}/half"], to=TensorProto.FLOAT16),
                    # Without a node between them, onnxruntime drops the two casts.
                    helper.make_node("Constant", [], [f"{new}/axis"], value=keep),
                    helper.make_node("Unsqueeze", [f"{new}/half", f"{new}/axis"], [f"{new}/wide"]),
                    helper.make_node("Cast", [f"{new}/wide"], [f"{new}/float"], to=TensorProto.FLOAT),
                    helper.make_node("Squeeze", [f"{new}/float", f"{new}/axis"], [new]),
                ]
            node.input[position] = new
        nodes.append(node)
    graph = model.graph
    model.graph.CopyFrom(helper.make_graph(nodes, "rounded", graph.input, graph.output, graph.initializer))


class Session(Real):
    def __init__(self, model, options, providers, **keywords):
        (self.name, self.settings), name = (
            providers[0],
            os.path.basename(model) if isinstance(model, str) else "",
        )
        folder = os.path.dirname(model) if name else ""
        model = onnx.load(model, load_external_data=False) if name else onnx.load_from_string(model)
        self.nodes = [types.SimpleNamespace(name=n.name, op_type=n.op_type) for n in model.graph.node]
        for key, value in self.settings.items():
            if key.startswith("trt_") and key.endswith("_enable") and value.lower() not in ("true", "false"):
                raise RuntimeError(f"[TensorRT] The value for the key '{key}' should be 'True' or 'False'.")
        if self.name == COREML and any(tensor.external_data for tensor in model.graph.initializer):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.name == OPENVINO and self.settings["device_type"] == "NPU" and len(self.nodes) > 1:
            os.write(2, b"Model compilation failed at OV NPU.Falling back to OV CPU for execution\n")
        if folder:
            onnx.load_external_data_for_model(model, folder)
        if self.settings.get("trt_engine_cache_enable") == "True":
            model = engines.setdefault((name, *(node.name for node in self.nodes)), model)
        if self.name in (CUDA, TENSORRT) and self.settings.get("use_tf32") != "0":
            rounded(model, 8 if self.settings.get("trt_int8_enable") == "True" else 19)
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        super().__init__(model.SerializeToString(), options, ["CPUExecutionProvider"], **keywords)

    def get_providers(self):
        return [self.name]

    def get_provider_graph_assignment_info(self):
        return [types.SimpleNamespace(ep_name=self.name, get_nodes=lambda: self.nodes)]

    def run(self, outputs, feeds):
        batch, _, message = self.settings.get("fail", "").partition(":")
        if spoiled or (batch and len(next(iter(feeds.values()))) == int(batch)):
            spoiled.extend(self.settings.get("spoil", ""))
            raise RuntimeError(message)
        return super().run(outputs, feeds)


if __name__ == "__main__":
    available = [CUDA, TENSORRT, COREML, OPENVINO, "CPUExecutionProvider"]
    ort.InferenceSession, ort.get_available_providers, ort.preload_dlls = Session, available.copy, list
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
