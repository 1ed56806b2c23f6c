"""OpenVINO's IR: an `.xml` file with its `.bin`."""

from graphcheck.backend_registry import Backend

BACKEND = Backend(
    title="OpenVINO",
    suffixes=(".xml",),
    install='pip install ".[openvino]"',
    driver="graphcheck.backends.openvino.driver:OpenVinoDriver",
    capture="trace",
    converts_onnx=True,
    plain_kernels="in float32 on the CPU",
    script="graphcheck.backends.openvino.script",
)
