"""The onnxruntime that runs unless another is named: the user's, or a CPU build that graphcheck fetches.

graphcheck does not depend on `onnxruntime`, since pip would write that over any other build, such as
`onnxruntime-gpu`. It uses the build that is there, which is the one that its user ships.
"""

from __future__ import annotations

import importlib.util
import logging
import os
import sys
from pathlib import Path
from types import ModuleType

from graphcheck.errors import ProviderError, first_line
from graphcheck.runtime import environments, installing, worker
from graphcheck.runtime.environments import Environment, InstallError

REQUIREMENTS = ("onnxruntime>=1.24.1",)
_FETCHED = Environment("cpu")


def provide() -> Path | None:
    """Make `import onnxruntime` work in this process, unless the user's own build is damaged.

    Returns:
        The folder that was added to the import path for that; None if the user has a build.
    """
    # The official builds report their sessions over the network, unless this is set before they load.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    spec = importlib.util.find_spec("onnxruntime")
    if spec is not None and spec.origin:  # an uninstalled one may leave an empty folder, with no origin
        folder = Path(spec.origin).parents[1]
        return folder if folder.is_relative_to(environments.home()) else None
    if worker.installed_builds():  # its files are gone, and a CPU build in its place would hide that
        return None

    if _FETCHED.python is None:
        _fetch()
    sys.path.append(str(_FETCHED.packages))  # last, so that numpy and the rest stay the user's
    importlib.invalidate_caches()
    return _FETCHED.packages


def imported() -> ModuleType:
    """Return `onnxruntime`, or raise `ProviderError` with the repair of a damaged build."""
    provide()
    try:
        importlib.import_module("onnxruntime.capi._pybind_state")  # a folder that is left over lacks it
    except ImportError as error:
        repair = installing.repair(worker.installed_builds(), sys.executable, imports=False)
        raise ProviderError(
            f"onnxruntime does not import: {first_line(error)}", repair or "install it again."
        ) from error
    return importlib.import_module("onnxruntime")


def _fetch() -> None:
    logging.getLogger("graphcheck").warning(
        "This environment has no onnxruntime, so graphcheck fetches the CPU build, once, into %s.",
        _FETCHED.folder,
    )
    try:
        _FETCHED.install(REQUIREMENTS)
    except InstallError as error:
        raise ProviderError(
            f"onnxruntime could not be fetched ({error.clause}), so install it: "
            "run `pip install onnxruntime`, or for CUDA `pip install onnxruntime-gpu`."
        ) from error
