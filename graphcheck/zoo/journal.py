"""Saves each result as it comes, so that the same call, made again, takes up an interrupted run."""

from __future__ import annotations

import contextlib
import hashlib
import json
import shutil
import time
from typing import Any

from graphcheck import files
from graphcheck._version import __version__
from graphcheck.cache_dir import cache_dir
from graphcheck.errors import InputError
from graphcheck.loading import sources
from graphcheck.zoo import shipping
from graphcheck.zoo.plan import Job

KEPT_SECONDS = 24 * 3600


class Journal:
    """The results so far of one list of jobs. A journal that cannot be written only costs the resuming."""

    def __init__(self, jobs: list[Job], where: str | None) -> None:
        call = [[(job.key, job.model, job.options) for job in jobs], where, sources.installed(), __version__]
        self._folder = cache_dir("zoo") / _digest(call)
        self._stamps: dict[str, str] = {}
        with contextlib.suppress(OSError):
            for folder in self._folder.parent.glob("[0-9a-f]" * 64):
                if time.time() - folder.stat().st_mtime > KEPT_SECONDS:
                    shutil.rmtree(folder)

    def recall(self, job: Job) -> dict[str, Any] | None:
        """Return a job's saved result if its files are as they were. Call this before the job runs."""
        name = _digest(job.key)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stats = [(str(file), file.stat()) for file in shipping.files_of(job, any_data=False)]
            self._stamps[name] = _digest([(file, s.st_size, s.st_mtime_ns) for file, s in stats])
            saved = json.loads((self._folder / name).read_bytes())
            loaded = saved["result"]["sources"]
            if saved["stamp"] == self._stamps[name] and sources.digests(loaded) == loaded:
                return saved["result"]
        return None

    def save(self, job: Job, result: dict[str, Any]) -> None:
        """Keep a result, unless it is an error: what interrupted the run may have caused that."""
        name = _digest(job.key)
        if result["summary"]["verdict"] != "error" and name in self._stamps:
            with contextlib.suppress(InputError):
                text = json.dumps({"stamp": self._stamps[name], "result": result})
                files.write_atomically(self._folder / name, text, ours=lambda _: True)

    def discard(self) -> None:
        """Forget the run, now that it is whole."""
        shutil.rmtree(self._folder, ignore_errors=True)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
