"""ExecuTorch's `.pte` files."""

from graphcheck.backend_registry import Backend

BACKEND = Backend(
    title="ExecuTorch",
    suffixes=(".pte",),
    install="graphcheck providers install executorch",
    requirements=("executorch>=1.5",),
    driver="graphcheck.backends.executorch.driver:ExecuTorchDriver",
    capture="export",
    needs_largest_sizes=True,
    plain_kernels="on the portable kernels, without the XNNPACK delegate",
    plain_by_conversion=True,
    script="graphcheck.backends.executorch.script",
)
