import os

import pytest

from graphcheck.runtime.client import Workers

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="session", autouse=True)
def _own_export_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHCHECK_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def workers():
    with Workers() as pool:
        yield pool


def pytest_collection_modifyitems(items):
    """The longest files go first, or one worker would run them alone at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_runs.py", "test_manual.py"))
