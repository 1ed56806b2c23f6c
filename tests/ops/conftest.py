import pytest

from graphcheck.runtime.client import Workers


@pytest.fixture(scope="module")
def workers():
    with Workers() as started:
        yield started
