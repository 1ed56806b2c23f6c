"""ncnn's `.param` files."""

from graphcheck.backend_registry import Backend

BACKEND = Backend(
    title="ncnn",
    suffixes=(".param",),
    install='pip install ".[ncnn]"',
    driver="graphcheck.backends.ncnn.driver:NcnnDriver",
)
