"""Only a real device's caching allocator fragments, so this exhibit is a made-up profile."""

from pytest_memprofile._checks import judge
from pytest_memprofile._data.figures import figures_of
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.sizes import GiB, MiB
from tests.checks.profiles import engine


def failures(unused):
    baseline = figures_of(engine(mode="hardware", fragmentation_bytes=200 * MiB))
    profile = engine(mode="hardware", fragmentation_bytes=unused)
    return [v.check for v in judge([profile], {profile.key: baseline}, Policy()) if v.fails]


def score():
    results = ["caught" if failures(2 * GiB) == ["fragmentation"] else "missed"]
    results += ["false alarm"] if failures(220 * MiB) else []
    return results, "fragmentation", "made-up profile: reserved far above allocated"
