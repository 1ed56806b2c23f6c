import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from jobs import work
from runtime.graphs import has_ended

from graphcheck import disk
from graphcheck.errors import InputError
from graphcheck.jobs import Runner, slots


def run(payloads, timeout=None, **options):
    with Runner(**{"preload": (), **options}) as runner:
        results = dict(runner.run(work.act, payloads, timeout=timeout))
    return [results[index] for index in range(len(payloads))]


def all_ended(*pids):
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if not has_ended(psutil.Process(int(pid))):
                return False
    return True


@pytest.mark.parametrize(("can_fork", "reuse"), [(True, False), (True, True), (False, False), (False, True)])
def test_a_failure_costs_one_job(monkeypatch, can_fork, reuse):
    monkeypatch.setattr(slots, "CAN_FORK", can_fork and slots.CAN_FORK)
    payloads = [
        ["raise", "bad"],
        ["signal", "SIGSEGV"],
        ["signal", "SIGKILL"],
        ["exit", 4],
        ["echo", "é" * 10**5],
    ]
    raised, crashed, killed, exited, fine = run(payloads, reuse=reuse)
    assert (raised.status, raised.message) == ("error", "ValueError: bad")
    assert (crashed.status, killed.status, exited.status) == ("crash", "crash", "error")
    assert "SIGSEGV" in crashed.message
    assert "lack of memory" in killed.message
    assert (fine.ok, fine.value) == (True, "é" * 10**5)


@pytest.mark.skipif(not slots.CAN_FORK, reason="there is no server apart from the job")
def test_losing_the_server_costs_one_job():
    assert [result.status for result in run([["kill-server", 0], ["echo", 1]])] == ["crash", "ok"]


@pytest.mark.parametrize(
    ("action", "timeout", "status"), [("hang", 1.5, "timeout"), ("abandon", None, "crash")]
)
def test_a_lost_job_leaves_no_process_or_scratch_file(tmp_path, action, timeout, status):
    with Runner(preload=()) as runner:
        payloads = [[action, str(tmp_path / "ids")], ["echo", 1]]
        results = dict(runner.run(work.act, payloads, timeout=[timeout, None]))
        job, child, scratch = work.wait_for(tmp_path / "ids")
        assert (results[0].status, results[1].value) == (status, 1)
        assert all_ended(job, child) and not Path(scratch).exists()


@pytest.mark.parametrize(
    ("reuse", "expected"), [(False, ["warm", "calls"]), (True, ["warm", "echo", "calls"])]
)
def test_jobs_see_the_warm_up_and_only_with_reuse_each_other(reuse, expected):
    assert run([["echo", 0], ["calls", 0]], warm_up=work.warm_up, reuse=reuse)[1].value == expected


def test_results_come_as_they_finish_and_closing_ends_the_rest(tmp_path):
    with Runner(jobs=2, preload=()) as runner:
        runner.submit(work.act, ["hang", str(tmp_path / "ids")])
        runner.submit(work.act, ["echo", 1])
        for number, result in runner.results():
            assert result.value == number
            if number == 3:
                break
            runner.submit(work.act, ["echo", number + 1])
        job, child, _ = work.wait_for(tmp_path / "ids")
    assert all_ended(job, child)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's SIGIO")
def test_jobs_die_with_a_killed_parent(tmp_path):
    script = (
        "import sys; from graphcheck.jobs import Runner; from jobs import work;"
        "list(Runner(preload=()).run(work.act, [['hang', sys.argv[1]]]))"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "ids"], env=environment) as parent:
        job, child, scratch = work.wait_for(tmp_path / "ids")
        server = psutil.Process(int(job)).ppid()
        parent.kill()
    assert all_ended(job, child, server)
    assert not Path(scratch).parents[1].exists()


def test_openmp_works_in_a_fork_of_a_warm_server(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.setenv(name, "2")
    monkeypatch.setenv("MKL_DYNAMIC", "false")
    with Runner(preload=["torch"], warm_up=work.parallel_sum) as runner:
        jobs = list(runner.run(work.parallel_sum, [0], timeout=60))
    assert [result.value for _, result in jobs] == [[2, 1 << 22]]


def test_a_server_that_cannot_start_says_why():
    [result] = run([["echo", 1]], preload=["no_such_module"])
    assert not result.ok and "No module named 'no_such_module'" in result.message


def test_zero_jobs_is_a_wrong_call():
    with pytest.raises(InputError, match="--jobs"):
        Runner(jobs=0)


def test_a_job_that_dies_on_a_full_disk_ends_the_run_with_that_cause(monkeypatch):
    monkeypatch.setattr(disk, "free_bytes", lambda: 0)
    with Runner(preload=()) as runner, pytest.raises(disk.DiskFull, match="TMPDIR"):
        list(runner.run(os._exit, [1]))
