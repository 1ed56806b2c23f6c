"""Starts the process that runs one backend.

This is a script, not a module. Its environment may lack graphcheck, or hold another release of it. So it is
told where graphcheck and the backend's package lie, and imports those two from there and nothing else.
"""

from __future__ import annotations

import os
import sys

if sys.path and os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
    del sys.path[0]  # this file's neighbours are named like the runtimes

import importlib.machinery
import json
from collections.abc import Sequence


class _FromFolders:
    """Finds each of some top-level packages in its own folder."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._folders:
            return None
        return importlib.machinery.PathFinder.find_spec(name, [self._folders[name]])


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("It needs Python 3.11 or later.")
    description = json.loads(sys.argv[1])
    sys.meta_path.insert(0, _FromFolders(description["folders"]))

    from graphcheck.backends.service import Service
    from graphcheck.runtime.worker import serve

    serve(Service(description["driver"], description["device"]))


if __name__ == "__main__":
    main()
