"""Reads what onnxruntime says: whose fault an error is, and who runs each node."""

from __future__ import annotations

import re
from collections.abc import Iterable

# onnxruntime starts a message with its status code, and with the C++ file and signature that raised it.
_BOILERPLATE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : (?:\w*FAIL : )*"
    r"|/\S+\.(?:cc|cpp|h):\d+ [^()]*\([^()]*\)(?: const)?(?:::<lambda\(\)>)? (?:\[with [^\]]*\] )?"
)
_NODE_NAME = re.compile(r"Name:'.*?' Status|Node \(.*?\) Op \(")  # the model's words, not the provider's
# onnxruntime's arena, C++, Python, CUDA and its libraries, ROCm, OpenCL, Level Zero, Vulkan and Direct3D.
_OUT_OF_MEMORY = re.compile(
    r"(?i)out[ _]?of[ _]?(device_|host_)?(memory|resources)|(failed|unable) to allocate|bad[ _]alloc"
    r"|alloc(ation)?[ _]fail|available memory of \d+ is smaller|MemoryError|MemoryAllocation|MEM_ALLOC"
    r"|not enough memory|8007000E"
)
# Any error of the CUDA or HIP runtime may be sticky. Their libraries' NOT_SUPPORTED and BAD_PARAM are not.
_DEVICE_FAILED = re.compile(
    r"(?i)\b(CUDA|HIP) (failure|error|runtime)|\b(cuda|hip)Error|illegal (memory access|address|instruction)"
    r"|_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED|MAPPING_ERROR)"
    r"|device[ _](is |was )?(lost|removed|hung|reset)|887A00(05|06|07|20)|NPU crashed|SSR detected"
)
_UNREGISTERED = re.compile(r"Fatal error: (\S*):(\S+)\(-?\d+\) is not a registered function/op")
OWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc")
NAME_THE_LIBRARY = "name the library that registers it, with --custom-ops LIBRARY."
_PLACED = re.compile(r"(All nodes|Node\(s\)) placed on \[(\w+)\]\. Number of nodes: (\d+)")
_LISTED = re.compile(r"(\S+) \((.*)\)")


def tidy(message: str) -> str:
    """Return a message on one line, without what only onnxruntime's makers need."""
    return " ".join(_BOILERPLATE.sub("", message).split()).rstrip(".")[:1500]


def is_out_of_memory(message: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(_NODE_NAME.sub("", message)))


def is_device_failure(message: str) -> bool:
    return bool(_DEVICE_FAILED.search(_NODE_NAME.sub("", message)))


def unregistered_op(message: str) -> str | None:
    """Return the custom operator that a graph needs. One of onnxruntime's own domains needs another build."""
    found = _UNREGISTERED.search(message)
    return f"{found[1]}::{found[2]}" if found and found[1] not in OWN_DOMAINS else None


def logged_placement(lines: Iterable[str]) -> list[tuple[str, str, str]]:
    """Return provider, node and op type from a verbose log, which names no node if one provider has all."""
    placed: list[tuple[str, str, str]] = []
    provider, listed = "", 0
    for line in lines:
        if heading := _PLACED.match(line):
            provider, count = heading[2], int(heading[3])
            listed = 0 if heading[1] == "All nodes" else count
            placed += [(provider, "", "")] * (count - listed)
        elif listed and (node := _LISTED.fullmatch(line)):
            placed.append((provider, node[2], node[1]))
            listed -= 1
    return placed
