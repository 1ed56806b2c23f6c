"""Nothing of the user's leaves the machine, or becomes readable for its other users, unasked."""

import os
import stat
import sys

import pytest

from graphcheck.cache_dir import cache_dir
from graphcheck.runtime import default_build


@pytest.mark.parametrize(("chosen", "expected"), [(None, "1"), ("0", "0")])
def test_onnxruntimes_telemetry_is_off_in_this_process_too_unless_chosen(monkeypatch, chosen, expected):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if chosen:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", chosen)
    default_build.provide()  # which imports nothing
    assert os.environ["ORT_DISABLE_TELEMETRY"] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME moves the cache on Linux")
def test_only_its_owner_can_enter_the_default_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("GRAPHCHECK_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    root = cache_dir("exports").parent
    assert (root.parent, stat.S_IMODE(root.stat().st_mode)) == (tmp_path, 0o700)
