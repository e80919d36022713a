"""Runs pytest under the gate in a copy of a revision, and follows its progress."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from pytest_memprofile._data.report import Report
from pytest_memprofile._data.trace import Event, Plan
from pytest_memprofile._line_log import marks
from pytest_memprofile._reports import read_report
from pytest_memprofile._revisions.invocation import Invocation
from pytest_memprofile._revisions.line_tracer import TRACE_NAME, LinesEvent
from pytest_memprofile._revisions.lines_run import Watched
from pytest_memprofile._revisions.programs import last_lines, refuse_full_disk

_POLL_SECONDS, _GRACE_SECONDS = 0.2, 20
_RAN_TO_THE_END = (0, 1, 5)  # pytest's statuses: passed, failed, and no test


@dataclass(frozen=True)
class Result:
    report: Report
    events: dict[str, Event]
    problem: str | None
    lines: tuple[LinesEvent, ...] = ()

    @property
    def in_pytest(self) -> set[str]:
        """The tests with an instance in pytest's own process."""
        own = {event.pid for event in self.events.values()}
        return {r.id for r in self.report.tests if any(p.pid in own for p in r.instances)}


def run_pytest(
    invocation: Invocation,
    copy: Path,
    leave_out: Collection[str],
    watched: Watched,
    log: Path,
    timeout: float | None,
    say: Callable[[str], None],
) -> Result:
    with tempfile.TemporaryDirectory(dir=log.parent) as folder:
        plan, trace, report = (Path(folder, name) for name in ("plan", "trace", "report.json"))
        trace.touch()
        plan.write_bytes(msgspec.json.encode(Plan(str(copy), str(trace), tuple(leave_out))))
        (lines_trace := Path(folder, TRACE_NAME)).touch()
        marks.write_table(Path(folder), {str(copy / path): watched[path] for path in watched})
        ours = (
            *(("-p", "pytest_memprofile._revisions.line_tracer") if watched else ()),
            *("-p", "pytest_memprofile._session.traced_run", f"--memprofile-plan={plan}"),
            *("--memprofile-report-only", f"--memprofile-json={report}"),
            *(f"--memprofile-baselines={folder}/none", "-o", "memprofile_missing_baseline=warn"),
            *("--maxfail=0", "--continue-on-collection-errors"),
        )
        events: dict[str, Event] = {}
        with log.open("wb") as output, trace.open("rb") as lines:
            process = subprocess.Popen(
                [invocation.python, "-m", "pytest", *invocation.words, *ours],
                cwd=invocation.cwd,
                env=invocation.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that all of it can be ended
            )
            status = _wait(process, timeout, lambda: _follow(lines, events, say))
        said = log.read_text(encoding="utf-8", errors="replace")
        if status:
            refuse_full_disk(said, "run the tests")
        if status in _RAN_TO_THE_END and report.exists():
            ran = msgspec.json.Decoder(LinesEvent).decode_lines(lines_trace.read_bytes())
            return Result(read_report(report), events, None, tuple(ran))
    if status is None:
        return Result(Report(), {}, f"pytest passed the limit of {timeout} s; see {log}")
    return Result(Report(), {}, f"pytest ended with status {status}; see {log}\n{last_lines(said)}")


def _follow(trace: BinaryIO, events: dict[str, Event], say: Callable[[str], None]) -> None:
    while (line := trace.readline()).endswith(b"\n"):
        event = msgspec.json.decode(line, type=Event)
        events[event.test] = event
        if event.outcome:  # the gate's verdicts come later
            say(f"  {'ran' if event.outcome == 'passed' else event.outcome:<7} {event.test}")
    trace.seek(-len(line), os.SEEK_CUR)


def _wait(
    process: subprocess.Popen[bytes], timeout: float | None, follow: Callable[[], None]
) -> int | None:
    began = time.monotonic()
    try:
        while timeout is None or time.monotonic() - began < timeout:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
            follow()
            if process.returncode is not None:
                return process.returncode
        return None
    finally:
        try:
            process.send_signal(signal.SIGINT)  # pytest then closes its engines
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
