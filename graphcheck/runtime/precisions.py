"""What each provider documents that it computes a float32 graph in, given its options."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

Settings = Mapping[str, str]


def _is_on(options: Settings, key: str, default: str = "0") -> bool:
    return options.get(key, default).lower() in ("1", "true")


def cuda(options: Settings) -> str:
    return "tf32" if _is_on(options, "use_tf32", "1") else "fp32"


def _first_enabled(options: Settings, prefix: str, otherwise: str) -> str:
    """Return the coarsest precision that is switched on; a builder may choose it for any layer."""
    coarsest_first = ("fp8", "int8", "bf16", "fp16")
    return next((name for name in coarsest_first if _is_on(options, f"{prefix}_{name}_enable")), otherwise)


def tensorrt(options: Settings) -> str:
    return _first_enabled(options, "trt", "tf32")


def openvino(options: Settings) -> str:
    config = options.get("load_config", "").lower()
    if "inference_precision_hint" in config:
        return "bf16" if '"bf16"' in config else "fp16" if '"f16"' in config else "fp32"
    if asked := options.get("precision", "").upper():
        return "fp16" if asked == "FP16" else "fp32"
    device = options.get("device_type", "CPU").upper()
    return "fp16" if "GPU" in device or "NPU" in device else "fp32"


def qnn(options: Settings) -> str:
    backend = options.get("backend_type") or Path(options.get("backend_path", "htp")).name
    return "fp32" if "cpu" in backend.lower() else "fp16"


def cann(options: Settings) -> str:
    return "fp32" if options.get("precision_mode") in ("force_fp32", "must_keep_origin_dtype") else "fp16"


def coreml(options: Settings) -> str:
    return "fp32" if options.get("MLComputeUnits") == "CPUOnly" else "fp16"


def migraphx(options: Settings) -> str:
    return _first_enabled(options, "migraphx", "fp32")
