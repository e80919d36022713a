"""Growth for each request, against the baseline's own."""

from dataclasses import replace

import pytest

from pytest_memprofile._baselines.known_faults import faults_to_store
from pytest_memprofile._checks.limits import figures_to_store
from pytest_memprofile._data.figures import figures_of
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Requests, Retained
from pytest_memprofile._data.sizes import KiB, MiB
from pytest_memprofile._verdicts import judge
from pytest_memprofile._verdicts.known_faults import accepted
from tests.checks.profiles import engine, workload


def series(host=0, device=0, count=32, samples=32, **more):
    served = tuple(range(0, count, count // samples))
    device_bytes, host_bytes = (tuple(n * size for n in served) for size in (device, host))
    return Requests(count, served, device_bytes, host_bytes, **more)


def serving(*args, **kwargs):
    return engine(requests=series(*args, **kwargs))


def verdict(profile, baseline):
    found = judge([profile], {profile.key: baseline}, Policy())
    return next(v for v in found if v.check == "request_leak")


def status(before, now):
    return verdict(now, figures_of(before)).status


def held_by(size, bound=None):
    return {"kept_on_host": (Retained(1, size, holder="cache[...]", bound=bound),)}


def test_a_librarys_growth_is_recorded_and_then_held():
    recorded = serving(160 * KiB)
    assert status(serving(), recorded) == "fail"
    assert [status(recorded, serving(n * KiB)) for n in (0, 180, 260)] == ["pass", "pass", "fail"]


def test_the_hosts_allowance_shrinks_with_the_number_of_requests():
    found = [status(serving(count=n), serving(2 * KiB, count=n)) for n in (32, 3200)]
    assert found == ["pass", "fail"]


def test_a_level_that_follows_the_input_is_no_leak_unless_blocks_pile_up():
    held = tuple(n * KiB + 2 * KiB * (n % 2) for n in range(32))
    logs = (replace(series(blocks_gained=n), device_bytes=held) for n in (0, 8))
    assert [status(serving(), engine(requests=log)) for log in logs] == ["pass", "fail"]


def test_a_cache_that_an_earlier_test_had_filled_may_grow_but_no_more_than_that():
    warm = serving(earlier_host_bytes=2 * MiB)
    assert [status(warm, serving(n * KiB)) for n in (128, 256)] == ["pass", "fail"]
    after_many = serving(earlier_host_bytes=1024 * MiB)
    assert status(after_many, serving(MiB)) == "fail"
    assert status(after_many, serving(MiB, **held_by(MiB, "maxsize=64"))) == "pass"
    small = serving(4 * KiB, count=3200, **held_by(4 * KiB))
    assert status(serving(count=3200, earlier_host_bytes=1024 * MiB), small) == "fail"


def test_a_leak_with_a_holder_is_not_recordable_beside_a_librarys_growth():
    leaky = serving(200 * KiB, **held_by(32 * KiB))
    found = verdict(leaky, figures_of(leaky))
    assert (found.status, found.needs_baseline) == ("fail", False)


def test_noise_at_the_limits_is_no_leak():
    def at_limits(size):
        return engine(workload=workload(requests=series(size, count=24, samples=8)))

    assert [status(at_limits(0), at_limits(n * KiB)) for n in (19, 64)] == ["pass", "fail"]


def older(profile, **changes):
    return replace(figures_of(profile), rates=None, not_yet_recorded=("rates",), **changes)


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (serving(device=16 * KiB), "pass"),
        (serving(MiB, **held_by(MiB, "maxsize=64")), "pass"),
        (serving(64 * KiB), "fail"),
    ],
)
def test_an_older_entry_is_held_to_what_it_could_be_recorded_with(now, expected):
    assert verdict(now, older(now)).status == expected


def test_an_older_entrys_known_fault_stays_known():
    now = serving(64 * KiB)
    known = faults_to_store((), [accepted(verdict(now, older(now)), "a cache of kernels")])
    assert verdict(now, older(now, known_faults=known)).status == "known"


def test_an_update_moves_a_rate_only_when_it_has_changed():
    def updated(before, now):
        return figures_to_store(figures_of(before), figures_of(now), now, Policy()).rates

    cold = serving(160 * KiB)
    for same in (serving(170 * KiB), serving(earlier_host_bytes=4 * MiB)):
        assert updated(cold, same) == figures_of(cold).rates
    assert updated(cold, serving()) == {}
    assert updated(serving(), cold) == figures_of(cold).rates
    at_limits = engine(workload=workload(requests=series(MiB, count=24, samples=8)))
    assert updated(at_limits, engine()) == figures_of(at_limits).rates != {}
