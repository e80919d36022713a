"""`host`, on made-up figures."""

from dataclasses import replace

from pytest_memprofile._checks.limits import figures_to_store
from pytest_memprofile._data.figures import figures_of
from pytest_memprofile._data.host import GLOBAL, HEAP
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import START_UP, HostMemory
from pytest_memprofile._data.sizes import KiB, MiB
from pytest_memprofile._verdicts import judge
from tests.checks.profiles import engine, workload


def holding(held, added=None):
    return engine(host={START_UP: HostMemory(held, held if added is None else added)})


def verdict(before, now):
    found = judge([now], {now.key: figures_of(before)}, Policy())
    return next(v for v in found if v.check == "host")


def test_a_rise_names_its_holder_and_not_the_largest():
    found = verdict(holding({"table": 900 * MiB}), holding({"table": 900 * MiB, "copy": MiB}))
    assert (found.status, found.needs_baseline) == ("fail", True)
    assert "held by copy" in found.message
    assert "table" not in found.message


def test_a_renamed_holder_is_no_rise():
    assert verdict(holding({"old": 9 * MiB}), holding({"new": 9 * MiB})).status == "pass"


def test_a_global_that_is_not_filled_yet_excuses_only_its_own_size():
    before = holding({f"{GLOBAL}table": 9 * MiB}, {})
    found = [verdict(before, holding({f"{GLOBAL}other": n * MiB})).status for n in (9, 1)]
    assert found == ["pass", "fail"]


def test_what_another_test_added_is_not_this_ones():
    assert verdict(holding({}), holding({"table": 9 * MiB}, {})).status == "pass"


def test_a_total_has_a_wider_tolerance():
    found = [verdict(holding({HEAP: 100 * MiB}), holding({HEAP: n * MiB})) for n in (110, 140)]
    assert [each.status for each in found] == ["pass", "fail"]


def test_an_older_entry_has_no_figure():
    assert verdict(engine(), holding({"table": 9 * MiB})).status == "not_measured"


def test_an_update_moves_only_what_has_changed():
    def updated(before, now):
        return figures_to_store(figures_of(before), figures_of(now), now, Policy()).host

    before = holding({"table": 9 * MiB, HEAP: 100 * MiB})
    noisy = holding({"table": 9 * MiB, "more": 100 * KiB, HEAP: 104 * MiB})
    assert updated(before, noisy) == figures_of(before).host
    for changed in ({"table": MiB, HEAP: 100 * MiB}, {"table": 9 * MiB, HEAP: 200 * MiB}):
        assert updated(before, holding(changed)) == figures_of(holding(changed)).host
    limits = workload(host={"at its limits": HostMemory({"masks": MiB}, {"masks": MiB})})
    assert "at its limits: masks" in updated(replace(before, workload=limits), before)
