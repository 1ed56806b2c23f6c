"""Keeps an executor in a process of its own, so that a crash of the device is a report.

The process is forked: any module gets there as it is, with no copy of its weights and no second import of
torch. Where a fork cannot have the device, as once this process has used CUDA itself, the executor stays in
this process, on a copy of the module. The command line still survives a crash then, by `cli/supervise.py`.
"""

from __future__ import annotations

import contextlib
import copy
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from graphcheck import time_limits
from graphcheck.candidates.torch.executor import ModuleExecutor, Placement
from graphcheck.candidates.torch.setup import Setup
from graphcheck.errors import GraphcheckError, KernelCrash, ProviderCrash, ProviderError, RunError, first_line
from graphcheck.runtime.process import describe_exit, end_with_the_parent, is_own_fault

_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError)


class ExecutorProcess:
    """It starts at its first request, and again after a crash."""

    def __init__(self, placement: Placement, *, forks: bool = True) -> None:
        self.placement = placement
        self._child: tuple[int, Connection] | None = None
        self._local: ModuleExecutor | None = None
        self._forks = forks and sys.platform == "linux"  # macOS's libraries do not survive a fork

    def call(self, method: str, *arguments: Any) -> Any:
        """Return what a method of the executor returns, or raise what it raises."""
        request = None
        if self._forks:
            with contextlib.suppress(*_PICKLING_ERRORS):  # a sample holds an object of a local class
                request = pickle.dumps((method, arguments))
        setup = self.placement.setup
        with time_limits.loading(f"{setup.provider} did not take the module"):
            is_apart = request is not None and (self._child or self._fork())
            local = None if is_apart else self._local_executor()

        is_plain = setup == Setup()
        with time_limits.running(f"{setup.provider} did not run the module", is_plain=is_plain):
            return self._ask(request) if local is None else getattr(local, method)(*arguments)

    def close(self) -> None:
        """End the process; it holds nothing worth saving."""
        self._local = None
        if self._child:
            os.kill(self._child[0], signal.SIGKILL)
            self._reap()

    def _local_executor(self) -> ModuleExecutor:
        if self._local is None:
            try:
                module = copy.deepcopy(self.placement.module)
            except Exception as error:
                cause = f"The module could not be copied: {first_line(error)}"
                raise RunError(cause, "keep what cannot be copied out of its attributes.") from error
            self._local = self.placement.executor(module)
        return self._local

    def _fork(self) -> bool:
        """Start the process, and say whether it has the device."""
        ours, theirs = multiprocessing.Pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of other threads
            pid = os.fork()
        if pid == 0:
            ours.close()
            _be_the_child(self.placement, theirs)
        theirs.close()
        self._child = pid, ours
        try:
            self._ask(None)
        except ProviderCrash:
            raise
        except ProviderError:  # this process may have what its fork cannot; if not, it says so again
            self.close()
            self._forks = False
        return self._forks

    def _ask(self, request: bytes | None) -> Any:
        assert self._child
        _, connection = self._child
        try:
            if request:
                connection.send_bytes(request)
            while not connection.poll(time_limits.seconds_left()):
                time_limits.check()
            reply = pickle.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            status = self._reap()
            provider = self.placement.setup.provider
            crash = KernelCrash if is_own_fault(status) else ProviderCrash
            raise crash(
                f"The process for {provider} {describe_exit(status)} while running the module.",
                "PYTHONFAULTHANDLER=1 shows the line that crashed.",
            ) from None
        except BaseException:  # after Ctrl-C, a late reply would answer the wrong request
            self.close()
            raise
        if isinstance(reply, ProviderCrash):  # a device that has failed stays so for its process
            self.close()
        if isinstance(reply, GraphcheckError):
            raise reply
        return reply

    def _reap(self) -> int:
        """Wait for the process to end, and return its exit code."""
        assert self._child
        (pid, connection), self._child = self._child, None
        connection.close()
        _, status = os.waitpid(pid, 0)
        return os.waitstatus_to_exitcode(status)


def _be_the_child(placement: Placement, connection: Connection) -> NoReturn:
    try:
        end_with_the_parent()
        # OpenMP keeps a pool for each thread, and the threads of the forking one's did not come along.
        server = threading.Thread(target=_serve, args=(placement, connection))
        server.start()
        server.join()
    finally:
        os._exit(1)


def _serve(placement: Placement, connection: Connection) -> None:
    """Send one reply when the executor stands, and then one for each request, until the other end closes."""
    # This renews torch's thread pool after the fork. Left to autograd's threads, they race to, and abort.
    torch.set_num_threads(torch.get_num_threads())
    executor = _outcome(placement.executor, placement.module)
    connection.send_bytes(pickle.dumps(executor if isinstance(executor, GraphcheckError) else None))
    while True:
        try:
            method, arguments = pickle.loads(connection.recv_bytes())
        except EOFError:
            return
        reply = _outcome(getattr(executor, method), *arguments)
        sys.stdout.flush()
        connection.send_bytes(pickle.dumps(reply))


def _outcome(function: Any, *arguments: Any) -> Any:
    """Return a function's result, or its error in a form that can be sent."""
    try:
        return function(*arguments)
    except GraphcheckError as error:
        return error
    except Exception as error:
        return RunError(f"graphcheck itself failed: {first_line(error)}", "please report this.")
