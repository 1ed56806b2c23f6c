"""The outputs of a whole graph on the shelf. Those of a long prompt, with its cache, are as large as taps."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from graphcheck.interface.assignments import Inputs
from graphcheck.runtime.client import Session
from graphcheck.runtime.shelf import Parcel, Shelf
from graphcheck.runtime.tensor_files import flatten
from graphcheck.tensors.lazy import Outputs

SessionOpener = Callable[[], AbstractContextManager[Session]]


class DeployedRun:
    """One untapped run, which is made again if its outputs are read after the shelf has dropped them."""

    def __init__(self, shelf: Shelf, opener: SessionOpener, feeds: Inputs) -> None:
        self._shelf = shelf
        self._opener = opener
        self._feeds = feeds
        self._parcel: Parcel | None = None

    def outputs(self, *, repeatable: bool) -> Outputs:
        """Make the run, and return its outputs."""
        shelf = self._shelf
        with self._opener() as session:
            shelf.expect_outputs()
            sizes = shelf.compute(session, self._feeds)
            (self._parcel,) = shelf.store(session, sizes, apart=False, repeatable=repeatable)
        shelf.hold_outputs(self._parcel)
        return flatten(shelf.tensors([self._parcel], self))

    def restore(self) -> None:
        assert self._parcel is not None
        with self._opener() as session:
            self._shelf.expect_outputs()
            self._shelf.compute(session, self._feeds)
            self._shelf.restore(session, [self._parcel])
