"""Skips a test whose real bug is gone. Only a plain run may say so: graphcheck's silence proves nothing."""

import plain
import pytest


def skip_if_fixed(model_file):
    """Skip if a plain export of the file, run by plain onnxruntime, agrees with eager torch."""
    if plain.fault_of(model_file) is None:
        pytest.skip("upstream has fixed this bug: a plain export agrees with the model")
