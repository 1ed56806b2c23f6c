"""The execution providers that graphcheck knows, as one table."""

from __future__ import annotations

import difflib
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from graphcheck.errors import InputError
from graphcheck.files import StrPath
from graphcheck.options import Options
from graphcheck.runtime import default_build, installing, precisions
from graphcheck.runtime.environments import Environment

CPU = "CPUExecutionProvider"
_SUFFIX = "ExecutionProvider"
_WORDS = {"1": "True", "true": "True", "0": "False", "false": "False"}


@dataclass(frozen=True)
class KnownProvider:
    """One row of the table."""

    short: str
    name: str
    needs: str = ""  # what pip cannot give it, or else how to get it; completes "Next: "
    package: str | None = None  # on PyPI, which `providers install` gets
    plugin: str | None = None  # the module that names its library, where it can load into any build
    compiles: bool = False  # turns subgraphs into opaque nodes, so its optimized graph cannot be saved
    static_shapes: bool = False  # leaves nodes with a dynamic axis to the CPU
    precision: Callable[[precisions.Settings], str] = lambda options: "fp32"
    # Each default yields to the user's option of that name, or of the names listed after its value.
    defaults: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    simulator_defaults: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # with no such chip
    behind: tuple[str, ...] = ()  # providers that take what this one leaves, ahead of the CPU
    needs_cuda: bool = False
    aliases: tuple[str, ...] = ()
    worded: str | None = None  # a pattern for the switches that take only True and False, never 1 and 0
    # Options that keep compiled graphs under a key of names alone, so that one may be served for another.
    caches: tuple[str, ...] = ()
    falls_back: str | None = None  # what it logs when it passes over the device that was asked for
    inlines: bool = False  # some builds crash on external data

    @property
    def environment(self) -> Environment | None:
        """Where `providers install` puts it, if PyPI has it. Providers of one package share that."""
        if self.package is None:
            return None
        return Environment(next(entry.short for entry in TABLE if entry.package == self.package))

    def requirements(self) -> tuple[str, ...]:
        """Return what pip is to install there."""
        assert self.package
        if self.needs_cuda:
            return installing.gpu_requirements()
        if self.package == "onnxruntime":
            return default_build.REQUIREMENTS
        is_a_plugin = self.plugin == self.package.replace("-", "_")
        return (self.package, *default_build.REQUIREMENTS) if is_a_plugin else (self.package, "numpy")


