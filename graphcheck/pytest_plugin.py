"""The pytest plugin. pytest imports this in every project, so it imports the rest only when asked to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest

_SETTINGS = {
    "zoo": ("PATH", "Add a test for each model of this folder or manifest."),
    "baseline": ("FILE", "Fail those tests only on a regression from this baseline."),
    "ep": ("NAMES", "The providers to check on, separated by commas."),
    "tag": ("TAGS", "Only the manifest's models with one of these tags, separated by commas."),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("graphcheck")
    for name, (metavar, text) in _SETTINGS.items():
        group.addoption(f"--graphcheck-{name}", metavar=metavar, help=text)
        parser.addini(f"graphcheck_{name}", text)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "graphcheck: a model of the zoo that --graphcheck-zoo names")
    if path := _path(config, "zoo"):
        from graphcheck.zoo.pytest_items import ZooPlugin

        config.pluginmanager.register(
            ZooPlugin(path, _path(config, "baseline"), _names(config, "ep"), _names(config, "tag"))
        )


@pytest.fixture
def assert_converts(pytestconfig: pytest.Config) -> Callable[..., Any]:
    """`graphcheck.assert_close`, on the providers of --graphcheck-ep unless the call names its own."""
    import functools

    from graphcheck import assert_close

    providers = _names(pytestconfig, "ep")
    return functools.partial(assert_close, ep=providers) if providers else assert_close


def _path(config: pytest.Config, name: str) -> str | None:
    """A path counts from where pytest was called, or from the configuration file that holds it."""
    if given := config.getoption(f"graphcheck_{name}"):
        return str(config.invocation_params.dir / given)
    written = config.getini(f"graphcheck_{name}")
    return str((config.inipath.parent if config.inipath else config.rootpath) / written) if written else None


def _names(config: pytest.Config, name: str) -> list[str]:
    text = config.getoption(f"graphcheck_{name}") or config.getini(f"graphcheck_{name}")
    return text.replace(",", " ").split()
