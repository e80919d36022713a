"""Turns one test's instances into its record: looks up baselines, and judges."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from pytest_memprofile._backends import cards_of
from pytest_memprofile._baselines import BaselineStore
from pytest_memprofile._baselines.file_format import Entries, Key
from pytest_memprofile._baselines.layout import split_id
from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.figures import SHARED, Figures
from pytest_memprofile._data.first_use import as_held
from pytest_memprofile._data.owners import child_of, holds_anything, with_neighbours
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import (
    MODE_NAMES,
    SERVING,
    Profile,
    name_and_rank,
    without_requests,
)
from pytest_memprofile._data.report import TestRecord, Verdict
from pytest_memprofile._data.upgrade import is_format_1, may_lack_entry
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._reports.wording import message
from pytest_memprofile._session.collection import Collection
from pytest_memprofile._session.late_workloads import LateWorkload, Terms, judged
from pytest_memprofile._session.naming import named
from pytest_memprofile._session.own_memory import OwnMemory
from pytest_memprofile._session.policies import MarkerOptions
from pytest_memprofile._session.settings import Settings
from pytest_memprofile._session.sharing import Use, with_set_up
from pytest_memprofile._session.warning_filters import filtered
from pytest_memprofile._verdicts import judge
from pytest_memprofile._verdicts.known_faults import accepted
from pytest_memprofile._verdicts.unfinished import stopped_early
from pytest_memprofile._verdicts.unmeasured import (
    overruled,
    unmeasured_limit,
    vanished_instance,
    with_unmeasured,
)


class Records:
    def __init__(
        self, settings: Settings, spec: DeviceSpec, store: BaselineStore, collection: Collection
    ) -> None:
        self._settings, self._spec, self._store = settings, spec, store
        self._collection = collection
        self.own_memory = OwnMemory(spec, store)
        # A real device's label is not known until something has been measured on it.
        self._devices = {spec.virtual_device().label} if spec.is_virtual else set()

    def judged(
        self, blank: TestRecord, uses: Sequence[Use], marked: MarkerOptions, *, counts: bool
    ) -> TestRecord:
        """`counts` says whether a failure of this test would fail the run."""
        verdicts, recording, policy = list(blank.verdicts), self._settings.update, blank.policy
        self._devices.update(profile.device for use in uses for profile in use.ranks)
        entries: Entries = {}
        try:
            entries = self._store.entries_beside(blank.id)
        except MemprofileError as error:
            if any(use.involved for use in uses):
                verdicts.append(run_error("baseline", str(error)))
            recording = True  # the checks that need none still run
        expected = self._stored_for(blank.id) if entries else {}
        stored = {key: figures for (_, key), figures in expected.items()}
        if not blank.body_passed:  # a missing baseline is the least of its troubles
            policy = replace(policy, missing_baseline="warn")
        renamed = None
        if not expected and policy.missing_baseline == "auto":
            renamed = self._test_that_is_gone(blank.id, entries)
            policy = replace(policy, missing_baseline="fail") if renamed else policy

        profiles: list[Profile] = []
        baselines: dict[str, Figures] = {}
        own_uses = named(uses, stored, recording=recording)
        others = self._other_owners(own_uses, blank)
        owners = [*(rank for use in own_uses for rank in use.ranks), *others]
        for use in own_uses:
            own = {
                p.key: expected[p.device, p.key] for p in use.ranks if (p.device, p.key) in expected
            }
            ranks = [with_neighbours(_whole(rank, use, blank), owners) for rank in use.ranks]
            own = self._held_to(own, ranks)
            use_policy, held_to = policy, own
            if not own and use.history.shared:
                if not any(p.phase("requests") for p in ranks):
                    held_to = self._held_to(_of_other_tests(use, entries), ranks)
                beside = ((key.instance, figures) for key, figures in entries.items())
                if may_lack_entry(ranks, use.history.stem or ranks[0].name, beside):
                    use_policy = replace(policy, missing_baseline="warn")
            first = _is_start_up_due(use, blank, held_to, counts=counts)
            ranks = [_as_first(rank, first) for rank in ranks]
            known = _known_of_shared(use, entries)
            found = list(judge(ranks, held_to, use_policy, recording=recording, also_known=known))
            if counts and not use.closed and use.history.awaiting is None:
                use.history.awaiting = Terms(blank.id, ranks, held_to, known, use_policy, recording)
            if renamed:
                why = [
                    ("renamed?", f"the baselines have {renamed}, which the module no longer has")
                ]
                found = [
                    replace(v, message=message(v.message, why)) if v.needs_baseline else v
                    for v in found
                ]
            if blank.body_passed and not recording:
                found = with_unmeasured(found, ranks, own, policy)
            verdicts, profiles, baselines = verdicts + found, profiles + ranks, baselines | held_to

        others = [
            with_neighbours(_as_it_ended(other, blank), owners)
            for other in others
            if holds_anything(other) or other.key in stored
        ]
        held_to = self._held_to(stored, others)
        verdicts += judge(others, held_to, policy, recording=recording)
        profiles, baselines = profiles + others, baselines | held_to

        vanished = sorted(expected.keys() - {(p.device, p.key) for p in profiles})
        if not blank.body_passed or any(p.raised or p.errors for p in profiles):
            vanished = []
        verdicts += stopped_early(blank.stopped_by, profiles, baselines, [k for _, k in vanished])
        if not recording:
            verdicts += [vanished_instance(key, device) for device, key in vanished]
        if blank.body_passed and marked.limit_stated_on:
            own_limit = marked.limit_stated_on == "test"
            verdicts = overruled(verdicts, unmeasured_limit(profiles, policy, own=own_limit))
        if len({device for device, _ in vanished}) > 1:
            vanished = []  # which of them this machine has is unknown, so none may be pruned
        # Every test of a shared instance stores its start-up, so they are recorded together.
        together = any(use.involved and use.history.shared for use in uses)
        target = blank.path if together else blank.id
        return replace(
            blank,
            instances=tuple(profiles),
            verdicts=self._with_remedies(self._accepting(filtered(verdicts)), target),
            baselines=baselines,
            vanished=tuple(vanished),
        )

    def _other_owners(self, uses: Sequence[Use], blank: TestRecord) -> list[Profile]:
        """The instances' child processes, and the test. A test with no instance is not gated."""
        children = [child_of(use.ranks[0], use.children) for use in uses if use.children]
        instances = [rank for use in uses for rank in use.ranks if rank.device_info.total_bytes]
        if not instances:
            return []
        test = self.own_memory.profile(instances, body_passed=blank.body_passed)
        return [*children, test] if test else children

    def _held_to(
        self, entries: Mapping[str, Figures], profiles: Sequence[Profile]
    ) -> dict[str, Figures]:
        return as_held(entries, profiles, self._store.leaving_memory)

    def has_baseline(self, test_id: str) -> bool:
        try:
            return bool(self._stored_for(test_id))
        except MemprofileError:  # judging the test says what is wrong with the file
            return True

    def after_its_tests(self, use: Use, policy: Policy | None, test_id: str) -> list[Verdict]:
        """Judge what no test has answered for, of an instance that is now closed."""
        history = use.history
        last_test = history.last_test or test_id
        fallback = history.fallback if history.shared else policy
        policies = history.policies or ([fallback] if fallback else [])
        ended = [profile for profile in use.ranks if profile.teardown]
        entries: Entries = {}
        with contextlib.suppress(
            MemprofileError
        ):  # its tests have said what is wrong with the file
            entries = self._store.entries_beside(last_test)
        known = {
            profile.key: _held_to_at_close(profile, use, entries, last_test) for profile in ended
        }
        known, recording = self._held_to(known, ended), self._settings.update
        verdicts = [
            verdict
            for policy in policies
            for verdict in filtered(judge(ended, known, policy, recording=recording))
            if verdict.check == "teardown"
        ]
        verdicts = [
            replace(verdict, shared=history.identity)
            for verdict in self._with_remedies(verdicts, split_id(last_test)[0])
        ]
        if history.shared and not history.judged and history.fallback:
            verdicts += self._start_up_failures(use, history.fallback)
        worst = {
            (v.check, v.instance_key, *(fault.identity for fault in v.faults)): v
            for v in sorted(verdicts, key=lambda v: v.fails)
        }
        return self._accepting(worst.values())

    def late_workloads(self, use: Use) -> Iterator[LateWorkload]:
        """Of an engine that outlived the first test that used it, and is now past its limits."""
        terms, use.history.awaiting = use.history.awaiting, None
        for late in judged(terms, use.ranks) if terms else ():
            verdicts = self._accepting(filtered(late.verdicts))
            module = split_id(late.test_id)[0]
            yield replace(late, verdicts=self._with_remedies(verdicts, module))

    def _accepting(self, verdicts: Iterable[Verdict]) -> list[Verdict]:
        reason = self._settings.accept
        return [accepted(verdict, reason) if reason else verdict for verdict in verdicts]

    def _test_that_is_gone(self, test_id: str, entries: Entries) -> str | None:
        """If the module has one, a test with no baseline may be that one under a new name."""
        module = split_id(test_id)[0]
        ids = self._collection.whole_modules().get(module) if entries else None
        stored = (key.test for key in sorted(entries) if self._may_be_this_device(key.device))
        return next((t for t in stored if ids and f"{module}::{t}" not in ids), None)

    def _start_up_failures(self, use: Use, policy: Policy) -> Iterator[Verdict]:
        try:
            baselines = _of_other_tests(use, self._store.entries_beside(use.history.last_test))
        except MemprofileError as error:
            yield run_error("baseline", str(error))
            return
        ranks = [
            replace(_as_first(without_requests(profile), True), teardown=None)
            for profile in use.ranks
            if not profile.raised
        ]
        policy, recording = replace(policy, missing_baseline="warn"), self._settings.update
        found = judge(ranks, self._held_to(baselines, ranks), policy, recording=recording)
        module = split_id(use.history.last_test)[0]
        yield from self._with_remedies([verdict for verdict in found if verdict.fails], module)

    def _stored_for(self, test_id: str) -> dict[tuple[str, str], Figures]:
        """The test's entries for this run's device, by device and instance."""
        return {
            (key.device, key.instance): figures
            for key, figures in self._store.entries_of(test_id).items()
            if self._may_be_this_device(key.device)
        }

    def _may_be_this_device(self, label: str) -> bool:
        if self._devices:
            return label in self._devices
        is_real = label.endswith(f"({MODE_NAMES['hardware']})")
        return is_real and cards_of(self._spec).makes(label)

    def _with_remedies(self, verdicts: Sequence[Verdict], target: str) -> tuple[Verdict, ...]:
        blocking = sorted({v.check for v in verdicts if v.fails and not v.needs_baseline})

        def with_remedy(verdict: Verdict) -> Verdict:
            if not verdict.needs_baseline:
                return verdict
            command = self._settings.record_command(target, prune=verdict.check == "baseline")
            remedy = ("record", command)
            if blocking:
                remedy = ("first", f"fix {', '.join(blocking)}: until then no baseline is stored")
                if all(v.faults for v in verdicts if v.fails and not v.needs_baseline):
                    remedy = ("first", f"{remedy[1]}, unless with --memprofile-accept=REASON")
            return replace(verdict, message=message(verdict.message, [remedy]))

        return tuple(map(with_remedy, verdicts))


