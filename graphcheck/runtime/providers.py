"""The execution providers that graphcheck knows, as one table."""

from __future__ import annotations

import difflib
import json
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from graphcheck.errors import InputError
from graphcheck.files import StrPath

CPU = "CPUExecutionProvider"
_SUFFIX = "ExecutionProvider"

Settings = Mapping[str, str]


def _is_on(options: Settings, key: str, default: str = "0") -> bool:
    return options.get(key, default).lower() in ("1", "true")


def _cuda_precision(options: Settings) -> str:
    return "tf32" if _is_on(options, "use_tf32", "1") else "fp32"


def _tensorrt_precision(options: Settings) -> str:
    if _is_on(options, "trt_bf16_enable"):
        return "bf16"
    return "fp16" if _is_on(options, "trt_fp16_enable") else "tf32"


def _openvino_precision(options: Settings) -> str:
    config = options.get("load_config", "").lower()
    if "inference_precision_hint" in config:
        return "bf16" if '"bf16"' in config else "fp16" if '"f16"' in config else "fp32"
    if asked := options.get("precision", "").upper():
        return "fp16" if asked == "FP16" else "fp32"
    device = options.get("device_type", "CPU").upper()
    return "fp16" if "GPU" in device or "NPU" in device else "fp32"


def _qnn_precision(options: Settings) -> str:
    backend = options.get("backend_type") or Path(options.get("backend_path", "htp")).name
    return "fp32" if "cpu" in backend.lower() else "fp16"


def _cann_precision(options: Settings) -> str:
    return "fp32" if options.get("precision_mode") in ("force_fp32", "must_keep_origin_dtype") else "fp16"


def _coreml_precision(options: Settings) -> str:
    return "fp32" if options.get("MLComputeUnits") == "CPUOnly" else "fp16"


def _migraphx_precision(options: Settings) -> str:
    if _is_on(options, "migraphx_bf16_enable"):
        return "bf16"
    return "fp16" if _is_on(options, "migraphx_fp16_enable") else "fp32"


@dataclass(frozen=True)
class Entry:
    """One row of the table."""

    short: str
    name: str
    how: str  # to get it
    plugin: str | None = None  # the module that names its library, where it can load into any build
    compiles: bool = False  # turns subgraphs into opaque nodes, so its optimized graph cannot be saved
    static_shapes: bool = False  # leaves nodes with a dynamic axis to the CPU
    precision: Callable[[Settings], str] = lambda options: "fp32"
    # Each default yields to the user's option of that name, or of the names listed after its value.
    defaults: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    simulator_defaults: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # with no such chip
    behind: tuple[str, ...] = ()  # providers that take what this one leaves, ahead of the CPU
    needs_cuda: bool = False
    aliases: tuple[str, ...] = ()


def _own_environment(package: str) -> str:
    return (
        f"run `python -m venv ENV && ENV/bin/pip install numpy {package}`, and add --ep-python ENV/bin/python"
    )


_GPU_BUILD = _own_environment('"onnxruntime-gpu[cuda,cudnn]"')

TABLE = (
    Entry("cpu", CPU, "run `pip install onnxruntime`"),
    Entry(
        "cuda",
        "CUDAExecutionProvider",
        f"on a machine with an NVIDIA GPU and driver, {_GPU_BUILD}",
        precision=_cuda_precision,
        needs_cuda=True,
    ),
    Entry(
        "tensorrt",
        "TensorrtExecutionProvider",
        f"on a machine with an NVIDIA GPU and TensorRT on the library path, {_GPU_BUILD}",
        compiles=True,
        precision=_tensorrt_precision,
        behind=("CUDAExecutionProvider",),
        needs_cuda=True,
        aliases=("trt",),
    ),
    Entry(
        "openvino",
        "OpenVINOExecutionProvider",
        _own_environment("onnxruntime-openvino"),
        plugin="onnxruntime_ep_openvino",
        compiles=True,
        precision=_openvino_precision,
    ),
    Entry(
        "qnn",
        "QNNExecutionProvider",
        "run `pip install onnxruntime-qnn`; with no Qualcomm chip it runs on its simulator",
        plugin="onnxruntime_qnn",
        compiles=True,
        static_shapes=True,
        precision=_qnn_precision,
        defaults={"backend_type": ("htp", "backend_path")},
        # A Snapdragon 8 Gen 2. With no chip named, the simulator is ten times slower and skips fp16 rounding.
        simulator_defaults={"soc_model": ("43", "htp_arch")},
    ),
    Entry(
        "webgpu",
        "WebGpuExecutionProvider",
        "run `pip install onnxruntime-ep-webgpu`, with a Vulkan, Metal or Direct3D 12 driver; "
        "a software driver needs ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1",
        plugin="onnxruntime_ep_webgpu",
    ),
    Entry(
        "cann",
        "CANNExecutionProvider",
        f"on an Ascend machine with the CANN toolkit, {_own_environment('onnxruntime-cann')}",
        compiles=True,
        precision=_cann_precision,
    ),
    Entry(
        "coreml",
        "CoreMLExecutionProvider",
        "use macOS, where `pip install onnxruntime` includes it",
        compiles=True,
        precision=_coreml_precision,
    ),
    Entry(
        "dml",
        "DmlExecutionProvider",
        "on Windows, install onnxruntime-directml in an environment of its own, and name it with --ep-python",
        compiles=True,
        aliases=("directml",),
    ),
    Entry(
        "migraphx",
        "MIGraphXExecutionProvider",
        f"on a machine with an AMD GPU and ROCm, {_own_environment('onnxruntime-migraphx')}",
        compiles=True,
        precision=_migraphx_precision,
    ),
    Entry(
        "xnnpack",
        "XnnpackExecutionProvider",
        "build onnxruntime with --use_xnnpack, and name that interpreter with --ep-python",
    ),
)
_BY_SPELLING = {name.lower(): entry for entry in TABLE for name in (entry.short, entry.name, *entry.aliases)}


