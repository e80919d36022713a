"""Which instances are a test's, whatever other tests run and in whatever order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from pytest_memprofile._data.figures import Figures
from pytest_memprofile._data.messages import CHILD, Reading
from pytest_memprofile._data.names import numbered
from pytest_memprofile._data.owners import beside_child
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Profile, without_requests
from pytest_memprofile._data.trends import MIN_REQUEST_SAMPLES
from pytest_memprofile._session.late_workloads import Terms


@dataclass
class History:
    """What the gate remembers of one instance, from test to test."""

    stem: str | None = None  # its default name, if it was not given one
    fixture: str | None = None  # the shared fixture that started it
    identity: str | None = None  # the same in every run, unlike its number among the instances
    shared: bool = False  # it outlives a test
    fallback: Policy | None = None  # its module's, unless that is left out of the gate
    last_test: str = ""
    policies: list[Policy] = field(default_factory=list)  # of the gated tests that used it
    # The tests whose verdicts on its start-up counted, and what each held it to.
    judged: dict[str, tuple[Policy, list[Figures]]] = field(default_factory=dict)
    awaiting: Terms | None = None  # for the workload of an engine that outlives a test


@dataclass
class Use:
    """One instance in one test."""

    history: History
    ranks: list[Profile]
    closed: bool
    involved: bool  # else it is only alive, and is the test's if the test's baseline has it
    set_up: list[Profile] = field(default_factory=list)  # the work that shared fixtures gave it
    set_up_here: bool = False
    children: list[Profile] = field(default_factory=list)  # processes that its code started


class Sharing:
    def __init__(self) -> None:
        self.touched: set[str] = set()  # engines whose handles this test has used
        self._histories: dict[str, History] = {}  # by engine id, oldest first
        self._set_up: dict[str, list[Reading]] = {}  # by shared fixture
        self._set_up_here: set[str] = set()
        self._observed: list[History] = []

    def history(self, engine_id: str) -> History:
        return self._histories.setdefault(engine_id, History())

    def begin_test(self) -> None:
        self.touched.clear()
        self._set_up_here.clear()
        for history in self._observed:  # one that is still there has outlived its test
            history.shared = True
        self._observed.clear()

    def note_set_up(
        self, fixture: str, label: str, readings: Sequence[Reading], started: Iterable[str]
    ) -> None:
        """Keep what a shared fixture's set-up did, for every test that has the fixture."""
        self._set_up[fixture] = [r for r in readings if r.active and CHILD not in r.engine_id]
        self._set_up_here.add(fixture)
        names = {reading.engine_id: reading.profile.name for reading in readings}
        taken: set[str] = set()
        for engine_id in started:
            history = self.history(engine_id)
            name = numbered(history.stem or names.get(engine_id, ""), taken)
            taken.add(name)
            history.fixture, history.identity, history.shared = fixture, f"{label}: {name}", True

    def forget_verdicts_of(self, test_id: str) -> None:
        for history in self._histories.values():
            history.judged.pop(test_id, None)

    def forget_set_up(self, fixture: str) -> None:
        self._set_up.pop(fixture, None)

    def uses(self, readings: Sequence[Reading], fixtures: Sequence[str]) -> list[Use]:
        """Every instance there is, in an order that depends on this test alone."""
        uses: dict[str, Use] = {}

        def use_of(reading: Reading) -> Use:
            history = self.history(reading.engine_id)
            if reading.profile.observed:
                history.stem = reading.profile.name
                self._observed.append(history)
            blank = Use(history, [], reading.closed, reading.engine_id in self.touched)
            return uses.setdefault(reading.engine_id, blank)

        children = [reading for reading in readings if CHILD in reading.engine_id]
        for reading in (reading for reading in readings if CHILD not in reading.engine_id):
            use = use_of(reading)
            use.ranks.append(reading.profile)
            use.involved |= reading.active and not _only_closed(reading, use.history)
        live = set(uses)
        for child in children:
            if parent := uses.get(child.engine_id.partition(CHILD)[0]):
                parent.children.append(child.profile)
                parent.ranks[:] = [beside_child(rank, child.profile) for rank in parent.ranks]
        for fixture in fixtures:
            for reading in self._set_up.get(fixture, ()):
                use = use_of(reading)
                use.involved = True
                use.set_up.append(reading.profile)
                use.set_up_here |= fixture in self._set_up_here
                if reading.engine_id not in live and reading.closed:  # it ended with the set-up
                    use.ranks.append(without_requests(reading.profile))
        for use in uses.values():
            use.ranks.sort(key=lambda profile: profile.rank)
            use.involved |= use.history.fixture in fixtures and not use.closed

        def position(use: Use) -> tuple[bool, int]:
            fixture = use.history.fixture
            at = fixtures.index(fixture) if fixture in fixtures else len(fixtures)
            return not use.history.shared, at

        return sorted((use for use in uses.values() if use.ranks), key=position)


def _only_closed(reading: Reading, history: History) -> bool:
    profile = reading.profile
    used = profile.phase("requests") or profile.sleep or profile.errors
    return history.shared and reading.closed and not used


def with_set_up(profile: Profile, set_up: Profile) -> Profile:
    """Add the requests that a shared fixture made. They are warm-up, being no one test's."""
    profile = replace(
        profile,
        sleep=profile.sleep or set_up.sleep,
        refusals=tuple(dict.fromkeys((*(profile.refusals or ()), *(set_up.refusals or ())))),
        indirect_work=profile.indirect_work or set_up.indirect_work,
    )
    work, own = set_up.phase("requests"), profile.phase("requests")
    if work is None:
        return profile
    start_up = without_requests(profile).phases
    phases = (*start_up, replace(work, name="warm_up"), *([own] if own else []))
    added = [replace(s, phase="warm_up") for s in set_up.stacks if s.phase == "requests"]
    stacks = {(stack.phase, stack.path): stack for stack in profile.stacks}
    for stack in added:
        known = stacks.setdefault((stack.phase, stack.path), stack)
        if stack.growth_bytes_per_layer > known.growth_bytes_per_layer:
            stacks[stack.phase, stack.path] = stack
    logs = (profile.requests, set_up.requests)
    enough = (log for log in logs if log and len(log.served) >= MIN_REQUEST_SAMPLES)
    requests = next(enough, profile.requests)
    return replace(profile, phases=phases, stacks=tuple(stacks.values()), requests=requests)
