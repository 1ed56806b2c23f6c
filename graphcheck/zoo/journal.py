"""Saves each result as it comes, so that the same call, made again, takes up an interrupted run."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import sys
import time
from typing import Any

from graphcheck import files
from graphcheck._version import __version__
from graphcheck.cache_dir import cache_dir
from graphcheck.errors import InputError
from graphcheck.loading import reading, sources
from graphcheck.zoo import shipping
from graphcheck.zoo.plan import ZooJob

KEPT_SECONDS = 24 * 3600


class Journal:
    """The results so far of one list of jobs. A journal that cannot be written only costs the resuming."""

    def __init__(self, jobs: list[ZooJob], where: str | None) -> None:
        software = [sources.installed(), sys.version, __version__]
        # A model may name a file by a relative path.
        call = [[(job.key, job.model, job.options, job.folder) for job in jobs], where, os.getcwd(), software]
        self._folder = cache_dir("zoo") / _digest(call)
        self._stamps: dict[str, dict[str, str]] = {}
        with contextlib.suppress(OSError):  # another run may be tidying too
            for folder in self._folder.parent.glob("[0-9a-f]" * 64):
                if time.time() - folder.stat().st_mtime > KEPT_SECONDS:
                    shutil.rmtree(folder)

    def recall(self, job: ZooJob) -> dict[str, Any] | None:
        """Return a job's saved result if all that it read is as it was. Call this before the job runs."""
        name = _digest(job.key)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # the job then runs again
            # These include what only native code reads, and what the model merely looks for.
            named = self._stamps[name] = {str(file): reading.stamp(file) for file in shipping.files_of(job)}
            saved = json.loads((self._folder / name).read_bytes())
            result, read = saved["result"], saved["result"]["read"]
            changed = {file for file, _ in named.items() ^ saved["named"].items()} - set(result["written"])
            same_variables = reading.variables([*read, *named]) == saved["variables"]
            if not changed and same_variables and reading.digests(read) == read:
                return result
        return None

    def save(self, job: ZooJob, result: dict[str, Any]) -> None:
        """Keep a result, unless it is an error: what interrupted the run may have caused that."""
        name = _digest(job.key)
        if result["summary"]["verdict"] != "error" and name in self._stamps:
            named = self._stamps[name]
            saved = {
                "named": named,
                "variables": reading.variables([*result["read"], *named]),
                "result": result,
            }
            with contextlib.suppress(InputError):  # it cannot be written, so the job would run again
                files.write_atomically(self._folder / name, json.dumps(saved), ours=lambda _: True)

    def discard(self) -> None:
        """Forget the run, now that it is whole."""
        shutil.rmtree(self._folder, ignore_errors=True)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