@dataclass(frozen=True)
class Provider:
    """A provider with the user's options and interpreter."""

    name: str
    entry: Entry = field(compare=False, repr=False)
    settings: tuple[tuple[str, str], ...] = ()
    python: str | None = None

    @property
    def short(self) -> str:
        return self.entry.short

    @property
    def options(self) -> dict[str, str]:
        """The user's options over the table's defaults."""
        return self._over(self.entry.defaults)

    @property
    def compiles(self) -> bool:
        return self.entry.compiles

    @property
    def static_shapes(self) -> bool:
        return self.entry.static_shapes

    @property
    def precision(self) -> str:
        """What the provider documents that it computes float32 graphs in, given its options."""
        return self.entry.precision(self.options)

    def describe(self) -> str:
        """Return what the worker needs to load the provider, as JSON."""
        return json.dumps(
            {
                "name": self.name,
                "options": self.options,
                "simulator_options": self._over({**self.entry.defaults, **self.entry.simulator_defaults}),
                "plugin": self.entry.plugin,
                "behind": self.entry.behind,
                "needs_cuda": self.entry.needs_cuda,
            }
        )

    def _over(self, defaults: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
        given = dict(self.settings)
        kept = {key: value for key, (value, *rivals) in defaults.items() if given.keys().isdisjoint(rivals)}
        return kept | given


def resolve(
    name: str, options: Mapping[str, object] | None = None, python: StrPath | None = None
) -> Provider:
    """Look a provider up by its short or full name, in any letter case.

    An option written `qnn:soc_model` is for that provider alone, which a sweep needs.
    """
    entry = _entry(name)
    shared: dict[str, str] = {}
    own: dict[str, str] = {}
    for key, value in (options or {}).items():
        owner, colon, bare = key.strip().rpartition(":")
        text = str(int(value) if isinstance(value, bool) else value)
        if not colon:
            shared[bare] = text
        elif _entry(owner).name == entry.name:
            own[bare] = text
    settings = () if entry.name == CPU else tuple(sorted((shared | own).items()))
    return Provider(entry.name, entry, settings, None if python is None else _interpreter(python))


def _entry(name: str) -> Entry:
    name = name.strip()
    if known := _BY_SPELLING.get(name.lower()):
        return known
    if name.lower().endswith(_SUFFIX.lower()) and (stem := name[: -len(_SUFFIX)]):
        how = "name an interpreter whose onnxruntime has it with --ep-python"
        return Entry(stem.lower(), stem + _SUFFIX, how, compiles=True)
    close = difflib.get_close_matches(name.lower(), _BY_SPELLING, n=1)
    raise InputError(
        f"There is no provider {name!r}." + (f" Did you mean {close[0]}?" if close else ""),
        f"choose one of {', '.join(entry.short for entry in TABLE)}, or a name that ends in {_SUFFIX}.",
    )


def _interpreter(python: StrPath) -> str:
    path = os.path.expanduser(python)
    candidates = (path, os.path.join(path, "bin", "python"), os.path.join(path, "Scripts", "python.exe"))
    if found := next(filter(None, map(shutil.which, candidates)), None):
        return os.path.abspath(found)  # links stay: a virtual environment's python is one
    raise InputError(
        f"--ep-python {python} is not an interpreter.", "give the path of one, such as ENV/bin/python."
    )
