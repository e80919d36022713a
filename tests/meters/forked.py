"""Runs part of a test in a forked process."""

import multiprocessing
import os
import traceback
import warnings

import pytest


def start(function):
    """Returns the child's pid, and a connection whose other end `function` is given."""
    ours, theirs = multiprocessing.Pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about the gate's idle threads
        pid = os.fork()
    if pid == 0:
        try:
            ours.close()
            function(theirs)
        finally:
            os._exit(0)
    theirs.close()
    return pid, ours


def call(function):
    """Fails or skips as `function` does."""

    def report(parent):
        try:
            function()
            parent.send(None)
        except pytest.skip.Exception as skipped:
            parent.send(("skip", skipped.msg))
        except BaseException:
            parent.send(("fail", traceback.format_exc()))

    pid, child = start(report)
    try:
        outcome = child.recv()
    except EOFError:
        outcome = "fail", "the forked process died"
    os.waitpid(pid, 0)
    if outcome and outcome[0] == "skip":
        pytest.skip(outcome[1])
    if outcome:
        pytest.fail(outcome[1], pytrace=False)
