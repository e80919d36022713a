"""The gate's own troubles: late answers, busy allocators, kills, forks and its own bugs."""

import socket
import threading
from dataclasses import replace

import msgspec
import pytest

from pytest_memprofile._cli import main
from pytest_memprofile._data.messages import Reading
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._own_faults import logged
from pytest_memprofile._processes import clients, link
from tests.checks.profiles import engine
from tests.session.suites import write_suite
from tests.session.test_interruptions import wait_for


def test_a_late_answer_is_not_taken_for_the_next(monkeypatch):
    ours, theirs = socket.socketpair()
    client = clients.RemoteClient(ours, lambda reading: None)

    def say(name, is_answer):
        reading = Reading("id", replace(engine(), name=name), True, False, is_answer=is_answer)
        theirs.sendall(msgspec.json.encode(reading) + b"\n")

    with theirs:
        say("hello", is_answer=False)
        assert client.engine_id == "id"
        with monkeypatch.context() as impatient:
            impatient.setattr(clients, "_ANSWER_SECONDS", 0.01)
            assert "did not answer" in client.ask("after_test").profile.errors[0]
        say("settled", is_answer=True)
        say("taken", is_answer=True)
        assert client.ask("take").profile.name == "taken"


def test_the_probes_thread_reads_only_between_an_instances_calls():
    work, events = link.Work(), []

    def read():
        with work.held_off(None):
            events.append("read")

    work.begin()
    (reader := threading.Thread(target=read)).start()
    wait_for(lambda: work._readers)
    work.begin()  # a nested call does not wait for the reader, which waits for it
    work.end()
    events.append("first call")
    work.end()
    work.begin()
    events.append("second call")
    work.end()
    reader.join()
    assert events == ["first call", "read", "second call"]


def test_a_killed_run_leaves_no_folder(project):
    project.write(
        "test_it.py",
        """
        import os, pathlib

        def test_it():
            pathlib.Path("socket").write_text(os.environ["MEMPROFILE_PROBE"])
            os.kill(os.getpid(), 9)
        """,
    )
    assert project.gate().status == -9
    folder = (project.path / (project.path / "socket").read_text()).parent
    wait_for(lambda: not folder.exists())


def test_a_test_that_runs_in_a_fork_is_measured(project):
    project.write(
        "conftest.py",
        """
        import os
        from _pytest.runner import runtestprotocol

        def pytest_runtest_protocol(item):
            if (child := os.fork()) == 0:
                reports = runtestprotocol(item, log=False)
                os._exit(0 if reports[1].passed and reports[1].memprofile["instances"] else 1)
            item.session.testsfailed += os.waitpid(child, 0)[1] != 0
            return True
        """,
    )
    write_suite(project, "def test_it(memprofile): encode(memprofile)")
    assert project.check().status == 0


def test_our_own_bugs_fail_the_run_without_ending_it(project):
    write_suite(
        project,
        """
        from pytest_memprofile._session import controller

        controller.summary_lines = controller.write_report = lambda *_, **__: 1 / 0

        def test_unsendable(memprofile):
            instance = memprofile.start(list)
            instance._clients[0]._source.context["odd"] = object()

        def test_next(memprofile): encode(memprofile)
        """,
    )
    run = project.check("-rA")
    assert (run.status, run.passed("test_next")) == (1, True)
    assert "could not report this test" in run.output
    assert "ZeroDivisionError" in run.output
    assert "INTERNALERROR" not in run.output


@pytest.mark.parametrize("where", ["_stored_files._parse", "_cli.outputs.summary_lines"])
def test_a_report_too_large_for_memory_is_a_plain_error(tmp_path, monkeypatch, capsys, where):
    (report := tmp_path / "report.json").write_text('{"format": 1, "tests": []}')
    monkeypatch.setattr(f"pytest_memprofile.{where}", lambda *_, **__: bytearray(2**60))
    assert main(["report", str(report)]) == 2
    assert "ran out of memory" in capsys.readouterr().err


def test_a_fault_in_a_measurement_is_logged_once_with_its_traceback(caplog):
    for error in (KeyError("a fault of ours"), KeyError("a fault of ours"), MemprofileError("x")):
        try:
            raise error
        except Exception as raised:
            text = logged("could not count", raised)
        assert text.startswith("could not count: ")
    [record] = caplog.records
    assert "raise error" in record.getMessage()
    assert record.exc_info is None
