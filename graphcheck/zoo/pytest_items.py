"""A zoo's jobs as pytest items."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from graphcheck.errors import InputError
from graphcheck.jobs import Runner
from graphcheck.zoo import baseline, changes, running
from graphcheck.zoo.plan import ZooJob, make_plan


class ZooPlugin:
    """Adds the items, and runs their jobs through one warm server."""

    def __init__(self, path: str, baseline_path: str | None, providers: list[str], tags: list[str]) -> None:
        try:
            self._plan = make_plan(path, {"providers": providers} if providers else {}, tags=tags)
            self._recorded = baseline.read(Path(baseline_path)) if baseline_path else {}
        except InputError as error:
            raise pytest.UsageError(f"graphcheck: {error}") from error
        self._runner: Runner | None = None

    @pytest.hookimpl(tryfirst=True)  # before -k and -m choose among the items
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        rows: dict[Any, Callable[[], changes.ZooRow]] = {
            **{job.key: functools.partial(self._run, job) for job in self._plan.selected},
            **{key: functools.partial(changes.missing, key) for key in self._plan.gone(list(self._recorded))},
        }
        for key, row in rows.items():
            name = key.test_name
            item = ModelItem.from_parent(session, name=name, nodeid=f"{self._plan.origin}::{name}", row=row)
            item.add_marker("graphcheck")
            item.ihook.pytest_itemcollected(item=item)
            items.append(item)

    def pytest_unconfigure(self) -> None:
        if self._runner:
            self._runner.close()

    def _run(self, job: ZooJob) -> changes.ZooRow:
        self._runner = self._runner or running.make_runner(self._plan.selected)
        ((_, result),) = running.run(self._runner, [job])
        return changes.judge(job, result["summary"], self._recorded.get(job.key))


class ModelItem(pytest.Item):
    """One model on one provider. An accepted failure is an expected one."""

    def __init__(self, *, row: Callable[[], changes.ZooRow], **keywords: Any) -> None:
        super().__init__(**keywords)
        self._row = row

    def runtest(self) -> None:
        row = self._row()
        if row.failed:
            pytest.fail("\n".join(row.explanation()), pytrace=False)
        if row.verdict != "pass":
            pytest.xfail(row.waiver or "in the baseline")
        if row.change == "fixed":
            self.warn(pytest.PytestWarning(f"{row.key} is fixed; update the baseline."))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
