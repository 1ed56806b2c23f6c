"""A run that is stopped ends, with all its processes, and what it leaves is gone after the next one."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from graphcheck import files, temporary
from graphcheck.cli import main
from graphcheck.dumps import writer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs signals and process groups")

PATIENCE = 200  # seconds, for what would otherwise never end
# A command that is in the middle of writing a result, as `fix` is. It loads no torch, and so starts quickly.
WRITING = """
import pathlib, signal, sys, time
import click
from graphcheck import disk, files
from graphcheck.cli import common, supervise

supervise._TIDYING_SECONDS = float(sys.argv.pop())

@click.command()
@click.option("--deaf", is_flag=True)
@common.reporting
def command(deaf):
    with disk.scratch_folder() as scratch, files.replacing("out/fixed.onnx") as partial:
        (scratch / "tensors").write_text("large")
        partial.write_text("half")
        if deaf:  # as native code is
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        pathlib.Path("ready").touch()
        time.sleep(1000)

command()
"""
HANGING = "import pathlib, time\npathlib.Path({ready!r}).touch()\ntime.sleep(1000)"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts Python as CI does, in a process group with no terminal, and waits for the file "ready"."""
    monkeypatch.chdir(tmp_path)
    Path("tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    started = []

    def start(*words):
        process = psutil.Popen(
            [sys.executable, *words],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
        started.append(process)
        wait_for(lambda: os.path.exists("ready") or process.poll() is not None)
        family = [process, *process.children(recursive=True)]
        started.extend(family)
        return process, family

    yield start
    for process in filter(is_alive, started):
        process.kill()


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def status_once_all_ended(process, family):
    wait_for(lambda: not any(map(is_alive, family)))
    return process.wait()


def left_in(*folders):
    return [name for folder in folders for name in os.listdir(folder)]


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT), (os.killpg, signal.SIGHUP)]
)
def test_a_stopped_command_leaves_nothing(start, send, number):
    process, family = start("-c", WRITING, str(PATIENCE))
    assert len(left_in("tmp", "out")) == 2
    send(process.pid, number)
    assert status_once_all_ended(process, family) == 128 + number
    assert left_in("tmp", "out") == []


def test_one_that_does_not_hear_the_signal_is_killed(start):
    process, family = start("-c", WRITING, "--deaf", "1")
    process.terminate()
    assert status_once_all_ended(process, family) == 128 + signal.SIGTERM
    assert left_in("tmp") == []


def test_the_next_run_clears_what_a_killed_one_left_and_nothing_else(start):
    def another_run():
        with temporary.folder():
            files.write_atomically("out/report.json", files.MARK)

    process, family = start("-c", WRITING, "1")
    in_use = left_in("tmp", "out")
    for name in ("tmp/graphcheck-clone", "out/.graphcheck-mine.partial"):
        Path(name).mkdir()
    another_run()
    assert set(in_use) < set(left_in("tmp", "out"))

    process.kill()
    status_once_all_ended(process, family)
    another_run()
    assert sorted(left_in("tmp", "out")) == [".graphcheck-mine.partial", "graphcheck-clone", "report.json"]


def test_a_cancelled_zoo_ends_with_its_job(start, tmp_path):
    Path("hangs.py").write_text(HANGING.format(ready=str(tmp_path / "ready")))
    process, family = start("-m", "graphcheck", "zoo", "hangs.py")
    assert len(family) >= 4  # the command's two, the server and the job
    os.killpg(process.pid, signal.SIGINT)
    assert status_once_all_ended(process, family) == 128 + signal.SIGINT
    assert not list(Path("tmp").glob("graphcheck*"))


def test_a_stopped_dump_leaves_no_folder(start):
    Path("hangs.py").write_text(HANGING.format(ready="ready"))
    process, family = start("-m", "graphcheck", "dump", "hangs.py", "--out", "new/dump")
    process.terminate()
    assert status_once_all_ended(process, family) == 128 + signal.SIGTERM
    assert not Path("new").exists()


def test_a_second_dump_into_a_folder_is_refused_and_the_first_is_whole(tmp_path):
    with writer.staged(tmp_path, ("torch",)) as folders:
        first = writer.Writer(folders["torch"])
        first.add("x", np.ones(2), "input")
        second = CliRunner().invoke(main, ["dump", "model.py", "--out", str(tmp_path)])
        first.finish()
    assert second.exit_code == 2
    assert f"Another run is writing a dump to {tmp_path}" in second.stderr
    assert sorted(left_in(tmp_path)) == [files.STAMP, "00000_x.npy", "manifest.json"]


def test_a_dump_takes_over_the_folder_of_a_killed_one(tmp_path):
    (tmp_path / ".graphcheck-partial/torch").mkdir(parents=True)
    for name in (".lock", "torch/00000_stale.npy"):
        (tmp_path / ".graphcheck-partial" / name).touch()
    with writer.staged(tmp_path, ("torch",)) as folders:
        writer.Writer(folders["torch"]).finish()
    assert sorted(left_in(tmp_path)) == [files.STAMP, "manifest.json"]
