"""Turns an exception in the user's code into a message with the user's own line."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from graphcheck.errors import GraphcheckError, InputError, first_line
from graphcheck.loading import trees
from graphcheck.loading.sources import is_users
from graphcheck.loading.subject import Sample, Subject

_SHOWN_INPUTS = 6


def users_line(error: BaseException) -> str:
    """Return the innermost line of the user's own code in a traceback, indented, or ""."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"\n  {Path(error.filename).name}:{error.lineno}: {(error.text or '').strip()[:200]}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    return "".join(f"\n  {Path(f.filename).name}:{f.lineno}: {(f.line or '')[:200]}" for f in frames[-1:])


def reason(error: Exception) -> str:
    """Say on one line why an item could not be read."""
    if isinstance(error, GraphcheckError):
        return error.cause
    # A loader's worker sends its whole traceback as the message.
    lines = str(error).strip().splitlines()
    said = lines[-1] if "Original Traceback" in str(error) else first_line(error)
    return said + (f" ({line.strip()})" if (line := users_line(error)) else "")


@contextlib.contextmanager
def blamed_on(what: str, next_step: str = "fix the model file, and run again.") -> Iterator[None]:
    """Report whatever the block raises as bad input."""
    try:
        yield
    except GraphcheckError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError):
            next_step = f"install the package that provides {error.name}, or put that file beside the model."
        elif isinstance(error, SystemExit):
            next_step = 'move the script\'s own work under `if __name__ == "__main__":`.'
        raise InputError(f"{what} raised {first_line(error)}{users_line(error)}", next_step) from error


def forward_failed(subject: Subject, sample: Sample, error: BaseException) -> InputError:
    """Explain that eager PyTorch itself rejects a sample."""
    index = next((f" {i}" for i, known in enumerate(subject.samples) if known is sample), "")
    return InputError(
        f"{subject.name} fails in PyTorch on sample{index} ({describe(subject, sample)}): "
        f"{first_line(error)}{users_line(error)}",
        "give inputs that fit the model, from get_inputs() or --inputs, or fix its forward.",
    )


def describe(subject: Subject, sample: Sample) -> str:
    """List a sample's inputs with their dtypes and shapes."""
    parts = [
        f"{path}: {str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
        if isinstance(leaf, torch.Tensor)
        else f"{path}: {type(leaf).__name__}"
        for path, leaf in trees.named_inputs(subject, sample)
    ]
    return ", ".join(parts[:_SHOWN_INPUTS] + ["..."] * (len(parts) > _SHOWN_INPUTS)) or "no inputs"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an exception, then its cause, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def frames_of(chain: Sequence[BaseException]) -> list[FrameType]:
    """Return the frames of all the tracebacks, outermost first."""
    frames = []
    for cause in chain:
        frames += [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
    return frames


def innermost_module(chain: Sequence[BaseException], model: torch.nn.Module) -> str | None:
    """Return the path of the last of the model's modules whose `forward` is in the tracebacks."""
    paths = {id(module): path for path, module in model.named_modules()}
    for frame in reversed(frames_of(chain)):
        code = frame.f_code
        if code.co_name != "forward" or not code.co_varnames:
            continue
        owner: Any = frame.f_locals.get(code.co_varnames[0])
        # While it traces, torch.export stands proxies in for submodules.
        if id(owner) not in paths and hasattr(type(owner), "get_base"):
            owner = owner.get_base()
        if id(owner) in paths:
            return paths[id(owner)]
    return None


def innermost_users_line(chain: Sequence[BaseException]) -> str:
    """Return `users_line` of the last exception that has one."""
    for cause in reversed(chain):
        line = users_line(cause)
        if line:
            return line
    return ""
