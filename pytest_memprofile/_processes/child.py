"""The loop in a separate instance's process."""

import contextlib
import faulthandler
import pickle
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._processes import part_access
from pytest_memprofile._processes.transport import Raised, pack

SHOW_STACKS = signal.SIGUSR1


def serve(channel: Connection, fault_log: int) -> None:
    """Start the instance, then answer calls until pytest closes the channel."""
    faulthandler.enable(fault_log)
    faulthandler.register(SHOW_STACKS, fault_log)
    part_access.note_separate_process()
    started = None

    def start(_: None, spec: Any, tag: Any, packed_engine: bytes) -> None:
        nonlocal started
        started = pickle.loads(packed_engine).start(spec, tag)

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            channel.send_bytes(_answer(channel.recv_bytes(), started, start))


def _answer(request: bytes, started: object, start: Any) -> bytes:
    try:
        function, args = pickle.loads(request)
        result = (function or start)(started, *args)
        try:
            return pack(result, to_host=True)
        except Exception as error:
            raise MemprofileError(
                f"the result, a {type(result).__name__}, cannot be pickled ({error}); "
                "use .run(fn) with a function that returns plain data"
            ) from None
    except BaseException as error:
        return pack(Raised.of(error))
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