TABLE = (
    KnownProvider("cpu", CPU, package="onnxruntime"),
    KnownProvider(
        "cuda",
        "CUDAExecutionProvider",
        "it needs an NVIDIA GPU and its driver",
        "onnxruntime-gpu",
        precision=precisions.cuda,
        needs_cuda=True,
    ),
    KnownProvider(
        "tensorrt",
        "TensorrtExecutionProvider",
        # PyPI's builds link libnvinfer.so.10, and a plain `pip install tensorrt` gives a later one.
        "it needs an NVIDIA GPU, and TensorRT 10 (not 11) on the library path",
        "onnxruntime-gpu",
        compiles=True,
        precision=precisions.tensorrt,
        behind=("CUDAExecutionProvider",),
        needs_cuda=True,
        aliases=("trt",),
        worded=r"_enable$|^trt_(dump|force|detailed|load)_|_use_native_|_fallback$|_compatible$",
        caches=("trt_engine_cache_enable",),
        falls_back="doesn't have any DLA core|exceeds platform's maximum DLA core",
    ),
    KnownProvider(
        "tensorrt-rtx",
        "NvTensorRTRTXExecutionProvider",
        "it needs an NVIDIA RTX GPU; with a driver for CUDA 12, pip install that name with -cu12 instead",
        "onnxruntime-ep-nv-tensorrt-rtx",
        plugin="onnxruntime_ep_nv_tensorrt_rtx",
        compiles=True,
        precision=lambda options: "tf32",
        caches=("nv_runtime_cache_path",),
    ),
    KnownProvider(
        "openvino",
        "OpenVINOExecutionProvider",
        package="onnxruntime-openvino",
        plugin="onnxruntime_ep_openvino",
        compiles=True,
        precision=precisions.openvino,
        defaults={"device_type": ("CPU", "device_id")},  # the plugin may list a GPU first
        worded="^(en|dis)able_",
        falls_back="Falling back to OV CPU",
    ),
    KnownProvider(
        "qnn",
        "QNNExecutionProvider",
        "with no Qualcomm chip it runs on its simulator",
        "onnxruntime-qnn",
        plugin="onnxruntime_qnn",
        compiles=True,
        static_shapes=True,
        precision=precisions.qnn,
        defaults={"backend_type": ("htp", "backend_path")},
        # A Snapdragon 8 Gen 2. With no chip named, the simulator is ten times slower and skips fp16 rounding.
        simulator_defaults={"soc_model": ("43", "htp_arch")},
    ),
    KnownProvider(
        "webgpu",
        "WebGpuExecutionProvider",
        "it needs a Vulkan, Metal or Direct3D 12 driver, "
        "and for a software driver ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1",
        "onnxruntime-ep-webgpu",
        plugin="onnxruntime_ep_webgpu",
    ),
    KnownProvider(
        "cann",
        "CANNExecutionProvider",
        "it needs an Ascend chip and the CANN toolkit",
        "onnxruntime-cann",
        compiles=True,
        precision=precisions.cann,
    ),
    KnownProvider(
        "coreml",
        "CoreMLExecutionProvider",
        "use macOS, where the plain onnxruntime includes it",
        compiles=True,
        precision=precisions.coreml,
        caches=("ModelCacheDirectory",),
        inlines=True,
    ),
    KnownProvider(
        "dml",
        "DmlExecutionProvider",
        "it needs Windows",
        "onnxruntime-directml",
        compiles=True,
        aliases=("directml",),
    ),
    KnownProvider(
        "migraphx",
        "MIGraphXExecutionProvider",
        "it needs an AMD GPU and ROCm",
        "onnxruntime-migraphx",
        compiles=True,
        precision=precisions.migraphx,
        worded="_enable$|_use_native_|_tune$",
        caches=("migraphx_model_cache_dir", "migraphx_load_compiled_model"),
    ),
    KnownProvider(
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
    entry: KnownProvider = field(compare=False, repr=False)
    settings: tuple[tuple[str, str], ...] = ()
    python: str | None = None
    libraries: tuple[str, ...] = ()  # of custom operators

    @property
    def short(self) -> str:
        return self.entry.short

    @property
    def how(self) -> str:
        """How to get it."""
        entry = self.entry
        install = entry.package and f"run `graphcheck providers install {entry.short}` for {entry.package}"
        return "; ".join(filter(None, (install, entry.needs)))

    @property
    def dropped(self) -> list[str]:
        """The user's options that are not passed on."""
        return [key for key, _ in self.settings if key in self.entry.caches]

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

    def describe(self, fetched_build: Path | None = None) -> str:
        """Return what the worker needs to load the provider, as JSON."""
        return json.dumps(
            {
                "name": self.name,
                "options": self.options,
                "simulator_options": self._over({**self.entry.defaults, **self.entry.simulator_defaults}),
                "plugin": self.entry.plugin,
                "behind": self.entry.behind,
                "needs_cuda": self.entry.needs_cuda,
                "libraries": self.libraries,
                "fetched_build": fetched_build and str(fetched_build),
            }
        )

    def _over(self, defaults: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
        given = {key: value for key, value in self.settings if key not in self.entry.caches}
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
        if entry.worded and re.search(entry.worded, bare):
            text = _WORDS.get(text.lower(), text)
        if not colon:
            shared[bare] = text
        elif _entry(owner).name == entry.name:
            own[bare] = text
    settings = () if entry.name == CPU else tuple(sorted((shared | own).items()))
    return Provider(entry.name, entry, settings, None if python is None else interpreter(python))


def named_by(options: Options, name: str) -> Provider:
    """Return a provider with all that the options say of it."""
    provider = resolve(name, options.ep_options, options.ep_python)
    return replace(provider, libraries=libraries_of(options))


def plain_cpu(options: Options) -> Provider:
    """Return the default build's CPU provider, against which another provider's faults are told apart."""
    return replace(resolve("cpu"), libraries=libraries_of(options))


def libraries_of(options: Options) -> tuple[str, ...]:
    """Return the full paths of `--custom-ops`; the system would look for a bare name in other folders."""
    paths = [os.path.abspath(os.path.expanduser(path)) for path in options.custom_ops]
    for given, path in zip(options.custom_ops, paths, strict=True):
        if not os.path.isfile(path):
            raise InputError(
                f"--custom-ops {given} is no file.", "give the path of the library: a .so, .dll or .dylib."
            )
    return tuple(dict.fromkeys(paths))


def known(name: str) -> KnownProvider | None:
    """Return the table's row for a name in any spelling."""
    return _BY_SPELLING.get(name.strip().lower())


def _entry(name: str) -> KnownProvider:
    name = name.strip()
    if entry := known(name):
        return entry
    if name.lower().endswith(_SUFFIX.lower()) and (stem := name[: -len(_SUFFIX)]):
        needs = "install its plugin, or name an interpreter whose onnxruntime has it with --ep-python"
        return KnownProvider(stem.lower(), stem + _SUFFIX, needs, compiles=True)
    close = difflib.get_close_matches(name.lower(), _BY_SPELLING, n=1)
    raise InputError(
        f"There is no provider {name!r}." + (f" Did you mean {close[0]}?" if close else ""),
        f"choose one of {', '.join(entry.short for entry in TABLE)}, or a name that ends in {_SUFFIX}.",
    )


def interpreter(python: StrPath, flag: str = "--ep-python") -> str:
    """Return the path of an interpreter, given that or the folder of its environment."""
    path = os.path.expanduser(python)
    candidates = (path, os.path.join(path, "bin", "python"), os.path.join(path, "Scripts", "python.exe"))
    if found := next(filter(None, map(shutil.which, candidates)), None):
        return os.path.abspath(found)  # links stay: a virtual environment's python is one
    raise InputError(
        f"{flag} {python} is not an interpreter.", "give the path of one, such as ENV/bin/python."
    )