def run_error(check: str, text: str) -> Verdict:
    return Verdict(check=check, instance="", status="error", message=text)


def _whole(profile: Profile, use: Use, blank: TestRecord) -> Profile:
    for set_up in use.set_up:
        if set_up.rank == profile.rank:
            profile = with_set_up(profile, set_up)
    if use.history.shared:  # what else was there as it started depends on the order of the tests
        serving = tuple(each for each in profile.occupancy if each.phase in SERVING)
        profile = replace(profile, occupancy=serving)
    if use.history.identity:
        profile = replace(profile, context={**profile.context, SHARED: use.history.identity})
    if use.children and not profile.rank:
        child = max(each.peak_bytes for each in use.children)
        profile = replace(
            profile,
            peak_bytes=profile.peak_bytes + child,
            unowned_bytes=profile.unowned_bytes + child,
        )
    return _as_it_ended(profile, blank)


def _as_it_ended(profile: Profile, blank: TestRecord) -> Profile:
    if blank.body_passed:
        return profile
    refusals = tuple(replace(each, survived=False) for each in profile.refusals or ())
    # Its traceback holds on to memory.
    return replace(profile, teardown=None, requests=None, host=None, refusals=refusals)


def _is_start_up_due(
    use: Use, blank: TestRecord, baselines: Mapping[str, Figures], *, counts: bool
) -> bool:
    """Once is enough, unless this test holds it to other limits or other figures."""
    judged = use.history.judged
    figures = [replace(each.start_up(), fragmentation_bytes=None) for each in baselines.values()]
    terms = replace(blank.policy, marked=False), figures
    # A second attempt must not pass just because the first one has judged the start-up.
    others = [judged[test] for test in judged if test != blank.id]
    due = terms not in others or bool(use.set_up_here and others)
    if due and counts and blank.body_passed:
        judged[blank.id] = terms
    return due


