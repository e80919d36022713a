"""Runs each test in a fork of one pytest, which has imported the suite's conftest.

So imports are paid once, as in a maintainer's session, and yet no test sees what another left.
This module is both the census's handle on that pytest, and the plugin inside it.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Generator, Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Protocol

import pytest

_VARIABLE = "CENSUS_CONNECTION"


class Run(Protocol):
    def __call__(self, arguments: list[str], log: Path, timeout: float) -> None: ...


@contextlib.contextmanager
def forking_pytest(
    arguments: list[str], suite: str, cwd: Path, env: Mapping[str, str]
) -> Iterator[Run]:
    """Gives a function that runs pytest with further arguments in place of `suite`."""
    ours, theirs = Pipe()
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", "-p", "census.forking", "-s", *arguments, suite],
        cwd=cwd,
        env={**env, _VARIABLE: str(theirs.fileno())},
        pass_fds=[theirs.fileno()],
    )
    theirs.close()

    def run(arguments: list[str], log: Path, timeout: float) -> None:
        ours.send((arguments, log))
        group = ours.recv()
        try:
            ours.poll(timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)  # the test's servers too
        ours.recv()

    try:
        try:
            ours.recv()
        except EOFError:
            sys.exit("pytest could not load the suite; its error is above")
        yield run
    finally:
        process.kill()
        process.wait()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(args: list[str]) -> Generator[None, None, None]:
    """Returns only in a fork."""
    yield
    census = Connection(int(os.environ.pop(_VARIABLE)))
    census.send("ready")
    while True:
        arguments, log = census.recv()
        if (child := os.fork()) == 0:
            break
        census.send(child)
        census.send(os.waitpid(child, 0))
    census.close()
    os.setsid()
    with log.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    args[-1:] = arguments


@pytest.hookimpl(trylast=True)
def pytest_unconfigure() -> None:
    """What is left to clean up belongs to the parent."""
    sys.stdout.flush()
    os._exit(0)
