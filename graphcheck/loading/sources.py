"""Whose a source file is, and which packages are installed. Imports no torch."""

from __future__ import annotations

import enum
import functools
import os
import site
import sys
import sysconfig
from pathlib import Path
from typing import Any

# The packages that make an export, those that they compute with, and those with which models are fetched.
# Any other may hold a part of the model.
_TOOLCHAIN_PACKAGES = frozenset(
    {"torch", "torchgen", "functorch", "onnx", "onnx_ir", "onnxscript"}
    | {"numpy", "ml_dtypes", "sympy", "mpmath", "networkx", "google", "triton", "typing_extensions.py"}
    | {"huggingface_hub", "kernels", "packaging", "tqdm"}
)


class Owner(enum.Enum):
    """Whose code a file holds."""

    USER = enum.auto()  # it lies outside installed packages
    LIBRARY = enum.auto()  # an installed package, such as transformers or the user's own
    TOOLCHAIN = enum.auto()  # Python, graphcheck, torch, the exporters and what they compute with
    NOBODY = enum.auto()  # it is no file: "<string>", "<stdin>"


OF_THE_MODEL = (Owner.USER, Owner.LIBRARY)


def _spellings(*folders: str) -> tuple[str, ...]:
    return tuple(os.path.join(name, "") for folder in folders for name in (folder, os.path.realpath(folder)))


_SITES = _spellings(
    sysconfig.get_path("purelib"),
    sysconfig.get_path("platlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
_GRAPHCHECK = _spellings(str(Path(__file__).parents[1]))
_PYTHON = _spellings(sysconfig.get_path("stdlib"))


def is_users(filename: str) -> bool:
    """Say whether a source file lies outside installed packages and outside graphcheck."""
    return owner_of(filename) is Owner.USER


def site_of(filename: str) -> str | None:
    """Return the folder of installed packages in which a file lies, with a closing separator."""
    return max((folder for folder in _SITES if filename.startswith(folder)), key=len, default=None)


@functools.lru_cache(1 << 14)
def owner_of(filename: str) -> Owner:
    """Return whose file this is, going by where it lies."""
    if filename.startswith("<"):
        return Owner.TOOLCHAIN if filename.startswith("<frozen") else Owner.NOBODY
    return _installed_owner(filename) or _installed_owner(os.path.realpath(filename)) or Owner.USER


def _installed_owner(filename: str) -> Owner | None:
    if filename.startswith(_GRAPHCHECK):
        return Owner.TOOLCHAIN
    # On Windows the environment's root is a site too, and holds the standard library and the real site.
    folder = max(
        (folder for folder in (*_SITES, *_PYTHON) if filename.startswith(folder)), key=len, default=None
    )
    if folder is None:
        return None
    package = filename.removeprefix(folder).partition(os.sep)[0]
    return Owner.TOOLCHAIN if folder in _PYTHON or package in _TOOLCHAIN_PACKAGES else Owner.LIBRARY


def namespaces() -> dict[str, dict[str, Any]]:
    """Return the globals of each imported module."""
    return {name: names_of(module) for name, module in list(sys.modules.items()) if module is not None}


def names_of(module: Any) -> dict[str, Any]:
    """Return a module's globals, or none of another object. Asking a lazy module for one would import it."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}


def loaded() -> set[str]:
    """Return the user's source files that are imported now."""
    files = {names.get("__file__") for names in namespaces().values()}
    launchers = sysconfig.get_path("scripts")
    named = (file for file in files if isinstance(file, str) and is_users(file))
    return {file for file in named if os.path.isabs(file) and os.path.dirname(file) != launchers}


def installed() -> list[str]:
    """Return the name and version of every installed package, as its metadata folder spells them."""
    names: set[str] = set()
    for folder in sys.path:
        if os.path.isdir(folder) and os.access(folder, os.R_OK):
            names.update(name for name in os.listdir(folder) if name.endswith(".dist-info"))
    return sorted(names)
