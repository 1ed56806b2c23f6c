"""One revision of a repository on the hub, whose files are fetched one by one. Imports no torch."""

from __future__ import annotations

import functools
import json
import os
import shutil
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path

from graphcheck import progress
from graphcheck.cache_dir import cache_dir
from graphcheck.errors import GraphcheckError, InputError, RunError
from graphcheck.files import StrPath, replacing
from graphcheck.loading import hub_access

_REF_SEGMENTS = 3  # of refs/pr/1, and of each other revision that starts with refs/


def open_at(spec: StrPath) -> tuple[Repository, str]:
    """Return the repository that `hf:OWNER/NAME/PATH` names, and the path.

    `@REVISION` may follow the name or the path.
    """
    from huggingface_hub import errors

    text = os.fspath(spec).removeprefix("hf:").strip("/")
    parts = text.split("/")
    if len(parts) < 2 or {"", ".", ".."} & {*parts, *text.replace("@", "/").split("/")}:
        raise InputError(
            f"{spec} names no file on the hub.",
            "write it as hf:OWNER/NAME/PATH, or with @REVISION after that.",
        )
    silence: Exception | None = None  # once the hub has not answered, only its cache is asked
    for name, revision, path in _readings(parts):
        try:
            return Repository(name, revision, hub_access.find(name, revision, unless=silence)), path
        except errors.RevisionNotFoundError as error:
            failure: Exception = error
        except GraphcheckError:
            raise
        except Exception as error:
            failure = silence = error
    raise failure


def _readings(parts: list[str]) -> Iterator[tuple[str, str | None, str]]:
    """Yield each repository, revision and path that a spelling may mean.

    Where the path follows the revision, both may hold slashes. git has no branch `a` beside a branch `a/b`,
    so the shortest revision that exists is the one.
    """
    name, _, start = "/".join(parts[:2]).partition("@")
    if start:
        rest = [start, *parts[2:]]
        shortest = min(_REF_SEGMENTS, len(rest)) if start == "refs" else 1
        for count in range(shortest, len(rest) + 1):
            yield name, urllib.parse.unquote("/".join(rest[:count])), "/".join(rest[count:])
        return
    whole = "/".join(parts[2:])
    path, at, revision = whole.rpartition("@")
    if at and not revision.lower().endswith(".onnx"):  # else it is part of a name, as in upscale@2x.onnx
        yield name, urllib.parse.unquote(revision), path
    else:
        yield name, None, whole


class Repository:
    """One commit of a repository. The hub's client downloads and keeps its files."""

    def __init__(self, name: str, revision: str | None, found: hub_access.Revision) -> None:
        self.name, self.revision, self.found = name, revision, found
        self._home = cache_dir("hub") / name.replace("/", "--")
        self._fetched: dict[str, Path] = {}
        self._commits: set[str] = set()  # those that the fetched files came from

        # What is cached is no guide to what a folder means, so the hub's listing is kept as well.
        listing = self._home / self.found.commit / "files.json"
        self.files = self.found.files
        self.is_listed_whole = self.found.snapshot is None or listing.is_file()
        if self.found.snapshot is None:
            _write(listing, lambda partial: partial.write_text(json.dumps(sorted(self.files))))
        elif self.is_listed_whole:
            self.files = frozenset(json.loads(listing.read_bytes()))

    def __str__(self) -> str:
        return f"hf:{self.name}@{self.revision}" if self.revision else f"hf:{self.name}"

    def fetch(self, name: str, place: str = "") -> Path:
        """Return a file in the hub's cache, which `lay_out` will put at `place`, or else at its own."""
        import huggingface_hub

        if name not in self.files and self.is_listed_whole:
            raise InputError(f"{self} lacks {name}, which its graph needs.", "choose another file.")
        if self.found.snapshot:
            if name not in self.found.files:
                raise hub_access.not_cached(str(self), self.found, f"it lacks {name}.")
            path = self.found.snapshot / name
        else:
            progress.step(f"fetching {self}/{name}")
            # By the revision's name, and not by its commit: only so does the cache learn what the name means.
            path = Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))
        self._commits.add(path.parents[name.count("/")].name)
        if len(self._commits) > 1:
            raise RunError(f"{self} changed while its files were fetched.", "run the command again.")
        self._fetched[place or name] = path
        return path

    def lay_out(self, asked: str) -> Path:
        """Return a folder that holds what was fetched, with no other variant in it, and no link.

        onnx refuses external data behind a symbolic link, and a file that has several hard links.
        """
        (commit,) = self._commits
        root = self._home / commit / "paths" / (urllib.parse.quote(asked, safe="") or "-")
        for name, cached in self._fetched.items():
            target = root / name
            if not target.is_file() or target.stat().st_size != cached.stat().st_size:
                _write(target, functools.partial(shutil.copyfile, cached))
        return root


def _write(target: Path, fill: Callable[[Path], object]) -> None:
    """Write a whole file or none, also while another run does the same."""
    try:
        with replacing(target) as partial:
            fill(partial)
    except OSError as error:
        raise RunError(
            f"Cannot write {target}: {error.strerror}.", "free some space, or set GRAPHCHECK_CACHE_DIR."
        ) from error
