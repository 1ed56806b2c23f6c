"""Finds a revision of a repository on the Hugging Face hub, or in the hub's cache. Imports no torch.

The hub is asked once, with a time limit. Left to itself, its client waits without end for a listing, and
tries again for every file that is not cached, also for the optional ones that a repository never had.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphcheck.errors import GraphcheckError, InputError, RunError, first_line

_TOO_MANY_REQUESTS, _FIRST_SERVER_ERROR = 429, 500  # statuses of HTTP


@dataclasses.dataclass(frozen=True)
class Revision:
    """One commit of a repository."""

    commit: str
    files: frozenset[str]  # all that it has; of a `snapshot`, only those that are there
    snapshot: Path | None = None  # its folder in the hub's cache, if that stands in for the hub
    why_cached: str = ""
    was_refused: bool = False  # the hub answered, and gave no listing

    @property
    def notice(self) -> str:
        return f"{self.why_cached}, so the files of commit {self.commit[:8]} in the hub's cache were used."


@dataclasses.dataclass(frozen=True)
class ModelHome:
    """What transformers needs to load a model, its tokenizer and its processors from one revision."""

    source: str  # a repository's id, or a folder
    arg: dict[str, Any]
    cached: Revision | None = None


def find(
    repository: str,
    revision: str | None,
    access: Mapping[str, Any] | None = None,
    *,
    unless: Exception | None = None,
) -> Revision:
    """Return a revision as the hub lists it, or else as its cache holds it; or raise the hub's error.

    Args:
        repository: Its id.
        revision: A branch, a tag or a commit; None for the main branch.
        access: May hold the client's keywords `token`, `cache_dir` and `local_files_only`.
        unless: The error that the hub has just given, if it has; it is then not asked again.
    """
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    access = access or {}
    try:
        if unless:
            raise unless
        if hub.is_offline_mode() or access.get("local_files_only"):
            raise errors.OfflineModeIsEnabled("offline mode is on")
        info = hub.model_info(
            repository, revision=revision, token=access.get("token"), timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
    except (errors.RevisionNotFoundError, errors.HFValidationError):
        raise
    except Exception as error:
        snapshot = _snapshot(repository, revision, access.get("cache_dir"))
        if snapshot is None:
            raise
        held = (path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())
        reason = f"The hub did not give {repository} ({first_line(error)})"
        return Revision(snapshot.name, frozenset(held), snapshot, reason, was_refused=not _is_silence(error))
    return Revision(info.sha or "", frozenset(file.rfilename for file in info.siblings or ()))


def _snapshot(repository: str, revision: str | None, cache_dir: Any) -> Path | None:
    """Return the folder of a revision in the hub's cache, if there is one."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            repository, revision=revision, cache_dir=cache_dir, allow_patterns=[], local_files_only=True
        )
    except OSError:  # the caller raises the hub's own error, which says more
        return None
    return Path(folder)


def model_home(name: str, arg: Mapping[str, Any]) -> ModelHome:
    """Return where the MODEL `hf:ID`, `hf:ID@REVISION` or `hf:FOLDER` is loaded from."""
    if os.path.isdir(name):
        return ModelHome(name, dict(arg))
    repository, at, revision = name.partition("@")
    if at:
        if not revision or os.path.isdir(repository):
            raise InputError(
                f"hf:{name} names no revision on the hub.", "write hf:ID@REVISION, or hf:FOLDER."
            )
        if str(arg.get("revision", revision)) != revision:
            raise InputError(f"hf:{name} and --arg revision name two revisions.", "leave one of them out.")
        arg = {**arg, "revision": revision}
    elif arg.get("revision") is not None:
        arg = {**arg, "revision": str(arg["revision"])}  # `--arg` reads a tag such as 2 as a number

    try:
        found = find(repository, arg.get("revision"), arg)
    except Exception as error:
        if _is_silence(error):
            raise InputError(
                f"hf:{name} is no folder here and is not cached, and the hub did not answer: "
                f"{first_line(error)}",
                "check the model's id, the network and HF_HUB_OFFLINE.",
            ) from error
        # A mirror may serve files and no listing. If the refusal holds, loading meets it too, and says so.
        return ModelHome(repository, dict(arg))
    if found.snapshot and not found.was_refused:
        return ModelHome(str(found.snapshot), dict(arg), found)
    return ModelHome(repository, dict(arg))


def _is_silence(error: Exception) -> bool:
    """Say whether an error of the hub's client comes from the network or an outage, and not the request."""
    from huggingface_hub import errors

    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        return status == _TOO_MANY_REQUESTS or status >= _FIRST_SERVER_ERROR
    return not isinstance(error, ValueError)  # an id that is malformed, or an answer that is no listing


def refusal(spec: str, error: BaseException) -> GraphcheckError | None:
    """Return the hub's reason for an error, if it gave one. Libraries wrap it in errors of their own."""
    try:
        from huggingface_hub import errors
    except ImportError:  # torchvision does without it
        return None

    for cause in _chain(error):
        if isinstance(cause, errors.GatedRepoError):
            return InputError(
                f"{spec} is in a gated repository, and you have no access to it yet.",
                "accept its licence on its page at huggingface.co; then run `hf auth login` or set HF_TOKEN.",
            )
        if isinstance(cause, errors.RevisionNotFoundError):
            return InputError(
                f"The hub has no such revision: {spec}.", "name a branch, a tag, a commit or refs/pr/NUMBER."
            )
        if isinstance(cause, errors.RepositoryNotFoundError):
            return InputError(
                f"{spec} is in no repository that the hub shows you.",
                "check the id, and for a private one HF_TOKEN.",
            )
    return None


def not_cached(spec: str, revision: Revision, lack: str) -> RunError:
    """Return the error for a snapshot that lacks something."""
    return RunError(
        f"{revision.why_cached}, and its cache does not hold all of {spec}: {lack}",
        "check the network and HF_HUB_OFFLINE.",
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
