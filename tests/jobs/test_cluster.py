import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from jobs import work

from graphcheck.errors import InputError, RunError
from graphcheck.jobs import Runner, cluster, runner

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    """A scheduler and two workers on loopback, each in a folder of its own; one offers a device."""
    with contextlib.ExitStack() as stack:

        def start(name, *arguments):
            command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
            command += ["--dashboard-address", "127.0.0.1:0"]
            environment = {**os.environ, "WORKER": name, "PYTHONPATH": str(Path(__file__).parents[1])}
            process = subprocess.Popen(command, cwd=tmp_path_factory.mktemp(name), env=environment)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        file = tmp_path_factory.mktemp("dask") / "scheduler.json"
        processes = {"scheduler": start("scheduler", "scheduler", "--port", "0", "--scheduler-file", file)}
        with distributed.Client(scheduler_file=str(file), timeout=120, set_as_default=False) as client:
            address = json.loads(file.read_text())["address"]
            worker = ("worker", address, "--nthreads", "1", "--no-nanny")
            processes["plain"] = start("plain", *worker)
            processes["device"] = start("device", *worker, "--resources", "npu=1")
            client.wait_for_workers(2, timeout=120)
        yield address, processes


def test_a_job_goes_to_the_worker_with_its_device(dask, monkeypatch):
    monkeypatch.setattr(cluster, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(runner, "_WATCH_SECONDS", 0.1)
    needs = [{"npu": 1}] * 4 + [{"gpu": 1}]
    with Runner(scheduler=dask[0], preload=()) as jobs:
        results = dict(jobs.run(work.act, [["env", "WORKER"]] * 5, resources=needs))
    assert [results[index].value for index in range(4)] == ["device"] * 4
    assert results[4].status == "error" and "--resources gpu=1" in results[4].message
    assert not psutil.Process(dask[1]["device"].pid).children()


def test_nothing_listens_beyond_loopback(dask):
    with Runner(scheduler=dask[0], preload=()) as jobs:
        list(jobs.run(work.act, [["echo", 1]]))
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        hosts = set()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                hosts |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    assert hosts == {"127.0.0.1"}


def test_a_worker_killed_mid_run_changes_no_result(dask, tmp_path):
    address, processes = dask
    marker = tmp_path / "stalled"
    payloads = [["stall-once", str(marker)], ["signal", "SIGSEGV"], ["raise", "bad"]]
    payloads += [["echo", number] for number in range(8)]
    with Runner(scheduler=address, preload=()) as jobs:
        results = jobs.run(work.act, payloads)
        _, worker = work.wait_for(marker)
        processes[worker].kill()
        found = {index: (r.status, r.value, r.message) for index, r in results}
    with Runner(preload=()) as jobs:
        serial = {index: (r.status, r.value, r.message) for index, r in jobs.run(work.act, payloads)}
    assert found == serial
    assert found[0][0] == "ok" and found[1][0] == "crash"


def test_a_scheduler_that_is_not_there(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match="No Dask scheduler answers"):
            Runner(scheduler=f"tcp://127.0.0.1:{silent.getsockname()[1]}")
    with pytest.raises(InputError, match="not an address"):
        Runner(scheduler="nonsense://127.0.0.1")
