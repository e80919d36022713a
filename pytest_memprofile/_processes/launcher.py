"""A process that does the slow imports once, then forks each separate instance.

    pytest ── launcher ── supervisor ── instance ── the engine's own workers

The supervisor adopts whatever the instance leaves behind, and kills it all when pytest hangs up.
That holds however pytest ends, and however stuck the instance is.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
from multiprocessing.connection import Connection
from typing import Any

import psutil

from pytest_memprofile._processes import last_work
from pytest_memprofile._processes.child import serve

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.02


def main(descriptor: int, path: list[str], imports: list[str]) -> None:
    requests = socket.socket(fileno=descriptor)
    requests.set_inheritable(False)
    # A PYTHONPATH that was set for this instance goes before the test's own path.
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = dict.fromkeys([*(each for each in given if each not in path), *path, *sys.path])
    _import_ahead(imports)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended supervisors leave no zombies
    while descriptors := socket.recv_fds(requests, 1, 5)[1]:
        for received in descriptors:
            os.set_inheritable(received, False)
        sys.stdout.flush()
        sys.stderr.flush()
        if os.fork() == 0:
            requests.close()
            _supervise(*descriptors)
            return  # in the instance, which ends as any Python process does
        for received in descriptors:
            os.close(received)
    os._exit(0)


def _import_ahead(imports: list[str]) -> None:
    gc.disable()  # imports make little garbage, and looking for it takes a fifth of their time
    for name in imports:
        with contextlib.suppress(Exception):  # the instance meets the error again, and reports it
            importlib.import_module(name)
    gc.freeze()  # or each fork's first collection would copy every page
    gc.enable()


def _supervise(control: int, channel: int, fault_log: int, stdout: int, stderr: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    pytest = Connection(control)
    try:
        settings = json.loads(pytest.recv_bytes())
    except (EOFError, ConnectionError):
        os._exit(0)
    instance = os.fork()
    if instance == 0:
        pytest.close()
        _adopt_settings(settings)
        serve(Connection(channel), fault_log)
        gc.freeze()  # it has been measured, and collecting on the way out takes seconds
        return
    try:
        os.close(channel)
        _watch(instance, pytest)
    finally:
        _kill_descendants()
        os._exit(0)


def _adopt_settings(settings: dict[str, Any]) -> None:
    os.chdir(settings["cwd"])
    os.environ.update(settings["env"])
    # Forks of one launcher would otherwise draw the same numbers.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _watch(instance: int, pytest: Connection) -> None:
    """Tell pytest of the instance's start and end, until pytest hangs up."""
    pytest.send_bytes(json.dumps([os.getpid(), instance]).encode())
    while not select.select([pytest], [], [], _POLL_SECONDS)[0]:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == instance:
                    pytest.send_bytes(str(os.waitstatus_to_exitcode(ended[1])).encode())


def _kill_descendants() -> None:
    last_work.send_signals_at_once()
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, 0)


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:])
