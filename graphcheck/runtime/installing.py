"""Which GPU build of onnxruntime fits this machine, and how to restore a build that pip has damaged."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import runpy
from collections.abc import Mapping
from pathlib import Path

from graphcheck.errors import ProviderError
from graphcheck.files import command_line

# PyPI's builds for each CUDA. They find NVIDIA's wheels from 1.21 on, and 1.27's extras name empty packages.
_GPU_BUILDS = {12: ">=1.21,<1.27", 13: ">=1.28"}
_JETSON = Path("/etc/nv_tegra_release")


def gpu_requirements() -> tuple[str, ...]:
    """Return the onnxruntime-gpu that runs with this torch and this driver, or raise if PyPI has none."""
    if _JETSON.exists():
        raise ProviderError(
            "PyPI has no onnxruntime-gpu for a Jetson.", "install NVIDIA's wheel for your JetPack."
        )
    return (gpu_build_for(_torch_cuda(), _driver_cuda()),)


def gpu_build_for(torch: int | None, driver: int | None) -> str:
    """Return that requirement, given the major version of torch's CUDA and the driver's newest."""
    oldest, newest = min(_GPU_BUILDS), max(_GPU_BUILDS)
    if driver is not None and driver < oldest:
        raise ProviderError(
            f"PyPI has no onnxruntime-gpu of 1.20 or later for CUDA {driver}.", "update the driver."
        )
    # A driver runs every older CUDA, so the oldest is the safe guess.
    wanted = min(filter(None, (torch, driver)), default=oldest)
    return f"onnxruntime-gpu[cuda,cudnn]{_GPU_BUILDS[min(max(wanted, oldest), newest)]}"


@functools.cache
def _torch_cuda() -> int | None:
    """Read torch's `version.py` alone; importing torch takes seconds."""
    spec = importlib.util.find_spec("torch")
    version = spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return int(version.split(".")[0]) if version else None


@functools.cache
def _driver_cuda() -> int | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:  # there is no driver, which is the answer
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))  # 12080 is 12.8
    return version.value // 1000 or None


def repair(installed: Mapping[str, str], python: str, *, imports: bool = True) -> str | None:
    """Say how to restore the vendor's build, given the version of each package that claims the folder.

    Full builds share one folder, and pip lets one overwrite another in silence.
    """
    if len(installed) < (2 if imports else 1):
        return None
    # The plain build is the one that arrives unasked, as a dependency.
    wanted = min(installed, key=lambda name: (name == "onnxruntime", name))
    pip = command_line([python, "-m", "pip"])
    reinstall = f"{pip} install --force-reinstall --no-deps {wanted}=={installed[wanted]}"
    if others := " ".join(sorted(set(installed) - {wanted})):
        return (
            f"{' and '.join(sorted(installed))} are installed over each other. "
            f"To keep {wanted}, run `{pip} uninstall -y {others} && {reinstall}`."
        )
    return f"{wanted} is installed, but does not import. If numpy does, run `{reinstall}`."
