"""OpenVINO's IR: an `.xml` file with its `.bin`."""

from graphcheck.backend_registry import Backend

BACKEND = Backend(
    title="OpenVINO",
    suffixes=(".xml",),
    beside=lambda path: [path.with_suffix(".bin")],
    install="graphcheck providers install openvino",
    requirements=("openvino>=2026.0",),
    driver="graphcheck.backends.openvino.driver:OpenVinoDriver",
    capture="trace",
    converts_onnx=True,
    plain_kernels="in float32 on the CPU",
    script="graphcheck.backends.openvino.script",
)
