"""Each start-up of an estimate runs in a fork, which may die or hang."""

import os
import signal

import pytest

from pytest_memprofile._engines.vllm.estimate.trials import call_in_fork


def test_the_result_comes_from_another_process():
    assert call_in_fork(os.getppid) == os.getpid()


@pytest.mark.parametrize(
    ("end", "said"),
    [
        (lambda: signal.raise_signal(signal.SIGKILL), "the host ran out of memory"),
        (lambda: signal.raise_signal(signal.SIGUSR1), "crashed: User defined signal 1"),
        (lambda: os._exit(3), "exited with 3"),
    ],
)
def test_a_fork_that_dies_says_how(end, said):
    with pytest.raises(ChildProcessError, match=said):
        call_in_fork(end)


def test_a_fork_that_hangs_is_ended():
    with pytest.raises(ChildProcessError, match="took more than"):
        call_in_fork(signal.pause, seconds=0.1)
