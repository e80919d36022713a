"""Fails the test whose engine lost a worker, and says how it went."""

import signal
from collections.abc import Sequence

from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import Verdict
from pytest_memprofile._processes import deaths
from pytest_memprofile._reports.wording import message
from pytest_memprofile._session.records import run_error

_CHECK = "worker"


def verdicts(profiles: Sequence[Profile], *, body_passed: bool) -> list[Verdict]:
    """An end that the test may have meant is told only if the test failed, as a likely cause."""
    by_pid, ended = {profile.pid: profile for profile in profiles}, deaths.take()
    texts = [_of_death(death, by_pid.get(death.pid)) for death in ended if death.is_fault]
    if not (texts or body_passed):
        texts = [text for profile in profiles if (text := _of_error(profile))]
        texts = texts or [_of_death(death, by_pid.get(death.pid)) for death in ended]
    return [run_error(_CHECK, text) for text in texts]


def _of_death(death: deaths.Death, profile: Profile | None) -> str:
    how = deaths.describe_status(death.status)
    why = "its captured output may say"
    if death.was_told_to_end:
        why = "another process of the test had signalled it to end"
    elif death.status == -signal.SIGKILL:
        why = "the kernel does that when the host runs out of memory"
    headline = f"{_worker(death.pid, profile)} {how} {death.doing or 'between calls'}"
    return message(headline, [("why", why)])


def _of_error(profile: Profile) -> str | None:
    """The fixture's engines raise their own errors. From others, the test gets no cause."""
    if not (profile.observed and profile.phases and (error := profile.raised or profile.died)):
        return None
    phase = profile.phases[-1].name if profile.raised else "requests"
    return f"{_worker(profile.pid, profile)} raised {error} (phase: {phase})"


def _worker(pid: int, profile: Profile | None) -> str:
    who = f"the worker of {profile.key}" if profile else "a process of a vLLM engine"
    return f"{who}, pid {pid},"