def _as_first(profile: Profile, first: bool) -> Profile:
    if not first:
        return replace(profile, first_test=False)
    beside = profile.outside_torch_bytes + profile.graph_bytes + profile.unowned_bytes
    peaks = (profile.peak_bytes, *(phase.peak_bytes + beside for phase in profile.phases))
    return replace(profile, first_test=True, peak_bytes=max(peaks))


def _of_other_tests(use: Use, entries: Entries) -> dict[str, Figures]:
    """A shared instance's start-up figures, from any test that has stored them."""
    found = {}
    for profile in use.ranks:
        for key, figures in sorted(entries.items()):
            name, rank = name_and_rank(key.instance)
            if use.history.identity and not is_format_1(figures):
                same = figures.context.get(SHARED) == use.history.identity
            else:  # a default name may be another instance's, in a run of other tests
                same = use.history.stem is None and name == profile.name
                same = same and "[" not in key.test
            if same and (key.device, rank) == (profile.device, profile.rank):
                found[profile.key] = replace(figures.start_up(), context=figures.context)
                break
    return found


def _known_of_shared(use: Use, entries: Entries) -> dict[str, list[Fault]]:
    """Any of its tests may be the one that a shared instance's start-up is judged with."""
    known: dict[str, list[Fault]] = {}
    for profile in use.ranks if use.history.identity else ():
        for key, figures in entries.items():
            is_same = figures.context.get(SHARED) == use.history.identity
            if is_same and (key.device, name_and_rank(key.instance)[1]) == (
                profile.device,
                profile.rank,
            ):
                faults = (fault for fault in figures.known_faults if not fault.is_of_one_test)
                known.setdefault(profile.key, []).extend(faults)
    return known


def _held_to_at_close(profile: Profile, use: Use, entries: Entries, test_id: str) -> Figures:
    own = entries.get(Key(split_id(test_id)[1], profile.device, profile.key), Figures())
    faults = (*_known_of_shared(use, entries).get(profile.key, ()), *own.known_faults)
    alike = [
        figures
        for key, figures in entries.items()
        if use.history.identity and figures.context.get(SHARED) == use.history.identity
        if (key.device, name_and_rank(key.instance)[1]) == (profile.device, profile.rank)
    ]
    stored = (figures.left for figures in alike or [own] if figures.left is not None)
    return Figures(
        left=max(stored, key=lambda left: sum(left.values()), default=None),
        known_faults=tuple({fault.identity: fault for fault in faults}.values()),
    )
