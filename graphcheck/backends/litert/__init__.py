"""LiteRT's `.tflite` files."""

from graphcheck.backend_registry import Backend

BACKEND = Backend(
    title="LiteRT",
    suffixes=(".tflite",),
    install='pip install ".[litert]"',
    driver="graphcheck.backends.litert.driver:LiteRtDriver",
)
