"""A reference that runs each sample once, however many files are held to it."""

from __future__ import annotations

import hashlib
from pathlib import Path

import numpy as np

from graphcheck.loading import trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.reference.model import Reference

_MOST_BYTES = 256 << 20  # of outputs that are kept; the samples of a longer stream are run again


class RememberingReference(Reference):
    """It keeps the outputs of its plain runs. Each of those is seeded alike, so a repeat adds nothing."""

    def __init__(self, subject: Subject, seed: int, scratch: Path) -> None:
        super().__init__(subject, seed, scratch)
        self._outputs: dict[bytes, list[np.ndarray]] = {}
        self._bytes = 0

    def plain(self, sample: Sample) -> list[np.ndarray]:
        key = self._digest_of(sample)
        if key in self._outputs:
            return list(self._outputs[key])
        outputs = super().plain(sample)
        self._bytes += sum(output.nbytes for output in outputs)
        if key is not None and self._bytes <= _MOST_BYTES:
            self._outputs[key] = list(outputs)
        return outputs

    def _digest_of(self, sample: Sample) -> bytes | None:
        """Return what a sample is known by, as a stream is read anew each time; None if it holds objects."""
        arrays = self.inputs(sample)
        hasher = hashlib.sha256()
        for path, leaf in trees.named_inputs(self.subject, sample):
            if path in arrays and not arrays[path].dtype.hasobject:
                array = arrays[path]
                hasher.update(repr((path, type(leaf), array.dtype, array.shape)).encode())
                hasher.update(array.tobytes())
            elif leaf is None or isinstance(leaf, str):
                hasher.update(repr((path, leaf)).encode())
            else:
                return None
        return hasher.digest()
