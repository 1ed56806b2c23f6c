"""LiteRT's `.tflite` files.

driver      runs and taps a file
converter   calls litert-torch, which nothing else here needs
model_file  reads the flatbuffer, and refuses one that is cut short
ports       chooses its signature, and orders its inputs and outputs
graph       its wiring and its kinds of op
weights     its constants, and the precision that they show
halves      whether XNNPACK computes a file in fp16 on this CPU
script      all calls of the interpreter; reproducers get a copy
"""

from graphcheck.backend_registry import Backend

BACKEND = Backend(
    title="LiteRT",
    suffixes=(".tflite",),
    install="graphcheck providers install litert",
    requirements=("ai-edge-litert>=2.3", "litert-torch>=0.10"),
    driver="graphcheck.backends.litert.driver:LiteRtDriver",
    capture="export",
    plain_kernels="without the XNNPACK delegate",
    script="graphcheck.backends.litert.script",
)
