"""Turns one test's readings into its record: names them, looks up baselines, judges."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytest_memprofile._baselines import BaselineStore
from pytest_memprofile._checks import judge
from pytest_memprofile._checks.case import message
from pytest_memprofile._data.figures import Figures
from pytest_memprofile._data.messages import Reading
from pytest_memprofile._data.names import numbered
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import TestRecord, Verdict
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._session.settings import Settings


class Records:
    def __init__(self, settings: Settings, store: BaselineStore) -> None:
        self._settings, self._store = settings, store
        self.started_up_in: dict[str, set[str]] = {}  # shared engines' ids, by their first test

    def judged(self, blank: TestRecord, readings: Sequence[Reading]) -> TestRecord:
        readings = [self._again_if_rerun(reading, blank.id) for reading in readings]
        leaving = [reading for reading in readings if _only_closed(reading.profile)]
        profiles = _named(reading for reading in readings if reading not in leaving)
        policy = blank.policy
        if not blank.body_passed:
            # Its traceback holds on to memory, and a missing baseline is the least of its troubles.
            profiles = [replace(profile, teardown=None, requests=None) for profile in profiles]
            policy, leaving = replace(policy, missing_baseline="warn"), []
        verdicts = list(blank.verdicts)
        baselines: dict[str, Figures] = {}
        recording = self._settings.update
        try:
            baselines = self._store.lookup(blank.id, profiles) if profiles else {}
        except MemprofileError as error:
            verdicts.append(run_error("baseline", str(error)))
            recording = True  # the checks that need none still run
        verdicts += judge(profiles, baselines, policy, recording=recording)
        verdicts += teardown_verdicts(leaving, policy)
        return replace(
            blank,
            instances=tuple(profiles),
            verdicts=tuple(self._with_remedy(verdict, blank.id) for verdict in verdicts),
            baselines=baselines,
        )

    def _again_if_rerun(self, reading: Reading, test_id: str) -> Reading:
        """A second attempt must not pass just because the first one used up the start-up."""
        profile = reading.profile
        if profile.first_test and not reading.closed:
            self.started_up_in.setdefault(test_id, set()).add(reading.engine_id)
        elif reading.engine_id in self.started_up_in.get(test_id, ()):
            peak = max(phase.peak_bytes for phase in profile.phases) + profile.outside_torch_bytes
            again = replace(profile, first_test=True, peak_bytes=max(peak, profile.peak_bytes))
            return replace(reading, profile=again)
        return reading

    def _with_remedy(self, verdict: Verdict, test_id: str) -> Verdict:
        if not verdict.needs_baseline:
            return verdict
        remedy = [("record", self._settings.record_command(test_id))]
        return replace(verdict, message=message(verdict.message, remedy))


def run_error(check: str, text: str) -> Verdict:
    return Verdict(check=check, instance="", status="error", message=text)


def teardown_verdicts(readings: Iterable[Reading], policy: Policy) -> list[Verdict]:
    """For instances that were closed after their own tests had been judged."""
    profiles = [reading.profile for reading in readings if reading.profile.teardown]
    return [v for v in judge(profiles, {}, policy, recording=True) if v.check == "teardown"]


def _only_closed(profile: Profile) -> bool:
    used = profile.phase("requests") or profile.sleep or profile.errors
    return not profile.first_test and not used


def _named(readings: Iterable[Reading]) -> list[Profile]:
    """Observed engines are numbered among those of this test, so that other tests do not matter."""
    engines: dict[str, list[Profile]] = {}
    for reading in readings:
        engines.setdefault(reading.engine_id, []).append(reading.profile)
    taken = {ranks[0].name for ranks in engines.values() if not ranks[0].observed}
    profiles = []
    for ranks in engines.values():
        name = numbered(ranks[0].name, taken) if ranks[0].observed else ranks[0].name
        taken.add(name)
        profiles += [replace(rank, name=name) for rank in sorted(ranks, key=lambda p: p.rank)]
    return profiles
