"""The temporary folder: how much of it a check may fill, and what is said when it has no room.

A full disk says nothing about the candidate. So `DiskFull` is no `ProviderError`, which may be a finding.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from graphcheck import temporary
from graphcheck.errors import GraphcheckError, InputError, RunError, Unwritable, first_line

BUDGET_VARIABLE = "GRAPHCHECK_TEMP_MB"
# This holds all tensors of most models, and several layers' of a large one at 2,048 tokens.
DEFAULT_MEGABYTES = 1024
# With less room than this a disk counts as full: not every library says why its write has failed.
LEAST_BYTES = 1 << 20

# The words of POSIX, with and without a quota, and those of Windows.
_SAYS_FULL = re.compile(r"(?i)no space left on device|disk quota exceeded|not enough space on the disk")
_ADVICE = (
    "free some space there, or set TMPDIR to a folder on a larger disk. "
    f"With a lower {BUDGET_VARIABLE}, fewer of an ONNX graph's tensors are kept at a time."
)


class DiskFull(RunError):
    """The temporary folder has no room for what the check must write."""


def budget() -> int:
    """Return how many bytes of the temporary folder a check may fill."""
    given = os.environ.get(BUDGET_VARIABLE) or str(DEFAULT_MEGABYTES)
    if not given.strip().isdecimal() or not int(given):
        raise InputError(f"{BUDGET_VARIABLE} is {given!r}.", "set it to a whole number of megabytes, over 0.")
    return int(given) << 20


def free_bytes() -> int:
    """Return what can still be written to the temporary folder."""
    return shutil.disk_usage(tempfile.gettempdir()).free


def require(needed: int) -> None:
    """Raise `DiskFull` unless so many more bytes fit in the temporary folder."""
    free = free_bytes()
    if free < needed:
        raise DiskFull(
            f"The check needs {_amount(needed)} in the temporary folder {_folder()}, "
            f"which has {_amount(free)} free.",
            _ADVICE,
        )


def raise_if_full(message: str) -> None:
    """Raise `DiskFull` if that is why something has just failed with this message, in any process."""
    if _SAYS_FULL.search(message) or free_bytes() < LEAST_BYTES:
        raise _filled_up()


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Turn an error that comes from a full disk into `DiskFull`. Use it before the files are deleted."""
    try:
        yield
    except (DiskFull, Unwritable):  # the latter is about another place
        raise
    except Exception as error:
        is_the_users = isinstance(error, InputError)
        if _comes_from_a_full_disk(error) or (not is_the_users and free_bytes() < LEAST_BYTES):
            raise _filled_up() from error
        raise


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Give the block a temporary folder, and say so if that fills up."""
    with contextlib.ExitStack() as stack:
        with explaining():
            folder = stack.enter_context(temporary.folder())
        require(LEAST_BYTES)
        with explaining():
            yield folder


def explanation_of(error: Exception) -> DiskFull | None:
    """Return what to say of an error that nobody foresaw, if some disk is full."""
    if not _comes_from_a_full_disk(error):
        return None
    return DiskFull(
        f"A disk is full, so the run was not finished: {first_line(error)}",
        f"free some space. If it is that of the temporary folder {_folder()}, TMPDIR can name another.",
    )


def bytes_in(folder: Path, *, without: Path) -> int:
    """Return the size of all files below a folder, but for those in one of its subfolders."""
    total = 0
    for parent, subfolders, files in os.walk(folder):
        subfolders[:] = [name for name in subfolders if Path(parent, name) != without]
        for name in files:
            with contextlib.suppress(FileNotFoundError):  # a worker has removed it meanwhile
                total += os.lstat(Path(parent, name)).st_size
    return total


def _comes_from_a_full_disk(error: BaseException | None) -> bool:
    """Say whether an error is that of a full disk, or was raised for one."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return True
        if isinstance(error, GraphcheckError | RuntimeError) and _SAYS_FULL.search(str(error)):
            return True
        error = error.__cause__
    return False


def _filled_up() -> DiskFull:
    return DiskFull(
        f"The temporary folder {_folder()} ran out of space, with {_amount(free_bytes())} left, "
        "so the check was not finished.",
        _ADVICE,
    )


def _folder() -> Path:
    """Return the temporary folder as the user knows it. Commands and jobs work in their own inside that."""
    folder = Path(tempfile.gettempdir())
    ours = [path for path in (folder, *folder.parents) if temporary.is_ours(path)]
    return ours[-1].parent if ours else folder


def _amount(size: int) -> str:
    if size >= 10**9:
        return f"{size / 10**9:.1f} GB"
    return f"{size / 10**6:.1f} MB"
