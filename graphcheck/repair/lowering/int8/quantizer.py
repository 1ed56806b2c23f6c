"""Keeps onnxruntime's quantizers quiet, and their errors from ending `fix`."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

import numpy as np

from graphcheck.errors import first_line
from graphcheck.repair.surgery import Unfit


@contextlib.contextmanager
def quantizing() -> Iterator[None]:
    """Silence the advice that a quantizer logs, and raise `Unfit` for whatever its checks meet."""
    disabled_before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as error:
        raise Unfit(f"onnxruntime's quantizer raised {first_line(error)}") from error
    finally:
        logging.disable(disabled_before)
